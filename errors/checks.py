"""Argument checks for integers, floats and lists of token ids."""

import math
import numbers
import operator
from contextlib import suppress
from typing import Any, cast

import numpy as np

from . import InvalidArgument, InvalidBatch


def check_int(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    """An integer of Python, NumPy or torch, as an `int`."""
    if type(value) is int and least <= value <= most:  # a fast path: every step checks several for each sequence
        return value
    if not isinstance(value, bool):
        with suppress(TypeError):
            number = operator.index(value)
            if least <= number <= most:
                return number
    raise InvalidArgument(f"{name} must be a whole number{_describe_range(least, most)}, not {value!r:.80}")


def check_float(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if not _is_finite(value, math.inf) or not least <= value <= most:
        raise InvalidArgument(f"{name} must be a number{_describe_range(least, most)}, not {value!r:.80}")
    return value


def check_finite(name: str, value: Any, positive: bool = False) -> float:
    """A number that float32 can compute with."""
    if not _is_finite(value, 1e30) or (positive and value <= 0):
        kind = "positive" if positive else "finite"
        raise InvalidArgument(f"{name} must be a {kind} number, not {value!r:.80}")
    return float(value)


def integers(name: str, values: Any, count: int | None = None, booleans: bool = False) -> np.ndarray:
    """A flat list, array or tensor of whole numbers as int64 [count]."""
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except (ValueError, TypeError):
        array = np.asarray(None)
    allowed_kinds = "biu" if booleans else "iu"
    has_wrong_type = array.size > 0 and array.dtype.kind not in allowed_kinds  # an empty list becomes float64
    if array.ndim != 1 or has_wrong_type:
        expected = "booleans" if booleans else "64-bit integers"
        raise InvalidBatch(f"{name} must be a flat list of {expected}")
    if count is not None and len(array) != count:
        raise InvalidBatch(f"{name} has {len(array)} entries for {count} tokens")
    return array.astype(np.int64)


def token_ids(values: Any, vocabulary: int, count: int | None = None) -> np.ndarray:
    tokens = integers("tokens", values, count)
    outside = tokens[(tokens < 0) | (tokens >= vocabulary)]
    if len(outside):
        raise InvalidBatch(f"token id {outside[0]} is outside the vocabulary, 0 to {vocabulary - 1}")
    return tokens


def _is_finite(value: Any, limit: float) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(cast(float, value)) < limit


def _describe_range(least: float, most: float) -> str:
    if most < math.inf:
        return f" from {least} to {most}"
    if least > -math.inf:
        return f" of at least {least}"
    return ""
