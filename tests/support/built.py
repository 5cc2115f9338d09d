"""Models built from random configs, as a user of gemma3n.model would build them."""

import random
from dataclasses import fields

import torch

import gemma3n
from gemma3n.convert import architecture_of
from gemma3n.model import Gemma3Config, Gemma3nConfig, Gemma4Config, LlamaConfig
from gemma3n.model.families.deepseek2 import DeepSeek2Config
from gemma3n.model.families.granite import GraniteConfig
from gemma3n.model.families.ministral3 import Ministral3Config
from gemma3n.model.families.rwkv7 import RWKV7Config
from gemma3n.model.families.yarn import Yarn
from gemma3n.model.specs import ExpertsSpec, Temperature

LAYERS, VOCAB = 4, 1024
_SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "heads": 2, "kv_heads": 1, "head_dim": 16, "context_length": 128}
_SIZES |= {"ffn_widths": (32,) * LAYERS, "sliding": (False,) * LAYERS}
_SLIDING = {"sliding": (True, False) * 2, "window": 5}
_EXPERTS = {"experts": ExpertsSpec(4, 2, 32)}
# Each config class, with little more than the fields that it requires.
PLAIN = {
    "llama": (LlamaConfig, {}),
    "gemma3": (Gemma3Config, _SLIDING),
    "gemma3n": (Gemma3nConfig, _SLIDING | {"per_layer_size": 8, "per_layer_vocab_size": VOCAB, "laurel_rank": 8}),
    "gemma4": (Gemma4Config, _SLIDING | {"full_head_dim": 32, "full_kv_heads": 1}),
    "granite": (GraniteConfig, _EXPERTS),
    "ministral": (Ministral3Config, {}),
    "deepseek": (DeepSeek2Config, _EXPERTS | {"latent_size": 16, "rotated_size": 8, "value_size": 8}),
    "rwkv": (RWKV7Config, {"decay_rank": 4, "rate_rank": 4, "value_rank": 4, "gate_rank": 4}),
}
# Changes to those. Each applies to the classes that have its fields.
CHANGES = [
    {"ffn_widths": (32, 16, 32, 48)},
    {"ffn_widths": (32, 32, 64, 64), "shared_kv_layers": 2},
    {"kv_heads": 2},
    {"heads": 4, "head_dim": 8},
    {"head_dim": 24},
    {"heads": 3},
    {"window": 3},
    *({"sliding": sliding, "window": 4} for sliding in [(True,) * 4, (False, True, True, False), (False, True) * 2]),
    {"sliding": (False,) * 4, "window": 0},
    {"norm_eps": 0.05},
    *({"attention_scale": scale} for scale in (0.25, 0.3, 1.7)),
    {"rope_base": 50.0},
    {"rope_base_sliding": 20.0},
    {"rope_stretch": (4.0,) * 8},
    {"rope_stretch": (1.0, 3.0, 2.0, 1.0, 5.0, 1.0, 1.0, 2.0)},
    {"rope_stretch": (1.0,) * 8},
    {"rope_stretch": (2.0,) * 16},
    {"rope_stretch": (1.0,) * 4 + (1e30,) * 12},
    {"logit_cap": 0.7},
    {"tied_head": False},
    {"shared_kv_layers": 1},
    {"sparsity_quantiles": (1.2, None, 0.0, -0.4)},
    {"sparsity_quantiles": (None,) * 4},
    {"streams": 3, "active_stream": 1},
    {"streams": 1},
    {"streams": 1, "altup_on_one_stream": True},
    {"laurel_rank": 0},
    {"per_layer_size": 0},
    {"shares_kv": (False, False, True, False)},
    {"scale_corrected_output": False},
    *({"per_layer_size": 8, "per_layer_vocab_size": rows} for rows in (300, VOCAB, 2000)),
    {"full_kv_heads": 2},
    {"k_as_v": True},
    {"two_way_images": True},
    {"experts": ExpertsSpec(4, 1, 16, joined=True)},
    {"embedding_scale": 3.0, "residual_scale": 0.5, "logit_divisor": 2.0},
    {"yarn": Yarn(4.0, 16)},
    {"yarn": Yarn(4.0, 16, 8.0, 2.0, 1.0, 0.5)},
    {"temperature": Temperature(0.5, 16)},
    {"query_rank": 8},
    {"dense_layers": 1, "shared_experts": 2, "expert_scale": 1.5},
    {"groups": (2, 1)},
]


def plain_config(name, **changes):
    kind, required = PLAIN[name]
    return kind(**_SIZES | required | changes)


def changes_for(name):
    known = {field.name for field in fields(PLAIN[name][0])}
    return [change for change in CHANGES if change.keys() <= known]


def random_config(name, seed):
    choices = random.Random(f"{name} {seed}")
    while True:
        chosen = choices.sample(changes_for(name), choices.randint(1, 4))
        try:
            return plain_config(name, **{field: value for change in chosen for field, value in change.items()})
        except gemma3n.InvalidArgument:
            continue


@torch.no_grad()
def build(config, tokenizer=None):
    """Its vectors are random too, so that each of them matters."""
    torch.manual_seed(0)
    model = architecture_of(config).model_class(config).eval()
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.mul_(1 + 0.2 * torch.randn_like(weight))
    return gemma3n.from_model(model, tokenizer)
