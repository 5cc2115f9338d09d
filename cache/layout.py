"""All that the cache knows about a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

# What a cell holds. A "latent" is a key whose first values are its value too.
# The next three are explained in kinds/, and the last two in policies/pools.py.
Memory = Literal["keys and values", "latent", "source", "target", "state", "queries", "ledger"]


@dataclass(frozen=True, kw_only=True)
class PoolSpec:
    name: str
    layers: tuple[int, ...]  # those that write their keys and values to it
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None  # positions that a query sees, its own included; None for all
    frequencies: Callable[[], Tensor]  # RoPE's radians per position for a key's last values, as they are at that moment
    reach: int = 0  # how many later positions of its own run a query sees
    memory: Memory = "keys and values"


@dataclass(frozen=True)
class Layout:
    pools: tuple[PoolSpec, ...]
    sources: tuple[int, ...]  # one per layer: the layer whose keys and values it reads
    heads: tuple[int, ...] = ()  # one per layer: its query heads. Only a cache policy needs them
