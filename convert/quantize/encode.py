"""Quantizes or casts a block of rows to another type, and refuses values that the type cannot hold."""

import math
from importlib.util import find_spec

import torch
from torch import Tensor

from ...errors import NumericalError
from ..checkpoint import DENSE_TYPES, Stored
from . import k_quants

_HALF_MAX = torch.finfo(torch.float16).max
_BEYOND_ANY_SCALE = _HALF_MAX * 2**13  # a block's scale is a float16, and no type multiplies it by this much


def has_libgguf() -> bool:
    return find_spec("libgguf") is not None


def needs_libgguf(kind: str) -> bool:
    """Whether the type needs libgguf even without an importance matrix. With one, every type does."""
    return kind in ("Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL")


def uses_importance(kind: str) -> bool:
    return kind not in (*DENSE_TYPES, "Q8_0")


def encode(name: str, block: Stored, kind: str, importance: Tensor | None = None) -> Stored:
    """[rows, columns] as `kind`. A block of that type is returned as it is. `importance` is [columns]."""
    values = block.dequantize()
    peak = _peak(values)
    if not math.isfinite(peak):
        raise NumericalError(f"tensor {name} holds NaN or infinity, so the model is damaged")
    if block.type == kind:
        return block
    overflow = NumericalError(f"tensor {name} holds {peak:.3g}, which overflows {kind}. Give it a wider type")
    if kind in DENSE_TYPES:
        result = Stored(values.to(DENSE_TYPES[kind]))
    elif peak < _BEYOND_ANY_SCALE:
        result = Stored(_quantize(values.contiguous(), kind, importance), kind)
    else:
        raise overflow
    may_overflow = peak > _HALF_MAX or importance is not None
    if may_overflow and not math.isfinite(_peak(result.dequantize())):
        raise overflow
    return result


def _peak(values: Tensor) -> float:
    """The largest magnitude, or NaN."""
    return torch.stack(values.aminmax()).abs().max().item()


def _quantize(values: Tensor, kind: str, importance: Tensor | None) -> Tensor:
    """float32 [rows, columns] -> uint8 [rows, bytes]. This is the only use of libgguf."""
    import gguf
    import numpy as np

    code = gguf.GGMLQuantizationType[kind]
    if importance is None and not needs_libgguf(kind):
        with np.errstate(over="ignore", invalid="ignore"):  # the caller reports an overflow
            if kind in k_quants.TYPES:
                return k_quants.quantize(values, kind)
            return torch.from_numpy(gguf.quantize(values.numpy(), code))
    import libgguf

    weights = None if importance is None else importance.numpy()
    return torch.from_numpy(libgguf.quantize_rows(values.numpy(), int(code), weights))
