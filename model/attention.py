"""Grouped-query attention with RoPE. Where keys and values are kept is the business of `attend`."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .. import kernels
from ..errors import InvalidArgument
from .attend import Attend
from .base import Block
from .blocks import RMSNorm, Tap
from .config import Config
from .specs import AttentionSpec
from .weights import Linear

Angles = tuple[Tensor, Tensor]  # cos and sin, each [batch, tokens, key size / 2]
Stage = Literal["scores", "weights"]  # of attention: before the softmax, and after it
AttentionHook = Callable[[Tensor], Tensor | None]  # [batch, heads, queries, keys] -> the same, or None to keep it


@dataclass(frozen=True)
class LayerTokens:
    """The tokens that one layer is given: how they attend, their RoPE angles, and which of them go on."""

    attend: Attend
    layer: int  # its place in the model, so that one module can stand at several places
    spec: AttentionSpec  # of that place
    key_angles: Angles
    query_angles: Angles
    keep: Tensor | None  # set in the one layer that drops tokens, once it has their keys and values
    positions: Tensor  # [batch, tokens], of all the call's tokens

    def kept(self, x: Tensor) -> Tensor:
        """[..., tokens, width] -> [..., kept tokens, width]"""
        return x if self.keep is None else x.index_select(-2, self.keep)


class Attending(Block):
    """A block that calls `attend`, and lets hooks see and edit its scores and its weights."""

    def __init__(self) -> None:
        super().__init__()
        self._attention_hooks: OrderedDict[int, tuple[Stage, AttentionHook]] = OrderedDict()

    def attended(self, tokens: LayerTokens, q: Tensor, k: Tensor | None, v: Tensor | None) -> Tensor:
        if self._attention_hooks:
            return tokens.attend(tokens.layer, q, k, v, edit_weights=self._edited_weights)
        return tokens.attend(tokens.layer, q, k, v)

    def register_attention_hook(self, stage: Stage, hook: AttentionHook) -> RemovableHandle:
        """Scores and weights are no module's output, because they exist only while somebody asks for them."""
        handle = RemovableHandle(self._attention_hooks)
        self._attention_hooks[handle.id] = stage, hook
        return handle

    def _edited_weights(self, scores: Tensor) -> Tensor | None:
        edited_scores = self._run_hooks("scores", scores)
        if edited_scores is None:
            return self._run_hooks("weights", scores.softmax(-1))
        weights = edited_scores.masked_fill(scores == -torch.inf, -torch.inf).softmax(-1)  # hidden keys stay hidden
        edited_weights = self._run_hooks("weights", weights)
        return weights if edited_weights is None else edited_weights

    def _run_hooks(self, stage: Stage, x: Tensor) -> Tensor | None:
        """None if no hook has changed it."""
        edited = None
        for own_stage, hook in list(self._attention_hooks.values()):
            result = hook(x) if own_stage == stage else None
            if result is not None:
                x = edited = result
        return edited


class Attention(Attending):
    def __init__(
        self, config: Config, layer: int, qk_norm: bool = False, v_norm: bool = False, has_kv: bool = True
    ) -> None:
        """has_kv: false in a model that only reads another's keys and values."""
        super().__init__()
        spec = config.layer_specs[layer].attention
        hidden = config.hidden_size
        eps = config.norm_eps
        self.kind = spec.kind
        self.head_dim = spec.key_size
        self.value_size = spec.value_size
        self.scale = spec.scale
        self.has_kv = has_kv
        self.owns_kv = has_kv and spec.kv_source == layer
        self.q_proj = Linear(hidden, spec.heads * spec.key_size)
        # It starts at the size that gives the scores a variance of one.
        self.q_norm = RMSNorm(spec.key_size, eps, start=spec.key_size**-0.5 / spec.scale) if qk_norm else None
        if self.owns_kv:
            self.k_proj = Linear(hidden, spec.kv_heads * spec.key_size)
            self.k_norm = RMSNorm(spec.key_size, eps) if qk_norm else None
            self.v_proj = None if spec.k_as_v else Linear(hidden, spec.kv_heads * spec.value_size)
            self.v_norm = RMSNorm(spec.value_size, eps, learned=False) if v_norm else None
        self.heads = Tap()
        self.o_proj = Linear(spec.heads * spec.value_size, hidden)

    def forward(self, x: Tensor, tokens: LayerTokens) -> Tensor:
        """[batch, tokens, hidden] -> [batch, kept tokens, hidden]"""
        self._check_place(tokens)
        k = v = None
        if self.owns_kv:
            keys = self.k_proj(x)
            k = kernels.rotate(_heads(keys, self.head_dim, self.k_norm), *tokens.key_angles)
            v = _heads(keys if self.v_proj is None else self.v_proj(x), self.value_size, self.v_norm)
        q = kernels.rotate(_heads(self.q_proj(tokens.kept(x)), self.head_dim, self.q_norm), *tokens.query_angles)
        if self.scale != 1:
            q = q * self.scale
        return self.o_proj(self.heads(self.attended(tokens, q, k, v)).flatten(-2))

    def _check_place(self, tokens: LayerTokens) -> None:
        """A user may have moved this module to another layer."""
        layer = tokens.layer
        spec = tokens.spec
        if self.has_kv and self.owns_kv != (spec.kv_source == layer):
            needed = f"reads the keys and values of layer {spec.kv_source}" if self.owns_kv else "has k_proj and v_proj"
            raise InvalidArgument(f"by the config, layer {layer} {needed}, but the module at that place does not")
        if self.head_dim != spec.key_size:
            raise InvalidArgument(
                f"by the config, layer {layer} has heads of {spec.key_size}, but the module at that place has "
                f"heads of {self.head_dim}"
            )


def _heads(x: Tensor, size: int, norm: nn.Module | None) -> Tensor:
    heads = x.unflatten(-1, (-1, size))
    return heads if norm is None else norm(heads)
