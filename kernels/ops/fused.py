"""Several operations as one. No model calls these: `fusion` puts them into a recorded step."""

import torch
from torch import Tensor

from ..operation import operation
from ..samples import Sample
from .products import linear
from .rowwise import gelu, rms_norm, silu

Weight = tuple[Tensor, str | None]  # a matrix as it is stored, and its packing
MAX_LINEARS = 4


def _four_weights(sample: Sample) -> tuple:
    packed = [(sample.weight()[:rows], sample.packing) for rows in (None, 17, 8)]
    return sample.x(), (*packed, (sample.normal(5, sample.width).half() / 16, None)), sample.dtype


@operation(_four_weights, ["Q4_K"])
def linears(x: Tensor, weights: tuple[Weight, ...], dtype: torch.dtype | None) -> tuple[Tensor, ...]:
    """`linear` of x [..., in] with each of up to MAX_LINEARS matrices, such as those of q, k and v."""
    return tuple(linear.reference(x, *weight, dtype) for weight in weights)


@operation(lambda s: (s.x(), ((s.weight(), s.packing), (s.weight(), s.packing)), s.dtype, s.tokens > 1), ["Q4_K"])
def gated_linear(x: Tensor, weights: tuple[Weight, Weight], dtype: torch.dtype | None, is_silu: bool) -> Tensor:
    """activation(gate x) * up x, for x [..., in] and the matrices of gate and up. The activation is SiLU or GELU."""
    gate, up = linears.reference(x, weights, dtype)
    return (silu if is_silu else gelu).reference(gate) * up


@operation(lambda s: (s.x(), s.normal(s.width), 1e-6, s.x()))
def rms_norm_then_add(x: Tensor, weight: Tensor | None, eps: float, residual: Tensor) -> Tensor:
    """residual + rms_norm(x), both [..., width]."""
    return residual + rms_norm.reference(x, weight, eps)


@operation(lambda s: (s.x(), s.x(), s.normal(s.width), 1e-6))
def add_then_rms_norm(x: Tensor, other: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """x + other, both [..., width], and the norm of that sum."""
    total = x + other
    return total, rms_norm.reference(total, weight, eps)
