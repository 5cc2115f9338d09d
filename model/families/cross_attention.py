"""For a model with an encoder and a decoder. Its sequences are a source, up to its end marker, and then the target."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import InvalidArgument
from ..attention import WeightsEdit
from ..base import Block
from ..config import Config
from ..dense_attend import DenseAttend
from ..specs import AttentionSpec
from ..weights import Embedding
from .plain import follows


class SourceAttend(DenseAttend):
    """Answers as the cache's `PartialAttend` does. Each token passes both stacks, but sees only its own part."""

    def __init__(self, config: Config, positions: Tensor, keep: Any, ties: bool, mask: Any, ids: Tensor | None) -> None:
        super().__init__(config, positions, keep, ties, mask, ids)
        if ids is None or config.source_ending is None:
            raise InvalidArgument("this model needs ids, which show where a source ends, also beside embeddings")
        self.is_source = ~follows(config.source_ending[0], ids, positions) | (self.documents < 0)

    def takes(self, layer: int) -> bool:
        return True

    def layout(self, layer: int) -> tuple[Tensor, Tensor]:
        is_alike = self.is_source[:, None] == self.is_source[..., None]
        return super()._visible(
            self.places, len(self.places), self.config.attention_specs[layer]
        ) & is_alike, self.positions

    def held(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return k, v

    def _visible(self, queries: Tensor, keys: int, spec: AttentionSpec) -> Tensor:
        """In cross-attention."""
        return (self.documents[:, queries, None] == self.documents[:, None]) & self.is_source[:, None]


class PositionBias(Block):
    """A number for each head and distance. Short distances have a bucket each, and longer ones share."""

    def __init__(self, buckets: int, longest: int, heads: int, both_ways: bool) -> None:
        super().__init__()
        self.buckets, self.longest, self.both_ways = buckets // 2 if both_ways else buckets, longest, both_ways
        self.table = Embedding(buckets, heads)

    def forward(self, ahead: Tensor) -> Tensor:
        """How far each key lies ahead of each query [batch, queries, keys] -> [batch, heads, queries, keys]"""
        distance, exact = ahead.abs() if self.both_ways else (-ahead).clamp_min(0), self.buckets // 2
        growth = (distance.clamp_min(1).float() / exact).log() / math.log(self.longest / exact)
        far = (exact + (growth * (self.buckets - exact)).long()).clamp_max(self.buckets - 1)
        bucket = distance.long().where(distance < exact, far) + (ahead > 0) * (self.buckets * self.both_ways)
        return self.table(bucket).movedim(-1, 1)


class BiasedAttend:
    """An `attend` that adds one bias [batch, heads, queries, keys] to the scores of every layer."""

    def __init__(self, bias: Tensor, visible: Tensor, held: Callable[..., tuple[Tensor, Tensor]] | None = None) -> None:
        """held(layer, k, v): all the keys and values, if there are more than the call's."""
        self._bias, self._visible, self._held = bias.masked_fill(~visible[:, None], -torch.inf), visible, held

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, edit_weights: WeightsEdit | None = None) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, *(self._held(layer, k, v) if self._held else (k, v))))
        if edit_weights and (edited := edit_weights((q @ k.mT + self._bias).softmax(-1))) is not None:
            return (edited.masked_fill(~self._visible[:, None], 0) @ v).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, self._bias, scale=1.0).transpose(1, 2)
