"""Grouped-query attention with RoPE. Where keys and values are kept is the business of `attend`."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from .. import kernels
from .base import Block
from .blocks import RMSNorm
from .config import Config
from .weights import Linear

Angles = tuple[Tensor, Tensor]  # cos and sin, each [batch, tokens, key size / 2]

Attend = Callable[[int, Tensor, Tensor | None, Tensor | None], Tensor]
"""attend(layer, q, k, v) -> [batch, queries, heads, value size]

q is [batch, queries, heads, key size], rotated and scaled. k and v are [batch, tokens, kv heads, size], or None
in a layer that shares KV. With fewer queries than tokens, the queries are those that the model's `keep` names.
"""


@dataclass(frozen=True)
class LayerTokens:
    """The tokens that one layer is given: how they attend, their RoPE angles, and which of them go on."""

    attend: Attend
    key_angles: Angles
    query_angles: Angles
    keep: Tensor | None = None  # set in the one layer that drops tokens, once it has their keys and values

    def kept(self, x: Tensor) -> Tensor:
        """[..., tokens, width] -> [..., kept tokens, width]"""
        return x if self.keep is None else x.index_select(-2, self.keep)


class Attention(Block):
    def __init__(self, config: Config, layer: int, qk_norm: bool = False, v_norm: bool = False) -> None:
        super().__init__()
        spec, hidden, eps = config.layer_specs[layer].attention, config.hidden_size, config.norm_eps
        self.layer, self.head_dim, self.value_size, self.scale = layer, spec.key_size, spec.value_size, spec.scale
        self.owns_kv = spec.kv_source == layer
        self.q_proj = Linear(hidden, spec.heads * spec.key_size)
        self.q_norm = RMSNorm(spec.key_size, eps) if qk_norm else None
        if self.owns_kv:
            self.k_proj = Linear(hidden, spec.kv_heads * spec.key_size)
            self.k_norm = RMSNorm(spec.key_size, eps) if qk_norm else None
            self.v_proj = Linear(hidden, spec.kv_heads * spec.value_size)
            self.v_norm = RMSNorm(spec.value_size, eps, learned=False) if v_norm else None
        self.o_proj = Linear(spec.heads * spec.value_size, hidden)

    def forward(self, x: Tensor, tokens: LayerTokens) -> Tensor:
        """[batch, tokens, hidden] -> [batch, kept tokens, hidden]"""
        k = v = None
        if self.owns_kv:
            k = kernels.rotate(_heads(self.k_proj(x), self.head_dim, self.k_norm), *tokens.key_angles)
            v = _heads(self.v_proj(x), self.value_size, self.v_norm)
        q = kernels.rotate(_heads(self.q_proj(tokens.kept(x)), self.head_dim, self.q_norm), *tokens.query_angles)
        if self.scale != 1:
            q = q * self.scale
        return self.o_proj(tokens.attend(self.layer, q, k, v).flatten(-2))


def _heads(x: Tensor, size: int, norm: nn.Module | None) -> Tensor:
    heads = x.unflatten(-1, (-1, size))
    return heads if norm is None else norm(heads)


class DenseAttend:
    """The `attend` of a call without a cache. It holds the donor layers' keys and values for that call."""

    def __init__(self, config: Config, positions: Tensor, keep: Tensor | None, both_ways: bool = False) -> None:
        """both_ways: whether tokens at one position see each other, as embeddings do in a cache."""
        self.config, self.keep = config, keep
        distance = positions.unsqueeze(-1) - positions.unsqueeze(-2)
        # A position below its predecessor starts a new document, and documents do not see each other.
        starts = positions.diff(prepend=positions[..., :1]) < 0
        document = (starts if both_ways else starts | (positions == 0)).cumsum(-1)
        together = document.unsqueeze(-1) == document.unsqueeze(-2)
        causal = together & (distance >= 0) if both_ways else together.tril()
        self.visible = {
            kind: causal if spec.window is None else causal & (distance < spec.window)
            for kind, spec in config.attention_kinds.items()
        }
        self.donors = {source for layer in range(config.layers) if (source := config.kv_source(layer)) != layer}
        self.donated: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None) -> Tensor:
        if k is None or v is None:
            k, v = self.donated[self.config.kv_source(layer)]
        elif layer in self.donors:
            self.donated.setdefault(layer, (k, v))  # a checkpointed layer comes here twice
        visible = self.visible[self.config.layer_specs[layer].attention.kind]
        if q.shape[1] < k.shape[1]:
            visible = visible[:, self.keep]
        return kernels.masked_attention(q, k, v, visible)
