"""All that the cache knows about a model."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Layout:
    kv_heads: int
    head_dim: int
    sliding: tuple[bool, ...]  # one per layer
    sources: tuple[int, ...]  # one per layer: the layer whose keys and values it reads
    window: int  # positions that a sliding layer sees, the query's included
    # RoPE's radians per position [head_dim / 2], by whether the layer slides. Read at each shift, as they may change.
    frequencies: Mapping[bool, Tensor]

    def owners(self, sliding: bool) -> list[int]:
        """The layers of one kind that write keys and values."""
        return [
            layer for layer, source in enumerate(self.sources) if source == layer and self.sliding[layer] == sliding
        ]
