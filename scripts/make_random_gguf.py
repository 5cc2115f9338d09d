"""Writes a GGUF with the real shape and tensor types of Gemma 3n E2B or E4B or of Gemma 4 E2B, and random weights.

    python scripts/make_random_gguf.py /tmp/e2b-q4_k_m.gguf --type q4_k_m

llama.cpp loads it too. Its output is noise. Gemma 3n's gates are Gaussian, so about 5% of the sparse units fire.
"""

import argparse
import itertools
import math
import string
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import NormalDist

import gguf
import numpy as np
import torch

from gemma3n.convert import Stored
from gemma3n.convert.architectures.gguf_keys import ROPE_FACTORS
from gemma3n.convert.gguf.config import config_metadata, gguf_layout
from gemma3n.convert.gguf.tokenizer import gemma_vocabulary_metadata
from gemma3n.convert.gguf.write import write_gguf
from gemma3n.convert.output import OutputTensor
from gemma3n.model import Config, Gemma3nConfig, Gemma4Config
from gemma3n.text import ChatTemplate
from gemma3n.text.vocabulary import SPACE, Kind, Vocabulary

SHAPES = {"e2b": (30, 8192), "e4b": (35, 16384)}  # layers, FFN width
FILE_TYPES = {"q4_k_m": 15, "q4_0": 2, "q8_0": 7, "bf16": 32}
POOL_BLOCKS = 1 << 14


def gemma4_e2b() -> Gemma4Config:
    return Gemma4Config(
        vocab_size=262_144,
        hidden_size=1536,
        ffn_widths=(6144,) * 15 + (12_288,) * 20,
        heads=8,
        kv_heads=1,
        head_dim=256,
        full_kv_heads=1,
        full_head_dim=512,
        context_length=131_072,
        sliding=tuple(layer % 5 != 4 for layer in range(35)),
        window=512,
        rope_stretch=(1.0,) * 64 + (1e30,) * 192,
        logit_cap=30.0,
        shared_kv_layers=20,
        per_layer_size=256,
        per_layer_vocab_size=262_144,
    )


def real_config(shape: str) -> Config:
    if shape not in SHAPES:
        return gemma4_e2b()
    layers, width = SHAPES[shape]
    return Gemma3nConfig(
        vocab_size=262_144,
        hidden_size=2048,
        ffn_widths=(width,) * layers,
        heads=8,
        kv_heads=2,
        head_dim=256,
        context_length=32_768,
        sliding=tuple(layer % 5 != 4 for layer in range(layers)),
        window=512,
        logit_cap=30.0,
        shared_kv_layers=layers - 20,
        sparsity_quantiles=(NormalDist().inv_cdf(0.95),) * 10 + (None,) * (layers - 10),
        streams=4,
        laurel_rank=64,
        per_layer_size=256,
        per_layer_vocab_size=262_144,
    )


def tensor_type(name: str, shape: tuple[int, ...], mix: str, layers: int) -> str:
    """The type that llama.cpp's quantizer gives this tensor."""
    if len(shape) == 1 or "_coef" in name:
        return "F32"
    if mix == "bf16":
        return "BF16"
    if any(part in name for part in ("altup", "laurel", "per_layer_model_proj")):
        return "F16"
    if mix == "q8_0":
        return "Q8_0"
    if name.endswith("token_embd.weight"):
        return "Q6_K" if name == "token_embd.weight" else "Q4_K" if mix == "q4_k_m" else "Q4_0"
    if mix == "q4_0":
        return "Q4_0"
    layer = int(name.split(".")[1])
    favoured = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    return "Q6_K" if favoured and name.endswith(("attn_v.weight", "ffn_down.weight")) else "Q4_K"


def block_pool(kind: str, std: float, rng: np.random.Generator) -> np.ndarray:
    """Random blocks [n, bytes] whose values have about this deviation around zero."""
    if kind not in ("Q4_K", "Q6_K"):
        values = rng.normal(0, std, (POOL_BLOCKS, 32)).astype(np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)
    # The gguf package cannot quantize to these two, but any codes are valid: only the scales need choosing.
    blocks = rng.integers(0, 256, (POOL_BLOCKS, 144 if kind == "Q4_K" else 210), dtype=np.uint8)
    if kind == "Q4_K":
        blocks[:, 8:12] = blocks[:, 4:8]  # each minimum equals its scale, and 7.5 is the mean code
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
        blocks[:, :4] = np.array([std / 168, 7.5 * std / 168], np.float16).view(np.uint8)
    else:
        blocks[:, 192:208] = rng.integers(-24, 25, (POOL_BLOCKS, 16)).astype(np.int8).view(np.uint8)
        blocks[:, 208:] = np.array([std / 261], np.float16).view(np.uint8)
    return blocks


class RandomTensor(OutputTensor):
    def steps(self, name: str) -> Iterator[Callable[[], Stored]]:
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        shape = self.shape
        if self.type == "F32":
            mean = 0 if len(shape) > 1 else shape[0] ** -0.5 if "attn_q_norm" in name else 1
            yield partial(Stored, torch.from_numpy(rng.normal(mean, 0.1 * (mean or 1), shape).astype(np.float32)))
            return
        pool = Stored(torch.from_numpy(block_pool(self.type, shape[-1] ** -0.5, rng)))
        blocks = math.prod(shape) // (256 if self.type.endswith("_K") else 32)
        for start in range(0, blocks, 1 << 18):
            chosen = torch.from_numpy(rng.integers(0, POOL_BLOCKS, min(1 << 18, blocks - start)))
            yield from (partial(pool.__getitem__, some) for some in chosen.split(1 << 15))


def vocabulary(size: int) -> Vocabulary:
    """Gemma's markers at their real ids, the bytes, and then ever longer runs of letters."""
    markers = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<unused{i}>" for i in range(101))]
    markers += ["<start_of_turn>", "<end_of_turn>"]
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    runs = (
        "".join(run) for n in itertools.count(1) for run in itertools.product(SPACE + string.ascii_lowercase, repeat=n)
    )
    words = list(itertools.islice(runs, size - len(markers) - len(fallback)))
    kinds = [Kind.CONTROL] * len(markers) + [Kind.BYTE] * len(fallback) + [Kind.NORMAL] * len(words)
    return Vocabulary(markers + fallback + words, list(kinds), [-float(token) for token in range(size)])


def write(path: Path, config: Config, mix: str) -> None:
    tensors: dict[str, OutputTensor] = {}
    # llama.cpp requires the unused K and V tensors of the sharing layers.
    for name, (shape, _) in gguf_layout(replace(config, shared_kv_layers=0)).items():
        kind = tensor_type(name, shape, mix, config.layers)
        tensors[name] = RandomTensor(shape, kind, parts=[])
    if config.rope_stretch:
        tensors[ROPE_FACTORS] = OutputTensor.float32(ROPE_FACTORS, torch.tensor(config.rope_stretch))
    about = {
        "general.name": "random weights",
        "general.file_type": FILE_TYPES[mix],
        "general.quantization_version": 2,
        "tokenizer.chat_template": ChatTemplate.find("gemma").source,
    }
    write_gguf(
        path, config_metadata(config) | gemma_vocabulary_metadata(vocabulary(config.vocab_size)) | about, tensors
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--type", choices=FILE_TYPES, default="q4_k_m")
    parser.add_argument("--shape", choices=[*SHAPES, "gemma4-e2b"], default="e2b")
    args = parser.parse_args()
    write(args.output, real_config(args.shape), args.type)
    print(f"{args.output}: {args.output.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
