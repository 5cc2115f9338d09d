"""The C kernels, behind the signatures of `reference`. These wrappers only allocate and flatten."""

from collections.abc import Container

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import extension, reference
from .buffers import allocate
from .columns import ColumnCopy
from .extension import launch
from .unpack import codebook, row_width

# GGML's type numbers, which csrc/formats.h uses too.
PACKINGS = {
    "Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8, "Q2_K": 10, "Q3_K": 11, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14,
    "IQ2_XXS": 16, "IQ2_XS": 17, "IQ3_XXS": 18, "IQ4_NL": 20, "IQ3_S": 21, "IQ2_S": 22, "IQ4_XS": 23,
}  # fmt: skip
_DENSE = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_CPU = torch.device("cpu")


def accepts(*args: object) -> bool:
    return extension.active != extension.REFERENCE and are_plain(args, _CPU, PACKINGS)


def are_plain(args: tuple, device: torch.device, packings: Container[str]) -> bool:
    """Whether compiled code can take these: plain tensors on the device that need no gradient, in a known packing."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return False
    for arg in args:
        if isinstance(arg, Tensor):
            if type(arg) not in _PLAIN_TYPES or arg.dtype == torch.float64:
                return False
            if not (arg.is_cpu if device is _CPU else arg.device == device):
                return False
            if arg.requires_grad and torch.is_grad_enabled():
                return False
        elif isinstance(arg, str) and arg not in packings:
            return False
    return True


def as_rows(x: Tensor, *shape: int) -> Tensor:
    """x as contiguous float32 [-1, *shape]; by default, rows of its last dimension."""
    return x.float().contiguous().view(-1, *(shape or x.shape[-1:]))


def _stored(weight: Tensor, packing: str | None) -> tuple[Tensor, int, Tensor]:
    """The bytes, the type number and the codebook of a dense or packed tensor."""
    if packing is None:
        return weight.detach().contiguous().view(torch.uint8), _DENSE[weight.dtype], codebook(None)
    return weight.contiguous(), PACKINGS[packing], codebook(packing)


def _map_rows(kernel: str, x: Tensor, *args: Tensor | float | None) -> Tensor:
    rows = as_rows(x)
    out = allocate(*rows.shape)
    launch(kernel, out, rows, *args)
    return out.view(x.shape)


def _map_streams(kernel: str, streams: Tensor, *args: Tensor | float) -> Tensor:
    flat = streams.float().contiguous().view(len(streams), -1, streams.shape[-1])
    out = allocate(*flat.shape)
    launch(kernel, out, flat, *args)
    return out.view(streams.shape)


def dequantize(weight: Tensor, packing: str | None) -> Tensor:
    if weight.dtype == torch.float32:
        return weight
    rows = weight.reshape(-1, weight.shape[-1])
    return embedding(torch.arange(len(rows), device="cpu").view(weight.shape[:-1]), rows, packing)


def embedding(ids: Tensor, weight: Tensor, packing: str | None) -> Tensor:
    out = allocate(ids.numel(), row_width(weight, packing))
    launch("embedding", out, ids.long().contiguous().view(-1), *_stored(weight, packing))
    return out.view(*ids.shape, out.shape[1])


def linear(
    x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None, gate: Tensor | None = None
) -> Tensor:
    rows = as_rows(x)
    out = allocate(len(rows), len(weight))
    kernel = "linear_int8" if packing is not None and dtype is None else "linear_float"
    launch(kernel, out, rows, *_stored(weight, packing), None if gate is None else as_rows(gate))
    return out.view(*x.shape[:-1], len(weight))


def sparse_linear(
    x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None, copy: ColumnCopy
) -> Tensor:
    if packing is None:
        return linear(x, weight, packing, dtype)
    rows = as_rows(x)
    out = allocate(len(rows), len(weight))
    launch("linear_sparse", out, rows, *_stored(weight, packing), *copy.of(weight, packing))
    return out.view(*x.shape[:-1], len(weight))


def log_sum_exp(x: Tensor) -> Tensor:
    rows = as_rows(x)
    out = allocate(len(rows))
    launch("log_sum_exp", out, rows)
    return out.view(x.shape[:-1])


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _map_rows("rms_norm", x, None if weight is None else weight.float().contiguous(), eps)


def match_magnitude(x: Tensor, target: Tensor) -> Tensor:
    return _map_rows("match_magnitude", x, as_rows(target))


def gelu(x: Tensor) -> Tensor:
    return _map_rows("gelu", x)


def silu(x: Tensor) -> Tensor:
    return _map_rows("silu", x)


def tanh(x: Tensor, limit: float = 1.0) -> Tensor:
    return _map_rows("tanh", x, limit)


def gaussian_top_k(x: Tensor, quantile: float) -> Tensor:
    return _map_rows("gaussian_top_k", x, quantile)


def add(x: Tensor, other: Tensor) -> Tensor:
    """x + other, of one shape."""
    return _map_rows("add", x, as_rows(other))


def multiply(x: Tensor, other: Tensor | float) -> Tensor:
    """x * other, for a number, a tensor of x's shape, or one row."""
    if not isinstance(other, Tensor):
        return _map_rows("scale", x, other)
    if other.ndim == 1:
        return _map_rows("multiply_by_row", x, other.contiguous())
    return _map_rows("multiply", x, as_rows(other))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads, half = x.shape[-2], cos.shape[-1]
    halves = as_rows(x, heads, 2, half)
    out = allocate(*halves.shape)
    launch("rotate", out, halves, *(as_rows(angle.expand(*x.shape[:-2], half)) for angle in (cos, sin)))
    return out.view(x.shape)


def altup_predict(streams: Tensor, mixing: Tensor) -> Tensor:
    return _map_streams("altup_predict", streams, as_rows(mixing, *mixing.shape[-2:]))


def altup_correct(predictions: Tensor, computed: Tensor, gains: Tensor, active: int) -> Tensor:
    return _map_streams("altup_correct", predictions, as_rows(computed), as_rows(gains), active)


def altup_inject(streams: Tensor, update: Tensor) -> Tensor:
    return _map_streams("altup_inject", streams, as_rows(update))


def store(x: Tensor, pool: Tensor, slots: Tensor) -> None:
    launch("store", pool.view(torch.uint8), _DENSE[pool.dtype], as_rows(x, *x.shape[1:]), slots)


def attention(q: Tensor, k_pool: Tensor, v_pool: Tensor, slots: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    if q.shape[-1] % 8 or k_pool.dtype != v_pool.dtype:
        return reference.attention(q, k_pool, v_pool, slots, lo, hi)
    out = allocate(*q.shape)
    pools = k_pool.view(torch.uint8), v_pool.view(torch.uint8), _DENSE[k_pool.dtype]
    launch("attention", out, as_rows(q, *q.shape[1:]), *pools, slots, lo, hi)
    return out


def fit_scales(x: Tensor, trials: Tensor, lowest: int, highest: int) -> Tensor:
    out = allocate(len(x), 2)
    launch("fit_scales", out, as_rows(x), as_rows(trials), lowest, highest)
    return out
