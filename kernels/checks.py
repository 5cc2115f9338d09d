"""Random calls of each kernel, and their comparison with the reference on the CPU."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import reference
from .columns import ColumnCopy
from .unpack import TORCH_UNPACKERS, block_size

Stored = str | torch.dtype  # a packing, or the type of dense weights or of the cache
DENSE = (torch.float32, torch.float16, torch.bfloat16)
ROWWISE = ("rms_norm", "match_magnitude", "gaussian_top_k", "rotate", "altup_predict", "altup_correct", "altup_inject")
ELEMENTWISE = ("gelu", "silu", "tanh", "log_sum_exp")
_CHECKED_TOKENS = (1, 9, 70)  # decoding alone and in a batch, and a prefill
_EXACT, _ROUNDED = 1e-4, 3e-2  # the largest error, as a share of the largest result
_SCALE_BYTES = {"Q2_K": (80, 84), "Q3_K": (108, 110), "Q6_K": (208, 210)}
_SCALE_BYTES |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 4))


@dataclass(frozen=True)
class Variant:
    """A kernel, with those of its arguments that select other code."""

    kernel: str
    stored: Stored | None = None
    dtype: torch.dtype | None = None  # of a product

    def __str__(self) -> str:
        parts = [self.kernel, self.stored, self.dtype and f"in {self.dtype}"]
        return " ".join(str(part) for part in parts if part).replace("torch.", "")

    @staticmethod
    def of(kernel: str, args: tuple) -> "Variant":
        if kernel in ("linear", "sparse_linear"):
            return Variant(kernel, args[2] or args[1].dtype, args[3])
        if kernel in ("dequantize", "embedding"):
            return Variant(kernel, args[-1] or args[-2].dtype)
        return Variant(kernel, args[1].dtype if kernel in ("store", "attention") else None)

    @property
    def tolerance(self) -> float:
        if self.kernel in ("linear", "sparse_linear"):
            return _EXACT if self.dtype == torch.float32 else _ROUNDED
        return _ROUNDED if self.kernel in ("store", "attention") and self.stored != torch.float32 else _EXACT


def variants(dtype: torch.dtype | None = None, packings: Iterable[str] = TORCH_UNPACKERS) -> Iterator[Variant]:
    """Every kernel that runs a model, for every type of weight and of cache, with products in `dtype`."""
    kinds: list[Stored] = [*DENSE, *packings]
    yield from (Variant("linear", stored, dtype) for stored in kinds)
    yield Variant("sparse_linear", "Q4_K", dtype)
    yield from (Variant("embedding", stored) for stored in kinds)
    yield Variant("dequantize", "Q4_K")
    yield from (Variant(kernel, stored) for kernel in ("store", "attention") for stored in DENSE)
    yield from map(Variant, ROWWISE + ELEMENTWISE)


def random_call(variant: Variant, tokens: int, full_size: bool = False) -> tuple:
    """Arguments on the CPU: small and ragged, or of Gemma 3n's sizes."""
    generator = torch.Generator().manual_seed(tokens)
    normal = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    kernel, stored, width = variant.kernel, variant.stored, 2048 if full_size else 256
    if stored is None:
        x, streams = normal(tokens, width), normal(4, tokens, width)
        heads, angles = normal(tokens, 8, 256), normal(tokens, 128)
        calls: dict[str, tuple] = {
            "rms_norm": (x, normal(width), 1e-6),
            "match_magnitude": (x, streams[0] * 3),
            "gaussian_top_k": (streams.view(tokens, -1) + 1, 1.645),
            "rotate": (heads, angles.cos(), angles.sin()),
            "altup_predict": (streams, normal(tokens, 4, 4)),
            "altup_correct": (streams, x, normal(tokens, 4), 0),
            "altup_inject": (streams, x),
        }
        return calls.get(kernel, (x,))
    if isinstance(stored, torch.dtype) and kernel in ("store", "attention"):
        cells = tokens + (512 if full_size else 40)
        slots = torch.randperm(cells, generator=generator, dtype=torch.int32, device="cpu")
        keys, values = normal(2, cells, 2, 256).to(stored)
        if kernel == "store":
            return normal(tokens, 2, 256), keys, slots[:tokens]
        lo = torch.arange(tokens, dtype=torch.int32, device="cpu")
        return normal(tokens, 8, 256) / 8, keys, values, slots, lo, lo + (cells - tokens)
    rows, packing = 8192 if full_size else 75, stored if isinstance(stored, str) else None
    weight = (
        _random_blocks(stored, rows, width, generator) if isinstance(stored, str) else normal(rows, width).to(stored)
    )
    if kernel == "dequantize":
        return weight[:tokens], packing
    if kernel == "embedding":
        return torch.randint(rows, [tokens], generator=generator, device="cpu"), weight, packing
    x = normal(tokens, width)
    if kernel == "sparse_linear":
        return (x - 1.645).relu(), weight, packing, variant.dtype, ColumnCopy()
    return x, weight, packing, variant.dtype, None if full_size else normal(tokens, rows).relu()


def _random_blocks(packing: str, rows: int, width: int, generator: torch.Generator) -> Tensor:
    values, size = block_size(packing)
    blocks = torch.randint(256, [rows * width // values, size], generator=generator, dtype=torch.uint8, device="cpu")
    start, stop = _SCALE_BYTES.get(packing, (0, 2))
    blocks[:, start + 1 : stop : 2] = 0x10  # any codes will do, but the float16 scales must be moderate
    return blocks.view(rows, -1)


def moved(args: tuple, device: torch.device) -> tuple:
    return tuple(arg.to(device, copy=True) if isinstance(arg, Tensor) else arg for arg in args)


@torch.no_grad()
def error(variant: Variant, function: Callable[..., Any], args: tuple, device: torch.device) -> float:
    """How far `function` on the device is from the float32 reference, as a share of the largest result."""
    exact = moved(args, torch.device("cpu"))
    if variant.kernel in ("linear", "sparse_linear"):
        exact = (*exact[:3], torch.float32, *exact[4:])
    results = []
    for each, given in ((function, moved(args, device)), (getattr(reference, variant.kernel), exact)):
        with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
            result = each(*given)
        results.append((given[1] if variant.kernel == "store" else result).cpu().float())
    found, expected = results
    distance = (
        float((found - expected).abs().max() / expected.abs().max()) if found.shape == expected.shape else math.nan
    )
    return math.inf if math.isnan(distance) else distance


def worst_error(variant: Variant, function: Callable[..., Any], device: torch.device) -> float:
    return max(error(variant, function, random_call(variant, tokens), device) for tokens in _CHECKED_TOKENS)
