"""For a model with an encoder and a decoder. Its sequences are a source, up to its end marker, and then the target."""

import math

import torch
from torch import Tensor

from ...errors import InvalidArgument
from ..attend import Attend, Seq2SeqAttend, WeightsEdit
from ..base import Block
from ..config import Config
from ..dense_attend import DenseAttend
from ..specs import AttentionSpec
from ..weights import Embedding
from .plain import follows


class DenseSeq2SeqAttend(DenseAttend):
    """A `Seq2SeqAttend` without a cache. Each token passes through both stacks, but sees only its own part."""

    has_source = True
    has_target = True

    def __init__(
        self,
        config: Config,
        positions: Tensor,
        keep: Tensor | None,
        allows_ties: bool,
        mask: Tensor | None,
        ids: Tensor | None,
    ) -> None:
        super().__init__(config, positions, keep, allows_ties, mask, ids)
        if ids is None or config.source_ending is None:
            raise InvalidArgument("this model needs ids, which show where a source ends, also beside embeddings")
        is_padding = self.documents < 0
        self.is_source = ~follows(config.source_ending[0], ids, positions) | is_padding

    def write(self, layer: int, k: Tensor, v: Tensor) -> None:
        """There is no later step to keep them for."""

    def with_earlier(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return k, v

    def target_layout(self) -> tuple[Tensor, Tensor]:
        is_past = super()._visible(self.places, len(self.places), self.config.attention_specs[0])
        in_same_part = self.is_source[:, None] == self.is_source[..., None]
        return is_past & in_same_part, self.positions

    def _visible(self, queries: Tensor, keys: int, spec: AttentionSpec) -> Tensor:
        """In cross-attention, a query sees the source of its own document."""
        return (self.documents[:, queries, None] == self.documents[:, None]) & self.is_source[:, None]


class PositionBias(Block):
    """A number for each head and distance. Short distances have a bucket each, and longer ones share."""

    def __init__(self, buckets: int, longest: int, heads: int, both_ways: bool) -> None:
        super().__init__()
        self.buckets = buckets // 2 if both_ways else buckets  # in each direction
        self.longest = longest
        self.both_ways = both_ways
        self.table = Embedding(buckets, heads)

    def forward(self, ahead: Tensor) -> Tensor:
        """How far each key lies ahead of each query [batch, queries, keys] -> [batch, heads, queries, keys]"""
        distance = ahead.abs() if self.both_ways else (-ahead).clamp_min(0)
        exact = self.buckets // 2  # distances below this have a bucket each; beyond it, buckets grow geometrically
        growth = (distance.clamp_min(1).float() / exact).log() / math.log(self.longest / exact)
        far = (exact + (growth * (self.buckets - exact)).long()).clamp_max(self.buckets - 1)
        bucket = torch.where(distance < exact, distance.long(), far)
        if self.both_ways:
            bucket = torch.where(ahead > 0, bucket + self.buckets, bucket)
        return self.table(bucket).movedim(-1, 1)


class BiasedAttend(Attend):
    """Self-attention that adds one bias [batch, heads, queries, keys] to the scores of every layer."""

    def __init__(self, bias: Tensor, visible: Tensor, cache: Seq2SeqAttend | None = None) -> None:
        """visible: bool [batch, queries, keys]. cache: where the decoder's earlier keys and values are."""
        self._bias = bias.masked_fill(~visible[:, None], -torch.inf)
        self._visible = visible
        self._cache = cache

    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, edit_weights: WeightsEdit | None = None
    ) -> Tensor:
        assert k is not None and v is not None
        if self._cache is not None:
            k, v = self._cache.with_earlier(layer, k, v)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        edited = edit_weights(q @ k.mT + self._bias) if edit_weights else None
        if edited is not None:
            return (edited.masked_fill(~self._visible[:, None], 0) @ v).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, self._bias, scale=1.0).transpose(1, 2)
