"""Attention without a cache: which of a call's tokens see each other, and a block of queries at a time."""

from functools import partial

import torch
from torch import Tensor

from .. import kernels
from .attend import WeightsEdit
from .config import Config
from .specs import AttentionSpec
from .transforms import has_values, recomputed

_QUERIES_AT_ONCE = 512


def positions_under(mask: Tensor, positions: Tensor | None) -> Tensor:
    """mask: bool [batch, tokens]. Padding takes the position of the token before it, so it starts no document."""
    if positions is None:
        return (mask.cumsum(-1) - 1).clamp_min(0)
    last_real = (torch.arange(mask.shape[-1], device=mask.device) * mask).cummax(-1).values
    return (positions * mask).gather(-1, last_real)


class DenseAttend:
    """The `attend` of a call without a cache. It holds the donor layers' keys and values for that call.

    positions: [batch, tokens]. keep: the tokens that are still queries when there are fewer of those than keys.
    allows_ties: whether tokens at one position see each other, as embeddings do in a cache.
    mask: bool [batch, tokens], false for padding. ids: [batch, tokens], which show where images are.
    """

    def __init__(
        self,
        config: Config,
        positions: Tensor,
        keep: Tensor | None,
        allows_ties: bool = False,
        mask: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> None:
        self.config = config
        self.positions = positions
        self.keep = keep
        self.allows_ties = allows_ties
        self.places = torch.arange(positions.shape[-1], device=positions.device)
        # A position below its predecessor starts a new document, and documents do not see each other.
        starts = positions.diff(prepend=positions[..., :1]) < 0
        if not allows_ties:
            starts = starts | (positions == 0)
        self.documents = starts.cumsum(-1)
        if mask is not None:  # each padding token is a document of its own
            self.documents = torch.where(mask, (starts & mask).cumsum(-1), -1 - self.places)
        self.images = None  # [batch, tokens]: a number for each image, and 0 for text
        if ids is not None and config.two_way_id is not None:
            self.images = _numbered_runs(ids == config.two_way_id)
        self.donors = {config.kv_source(layer) for layer in range(config.layers) if config.kv_source(layer) != layer}
        self.donated: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, edit_weights: WeightsEdit | None = None
    ) -> Tensor:
        if k is None or v is None:
            k, v = self.donated[self.config.kv_source(layer)]
        elif layer in self.donors:
            self.donated.setdefault(layer, (k, v))  # a checkpointed layer comes here twice
        spec = self.config.attention_specs[layer]
        queries = self._queries(q)
        if edit_weights:
            edited = kernels.edited_attention(q, k, v, self._visible(queries, k.shape[1], spec), edit_weights)
            if edited is not None:  # an edit may well divide by zero where padding sees only itself
                return edited.masked_fill(self.documents[:, queries, None, None] < 0, 0)
        if not has_values(q) or q.shape[1] <= _QUERIES_AT_ONCE:
            return kernels.masked_attention(q, k, v, self._visible(queries, k.shape[1], spec))
        blocks = zip(q.split(_QUERIES_AT_ONCE, 1), queries.split(_QUERIES_AT_ONCE), strict=True)
        return torch.cat([recomputed(partial(self._block, own, spec), rows, k, v) for rows, own in blocks], 1)

    def _queries(self, q: Tensor) -> Tensor:
        """Their places among the tokens: the kept ones, or else the last."""
        if self.keep is not None and q.shape[1] == len(self.keep):
            return self.keep
        return self.places[-q.shape[1] :]

    def _block(self, queries: Tensor, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        visible = self._visible(queries, k.shape[1], spec)
        seen = visible.flatten(0, -2).any(0).nonzero()
        span = slice(int(seen[0]), int(seen[-1]) + 1)
        return kernels.masked_attention(q, k[:, span], v[:, span], visible[..., span])

    def _visible(self, queries: Tensor, keys: int, spec: AttentionSpec) -> Tensor:
        """bool [batch, queries, keys], for keys that are the last tokens."""
        query_positions = self.positions[:, queries, None]
        key_positions = self.positions[:, None, -keys:]
        visible = self.documents[:, queries, None] == self.documents[:, None, -keys:]
        if spec.direction == "both ways":
            if spec.window is not None:
                visible = visible & ((key_positions - query_positions).abs() < spec.window)
            return visible

        is_past = key_positions <= query_positions if self.allows_ties else self.places[-keys:] <= queries[:, None]
        if spec.direction == "images both ways" and self.images is not None:
            image = self.images[:, queries, None]
            is_past = is_past | ((image > 0) & (image == self.images[:, None, -keys:]))
        visible = visible & is_past
        if spec.window is not None:
            visible = visible & (key_positions > query_positions - spec.window)
        return visible


class MaskedAttend(DenseAttend):
    """A user's mask, bool [batch, heads or 1, queries, keys], says what each token sees. Sliding windows still hold."""

    def __init__(self, config: Config, positions: Tensor, keep: Tensor | None, mask: Tensor) -> None:
        super().__init__(config, positions, keep)
        self.mask = mask

    def _visible(self, queries: Tensor, keys: int, spec: AttentionSpec) -> Tensor:
        visible = self.mask[:, :, queries, -keys:]
        if spec.window is not None:
            distances = self.positions[:, queries, None] - self.positions[:, None, -keys:]
            visible = visible & (distances.abs() < spec.window)[:, None]
        # A token that sees nothing, as padding may, sees itself, so that its softmax is defined.
        is_itself = self.places[-keys:] == queries[:, None]
        return visible | (is_itself & ~visible.any(-1, keepdim=True))


def _numbered_runs(flags: Tensor) -> Tensor:
    """bool [batch, tokens] -> a positive number for each run of true, and 0 elsewhere"""
    return ((~flags).cumsum(-1) + 1) * flags
