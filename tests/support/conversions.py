"""What the tests of conversion share. Files are read with gguf, safetensors and transformers: none of our code."""

from functools import cache

import gguf
import numpy as np
import pytest
import torch
import transformers
from checkpoints import SHAPES, F, S, randomised, save_tokenizer
from safetensors.torch import load_file

import gemma3n

# Most of the small models are of shapes that llama.cpp does not run.
ignore_caveats = pytest.mark.filterwarnings("ignore:llama.cpp won't run")

TEXTS = [
    "the dog returning <table>dédé</table>",
    " def ha(x):\n\n\tif x:\n        return  1,   22 ",
    "naïve 日本語 🦙 \x7f",
]
# Rows of 256 take K-quants, and those of 96 do not. Eight layers give an early, a middle and a late part.
WIDE_LLAMA = SHAPES["llama"] | {"hidden_size": 256, "head_dim": 24, "intermediate_size": 256, "num_hidden_layers": 8}
# The least that satisfies what llama.cpp hard-codes.
LIKE_E2B = SHAPES["gemma3n"] | {
    "num_hidden_layers": 27,
    "layer_types": ([S, S, S, S, F] * 6)[:27],
    "num_kv_shared_layers": 7,
    "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 17,
    "hidden_size_per_layer_input": 256,
    "laurel_rank": 64,
}


def save_model(settings, folder, dtype=torch.float32):
    randomised(dict(settings)).to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def gguf_tensors(*paths):
    """name -> (type, stored bytes)"""
    return {t.name: (t.tensor_type.name, t.data.tobytes()) for path in paths for t in gguf.GGUFReader(path).tensors}


def gguf_types(path):
    return {name: kind for name, (kind, _) in gguf_tensors(path).items()}


def gguf_values(path):
    return {t.name: np.array(gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(path).tensors}


def gguf_metadata(path):
    """key -> (value, type)"""
    fields = gguf.GGUFReader(path).fields
    return {key: (f.contents(), f.types[-1].name) for key, f in fields.items() if not key.startswith("GGUF.")}


def folder_weights(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def folder_bits(folder):
    return {n: (t.dtype, t.shape, t.view(torch.uint8).numpy().tobytes()) for n, t in folder_weights(folder).items()}


@torch.no_grad()
def our_logits(source, ids, **options):
    return gemma3n.load(source, dtype=torch.float32, **options).model(torch.tensor([ids]))[0]


@torch.no_grad()
def transformers_logits(folder, ids):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model(torch.tensor([ids]), use_cache=False).logits[0]


@cache
def prose():
    from pydoc_data.topics import topics

    return " ".join(word for name in ("objects", "execmodel", "types", "compound") for word in topics[name].split())
