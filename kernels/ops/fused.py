"""Several operations as one. No model calls these: jit/passes.py puts them into a recorded step."""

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
    x = sample.x()
    dense = (sample.normal(5, sample.width).half() / 16, None)
    return x, (*packed, dense), sample.dtype


@operation(_four_weights, ["Q4_K"])
def linears(x: Tensor, weights: tuple[Weight, ...], dtype: torch.dtype | None) -> tuple[Tensor, ...]:
    """`linear` of x [..., in] with each of up to MAX_LINEARS matrices, such as those of q, k and v."""
    return tuple(linear.reference(x, *weight, dtype) for weight in weights)


def _two_inputs(sample: Sample) -> tuple:
    weights = (sample.weight(), sample.packing), (sample.normal(21, 64).half(), None)
    return sample.x(), (sample.normal(sample.tokens, 64),), weights, sample.dtype


@operation(_two_inputs, ["Q4_K"])
def separate_linears(
    x: Tensor, others: tuple[Tensor, ...], weights: tuple[Weight, ...], dtype: torch.dtype | None
) -> tuple[Tensor, ...]:
    """`linears`, where the matrices after the first have inputs of their own."""
    return tuple(linear.reference(own, *weight, dtype) for own, weight in zip((x, *others), weights, strict=True))


def _tries_silu(sample: Sample) -> bool:
    """An operation is checked with one token and with several, so this tries both activations."""
    return sample.tokens > 1


@operation(lambda s: (s.x(), s.x(), _tries_silu(s)))
def gated(x: Tensor, other: Tensor, is_silu: bool) -> Tensor:
    """activation(x) * other, both [..., width]. The activation is SiLU or GELU."""
    activation = silu if is_silu else gelu
    return activation.reference(x) * other


def _activated_example(sample: Sample) -> tuple:
    product = (sample.x(), sample.weight(), sample.packing, sample.dtype)
    return *product, _tries_silu(sample), sample.normal(sample.tokens, sample.rows)


@operation(_activated_example, ["Q4_K"])
def activated_linear(
    x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None, is_silu: bool, gate: Tensor
) -> Tensor:
    """activation(weight x) * gate, for x [..., in] and gate [..., out]."""
    return gated.reference(linear.reference(x, weight, packing, dtype), gate, is_silu)


def _gate_and_up(sample: Sample) -> tuple:
    x = sample.x()
    gate = (sample.weight(), sample.packing)
    up = (sample.weight(), sample.packing)
    return x, (gate, up), sample.dtype, _tries_silu(sample)


@operation(_gate_and_up, ["Q4_K"])
def gated_linear(x: Tensor, weights: tuple[Weight, Weight], dtype: torch.dtype | None, is_silu: bool) -> Tensor:
    """activation(gate x) * up x, for x [..., in] and the matrices of gate and up."""
    gate, up = linears.reference(x, weights, dtype)
    return gated.reference(gate, up, is_silu)


@operation(lambda s: (s.x(), s.normal(s.width), 1e-6, s.x()))
def rms_norm_then_add(x: Tensor, weight: Tensor | None, eps: float, residual: Tensor) -> Tensor:
    """residual + rms_norm(x), both [..., width]."""
    return residual + rms_norm.reference(x, weight, eps)


@operation(lambda s: (s.x(), s.x(), s.normal(s.width), 1e-6))
def add_then_rms_norm(x: Tensor, other: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """x + other, both [..., width], and the norm of that sum."""
    total = x + other
    return total, rms_norm.reference(total, weight, eps)
