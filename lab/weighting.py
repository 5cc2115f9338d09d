"""Weighted arguments: one or several adapters with their scales, or control vectors with their strengths."""

from collections.abc import Hashable, Mapping
from typing import Any

from ..errors import InvalidArgument
from ..errors.checks import check_finite


def weighted(given: Any, weight: float, name: str) -> dict[Any, float]:
    """None, one thing, a list of them or {thing: its own weight}, as {thing: its weight times `weight`}."""
    if given is None:
        return {}
    things = given if isinstance(given, list | tuple | Mapping) else [given]
    weights: dict[Any, float] = {}
    for thing in things:
        if not isinstance(thing, Hashable):
            raise InvalidArgument(f"{thing!r:.80} cannot be given a {name}")
        own = check_finite(name, given[thing]) if isinstance(given, Mapping) else 1
        weights[thing] = weights.get(thing, 0) + own * check_finite(name, weight)
    return weights
