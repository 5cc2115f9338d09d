"""All that the cache knows about a model."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class PoolSpec:
    name: str
    layers: tuple[int, ...]  # those that write their keys and values to it
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None  # positions that a query sees, its own included; None for all
    frequencies: Callable[[], Tensor]  # RoPE's radians per position [key_size / 2], as they are at that moment


@dataclass(frozen=True)
class Layout:
    pools: tuple[PoolSpec, ...]
    sources: tuple[int, ...]  # one per layer: the layer whose keys and values it reads
