"""What the tests of adapters and control vectors share. The files are made with PEFT and gguf: none of our code."""

import copy
import warnings

import peft
import torch
from checkpoints import random_ids, reference, write_gguf

import gemma3n
from gemma3n.api.cli import main
from gemma3n.lab.tuning.finetune import Finetuning

IDS = random_ids(20)
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@torch.no_grad()
def logits_of(model, ids=IDS):
    """[tokens, vocab] of an LM, or of a transformers or PEFT model."""
    if isinstance(model, gemma3n.LM):
        return model.model(torch.tensor([ids]))[0]
    return model.eval()(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


@torch.no_grad()
def randomise(adapter, seed=0):
    """With B at zero, as it starts, no mistake would show."""
    generator = torch.Generator().manual_seed(seed)
    for _, b in adapter.factors.values():
        b.normal_(0, 0.05, generator=generator)
    return adapter


def save_peft(name, folder, **settings):
    """Saves a random adapter of one of the reference models, and returns PEFT's model."""
    torch.manual_seed(1)
    defaults = {"r": 4, "lora_alpha": 2, "target_modules": PROJECTIONS, "init_lora_weights": False}
    with warnings.catch_warnings(action="ignore"):  # about tied weights
        model = peft.get_peft_model(copy.deepcopy(reference(name)), peft.LoraConfig(**defaults | settings))
        model.save_pretrained(folder, save_embedding_layers=False)
    return model


def in_peft(base, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie.*")
        warnings.filterwarnings("error", ".*missing adapter keys.*")
        return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)


def write_adapter(path, tensors, architecture="gemma3n", **metadata):
    keys = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    return write_gguf(path, keys | metadata, {name: tensor.detach().numpy() for name, tensor in tensors.items()})


def write_vector(path, directions):
    tensors = {f"direction.{layer}": direction.numpy() for layer, direction in directions.items()}
    return write_gguf(path, {"general.architecture": "controlvector"}, tensors)


def chat(question, reply):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def run_cli(capsys, *args, status=0):
    assert main(list(map(str, args))) == status
    return capsys.readouterr()


def training_examples(lm, data, length, special=None):
    """The ids of each, and which of them are scored."""
    return [example[:2] for example in Finetuning(lm.runtime).examples(data, length, special)]
