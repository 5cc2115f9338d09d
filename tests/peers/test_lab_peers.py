"""Adapters and control vectors in llama.cpp, and fine-tuning a trained model. Run with: -m "download or llama_cpp" """

import itertools
import random

import numpy as np
import pytest
import torch
from adapters import IDS, chat, logits_of, randomise
from checkpoints import SHAPES, relative_error
from conversions import LIKE_E2B, gguf_values, save_model

import gemma3n
from gemma3n.lab import ControlVector

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# llama.cpp's gate divides its variance by n - 1, which shows in a narrow FFN.
MODELS = {"gemma3n": LIKE_E2B | {"intermediate_size": 4096}, "gemma3": SHAPES["gemma3"], "llama": SHAPES["llama"]}


def peer_for(path, **options):
    import llama_cpp

    return llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False, **options)


def peer_logits(peer):
    peer.eval(IDS)
    return torch.from_numpy(np.array(peer.scores[: len(IDS)]))


@pytest.fixture(scope="module", params=MODELS)
def model_file(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return gemma3n.convert_model(save_model(MODELS[request.param], folder / "hf"), folder / "m.gguf").path


def assert_same_change(lm, peer, plain):
    error, change = relative_error(peer_logits(peer), logits_of(lm)), relative_error(plain, logits_of(lm))
    print(f"{lm.model.config.architecture}: changed by {change:.3f}, and llama.cpp differs by {error:.4f}")
    assert error < 0.02 and change > 0.2  # it holds keys and values in float16


@pytest.mark.llama_cpp
def test_llama_cpp_applies_our_adapter(model_file, tmp_path):
    lm = gemma3n.load(model_file, dtype=torch.float32)
    plain, config = logits_of(lm), lm.model.config
    targets = ["layers.*.**.*_proj"] + ["lm_head", "embed_tokens"] * (not config.tied_head)
    targets += ["laurel.linear_*", "per_layer_input_gate", "per_layer_projection"] * (config.architecture == "gemma3n")
    lm.load_lora(randomise(lm.new_lora(targets=targets)).save(tmp_path / "peft"), scale=0.8).save(tmp_path / "a.gguf")
    assert_same_change(lm, peer_for(model_file, lora_path=str(tmp_path / "a.gguf"), lora_scale=0.8), plain)
    assert_same_change(lm, peer_for(lm.save(tmp_path / "merged.gguf").path), plain)


@pytest.mark.llama_cpp
def test_llama_cpp_steers_alike(model_file, tmp_path):
    import llama_cpp

    lm, peer = gemma3n.load(model_file, dtype=torch.float32), peer_for(model_file)
    plain, layers = logits_of(lm), range(1, lm.model.config.layers)
    torch.manual_seed(0)
    path = ControlVector({layer: torch.randn(64) for layer in layers}).save(tmp_path / "v.gguf")
    lm.load_control_vector(path, layers=layers[:4])
    # Its file reader is not in the library that this package builds, so gguf stands in for it.
    data = np.concatenate([gguf_values(path)[f"direction.{layer}"] for layer in layers])
    assert llama_cpp.llama_set_adapter_cvec(peer.ctx, np.ctypeslib.as_ctypes(data), len(data), 64, 1, 4) == 0
    assert_same_change(lm, peer, plain)


def orders():
    """Requests for fruit, and each one's order form. No combination occurs twice."""
    counts = {"two": 2, "three": 3, "five": 5, "seven": 7, "nine": 9}
    fruits, towns = ["apples", "pears", "plums", "lemons", "figs"], ["Oslo", "Lima", "Cairo", "Perth", "Rome"]
    chats = [
        chat(f"Please send {word} {fruit} to {town}.", f"ORDER town={town}; item={fruit}; count={counts[word]}")
        for word, fruit, town in itertools.product(counts, fruits, towns)
    ]
    random.Random(0).shuffle(chats)
    return chats[:80], chats[80:100]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    path = gemma3n.convert_model(SMOLLM, folder / "q4_k_m.gguf", type="q4_k_m").path
    lm, (training, held_out) = gemma3n.load(path), orders()
    return path, lm, lm.finetune(training, folder / "a.gguf", eval_data=held_out, learning_rate=1e-3, progress=False)


@pytest.mark.download
def test_fine_tuning_a_quantized_smollm2_lowers_held_out_loss(tuned):
    (path, lm, result), held_out = tuned, orders()[1]

    def right(model):
        replies = model.chat([talk[:1] for talk in held_out], temperature=0, max_tokens=24)
        return sum(reply.text == talk[1]["content"] for reply, talk in zip(replies, held_out, strict=True))

    before, after = right(gemma3n.load(path)), right(lm)
    print(f"{result}; exact replies: {before} before and {after} after, of {len(held_out)}")
    assert result.eval_losses[20] < 0.2 * result.eval_losses[0] and before == 0 and after >= 15


@pytest.mark.download
@pytest.mark.llama_cpp
def test_llama_cpp_gives_the_trained_replies(tuned):
    (path, lm, _), question = tuned, orders()[1][0][:1]
    peer = peer_for(path, lora_path=str(path.with_name("a.gguf")))
    reply = peer(lm.encode_chat(question), max_tokens=24, temperature=0)["choices"][0]["text"]
    assert reply == lm.chat(question, temperature=0).text and reply.startswith("ORDER")
