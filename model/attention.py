"""Grouped-query attention with RoPE. Where keys and values are kept is the business of `attend`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import kernels
from .blocks import RMSNorm
from .config import Config
from .weights import Linear

Angles = tuple[Tensor, Tensor]  # cos and sin, each [batch, tokens, head_dim / 2]

Attend = Callable[[int, Tensor, Tensor | None, Tensor | None], Tensor]
"""attend(layer, q, k, v) -> [batch, queries, heads, head_dim]

q is [batch, queries, heads, head_dim], rotated and scaled. k and v are [batch, tokens, kv_heads, head_dim], or None
in a layer that shares KV. With fewer queries than tokens, the queries are those that the model's `keep` names.
"""


def rope_frequencies(config: Config, sliding: bool) -> Tensor:
    """Radians per position: float32 [head_dim / 2], on the CPU."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device="cpu") / config.head_dim
    frequencies = 1 / (config.rope_base_sliding if sliding else config.rope_base) ** exponents
    if config.rope_stretch and not sliding:
        frequencies /= frequencies.new_tensor(config.rope_stretch)
    return frequencies


@dataclass(frozen=True)
class Scope:
    """What one layer knows about the tokens that it is given."""

    attend: Attend
    key_angles: Angles
    query_angles: Angles
    keep: Tensor | None = None  # set in the one layer that drops tokens, once it has their keys and values

    def kept(self, x: Tensor) -> Tensor:
        """[..., tokens, width] -> [..., kept tokens, width]"""
        return x if self.keep is None else x.index_select(-2, self.keep)


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int, qk_norm: bool = False, v_norm: bool = False) -> None:
        super().__init__()
        hidden, dim, eps = config.hidden_size, config.head_dim, config.norm_eps
        self.layer, self.head_dim, self.scale = layer, dim, config.attention_scale
        self.owns_kv = layer < config.owning_layers
        self.q_proj = Linear(hidden, config.heads * dim)
        self.q_norm = RMSNorm(dim, eps) if qk_norm else None
        if self.owns_kv:
            self.k_proj = Linear(hidden, config.kv_heads * dim)
            self.k_norm = RMSNorm(dim, eps) if qk_norm else None
            self.v_proj = Linear(hidden, config.kv_heads * dim)
            self.v_norm = RMSNorm(dim, eps, learned=False) if v_norm else None
        self.o_proj = Linear(config.heads * dim, hidden)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        """[batch, tokens, hidden] -> [batch, kept tokens, hidden]"""
        k = v = None
        if self.owns_kv:
            k = kernels.rotate(self._heads(self.k_proj(x), self.k_norm), *scope.key_angles)
            v = self._heads(self.v_proj(x), self.v_norm)
        q = kernels.rotate(self._heads(self.q_proj(scope.kept(x)), self.q_norm), *scope.query_angles)
        if self.scale != 1:
            q = q * self.scale
        return self.o_proj(scope.attend(self.layer, q, k, v).flatten(-2))

    def _heads(self, x: Tensor, norm: nn.Module | None) -> Tensor:
        heads = x.unflatten(-1, (-1, self.head_dim))
        return heads if norm is None else norm(heads)


class DenseAttend:
    """The `attend` of a call without a cache. It holds the donor layers' keys and values for that call."""

    def __init__(self, config: Config, positions: Tensor, keep: Tensor | None) -> None:
        self.config, self.keep = config, keep
        distance = positions.unsqueeze(-1) - positions.unsqueeze(-2)
        # A position below its predecessor starts a new document, and documents do not see each other.
        document = (positions.diff(prepend=positions[..., :1]) < 0).cumsum(-1)
        causal = (distance >= 0) & (document.unsqueeze(-1) == document.unsqueeze(-2))
        self.visible = {False: causal, True: causal & (distance < config.window)}
        self.donors = {config.kv_source(layer) for layer in range(config.owning_layers, config.layers)}
        self.donated: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None) -> Tensor:
        if k is None or v is None:
            k, v = self.donated[self.config.kv_source(layer)]
        elif layer in self.donors:
            self.donated.setdefault(layer, (k, v))  # a checkpointed layer comes here twice
        visible = self.visible[self.config.sliding[layer]]
        if q.shape[1] < k.shape[1]:
            visible = visible[:, self.keep]
        return kernels.masked_attention(q, k, v, visible)
