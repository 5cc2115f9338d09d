"""Compares a version of an operation with its reference, on the example that the operation declares."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .operation import OPERATIONS, Operation
from .ops.attention import BLOCKS, cell_values, store
from .program import map_leaves, tensors_in
from .samples import Sample, Stored

_CHECKED_TOKENS = (1, 9, 70)  # decoding alone and in a batch, and a prefill
_EXACT, _ROUNDED = 1e-4, 3e-2  # the largest error, as a share of the largest result


@dataclass(frozen=True)
class Variant:
    """An operation, with those of its arguments that select other code."""

    operation: Operation
    stored: Stored | None = None  # the type of its weights, or of the cache
    dtype: torch.dtype | None = None  # of a product

    def __str__(self) -> str:
        parts = [self.operation.name, self.stored, self.dtype and f"in {self.dtype}"]
        return " ".join(str(part) for part in parts if part).replace("torch.", "")

    @staticmethod
    def of(operation: Operation, args: tuple) -> "Variant":
        """The variant that a call uses. Declarations agree on these names for their arguments."""
        if operation.kinds == (None,):
            return Variant(operation)
        given = dict(zip(operation.signature.parameters, args, strict=False))
        tensor, packing = given.get("weights", [(given.get("weight", args[1]), given.get("packing"))])[0]
        return Variant(operation, packing or tensor.dtype, given.get("dtype"))

    @property
    def tolerance(self) -> float:
        parameters = self.operation.signature.parameters
        is_rounded = "lo" in parameters or ("pool" in parameters and self.stored == "Q8_0")
        precision = self.dtype if "dtype" in parameters else self.stored if is_rounded else torch.float32
        return _EXACT if precision == torch.float32 else _ROUNDED

    def example(self, tokens: int, full_size: bool = False) -> tuple:
        """Arguments on the CPU: small and ragged, or of Gemma 3n's sizes."""
        return self.operation.example(Sample(tokens, self.stored, self.dtype, full_size))

    def is_read_by(self, packings: Container[str]) -> bool:
        return not isinstance(self.stored, str) or self.stored in packings


def variants(dtype: torch.dtype | None = None) -> Iterator[Variant]:
    """Every operation, for each of its types of weight or of cache, with products in `dtype`."""
    for operation in OPERATIONS.values():
        for stored in operation.kinds:
            yield Variant(operation, stored, dtype if "dtype" in operation.signature.parameters else None)


def moved(args: tuple, device: torch.device) -> tuple:
    return map_leaves(lambda arg: arg.to(device, copy=True) if isinstance(arg, Tensor) else arg, args)


@torch.no_grad()
def error(variant: Variant, version: Callable[..., Any], args: tuple, device: torch.device) -> float:
    """How far `version` on the device is from the float32 reference, as a share of the largest result."""
    operation = variant.operation
    named = zip(operation.signature.parameters, moved(args, torch.device("cpu")), strict=False)
    exact = tuple(torch.float32 if name == "dtype" else arg for name, arg in named)
    outputs = []
    for function, given in ((version, moved(args, device)), (operation.reference, exact)):
        with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
            result = function(*given)
        if operation is store:
            result = [cell_values(pool) for pool in tensors_in(given) if pool.dtype == BLOCKS]
        # Some write to a cache, and none may write to anything else.
        written = [each for each in tensors_in(given) if each.is_floating_point()]
        outputs.append([each for each in (*tensors_in(result), *written) if each.numel()])
    return max(map(_distance, *outputs)) if len(outputs[0]) == len(outputs[1]) else math.inf


def _distance(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return math.inf
    largest = expected.float().abs().max().clamp_min(1e-30)
    distance = float((found.cpu().float() - expected.float()).abs().max() / largest)
    last_bit = torch.finfo(expected.dtype).eps if expected.element_size() == 2 else 0  # which may round either way
    return math.inf if math.isnan(distance) else max(0, distance - last_bit)


def worst_error(variant: Variant, version: Callable[..., Any], device: torch.device) -> float:
    return max(error(variant, version, variant.example(tokens), device) for tokens in _CHECKED_TOKENS)
