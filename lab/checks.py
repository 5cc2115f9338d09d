"""Checks of the arguments that several tools take."""

import math
import numbers
from collections.abc import Hashable, Mapping
from typing import Any

from ..errors import InvalidArgument


def whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not least <= int(value) <= most:
        span = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
        raise InvalidArgument(f"{name} must be a whole number {span}, not {value!r:.80}")
    return int(value)


def finite(name: str, value: Any, positive: bool = False) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not abs(value) < 1e30 or (positive and value <= 0):
        raise InvalidArgument(f"{name} must be a {'positive' if positive else 'finite'} number, not {value!r:.80}")
    return float(value)


def weighted(given: Any, weight: float, name: str) -> dict[Any, float]:
    """None, one thing, a list of them or {thing: its own weight}, as {thing: its weight times `weight`}."""
    things = [] if given is None else given if isinstance(given, list | tuple | Mapping) else [given]
    weights: dict[Any, float] = {}
    for thing in things:
        if not isinstance(thing, Hashable):
            raise InvalidArgument(f"{thing!r:.80} cannot be given a {name}")
        own = finite(name, given[thing]) if isinstance(given, Mapping) else 1
        weights[thing] = weights.get(thing, 0) + own * finite(name, weight)
    return weights
