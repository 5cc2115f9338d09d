"""Checks of the numbers that users give."""

import math
import numbers
import operator
from contextlib import suppress
from typing import Any, cast

import numpy as np

from . import InvalidArgument, InvalidBatch


def check_int(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    """An integer of Python, NumPy or torch, as an `int`."""
    if type(value) is int and least <= value <= most:  # a step asks this for each sequence, several times
        return value
    with suppress(TypeError):
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= most:
            return number
    raise InvalidArgument(f"{name} must be a whole number{_span(least, most)}, not {value!r:.80}")


def check_float(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if not _is_finite(value, math.inf) or not least <= value <= most:
        raise InvalidArgument(f"{name} must be a number{_span(least, most)}, not {value!r:.80}")
    return value


def check_finite(name: str, value: Any, positive: bool = False) -> float:
    """A number that float32 can compute with."""
    if not _is_finite(value, 1e30) or (positive and value <= 0):
        raise InvalidArgument(f"{name} must be a {'positive' if positive else 'finite'} number, not {value!r:.80}")
    return float(value)


def integers(name: str, values: Any, count: int | None = None, booleans: bool = False) -> np.ndarray:
    """A flat list, array or tensor of whole numbers as int64 [count]."""
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in ("biu" if booleans else "iu")):
        raise InvalidBatch(f"{name} must be a flat list of {'booleans' if booleans else '64-bit integers'}")
    if count is not None and len(array) != count:
        raise InvalidBatch(f"{name} has {len(array)} entries for {count} tokens")
    return array.astype(np.int64)


def token_ids(values: Any, vocabulary: int, count: int | None = None) -> np.ndarray:
    tokens = integers("tokens", values, count)
    if len(outside := tokens[(tokens < 0) | (tokens >= vocabulary)]):
        raise InvalidBatch(f"token id {outside[0]} is outside the vocabulary, 0 to {vocabulary - 1}")
    return tokens


def _is_finite(value: Any, limit: float) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(cast(float, value)) < limit


def _span(least: float, most: float) -> str:
    return f" from {least} to {most}" if most < math.inf else f" of at least {least}" * (least > -math.inf)
