"""The first transformers' blocks: attention without RoPE, over its own input or another, and an FFN without a gate."""

import torch
from torch import Tensor, nn

from ..attention import Attending, LayerTokens
from ..base import Block
from ..blocks import Tap
from ..config import Config, require
from ..weights import Linear


def require_plain_attention(config: Config) -> None:
    """Refuses the settings that `PlainAttention` has no weights for."""
    require(config.kv_heads == config.heads, f"each head has its own key, so kv_heads must be {config.heads}")
    config.require_own_kv("each layer has its own keys")


class PlainAttention(Attending):
    def __init__(self, config: Config, layer: int, bias: bool = False) -> None:
        """layer: its number in `config.attention_specs`."""
        super().__init__()
        spec = config.attention_specs[layer]
        hidden = config.hidden_size
        self.head_dim = spec.key_size
        self.scale = spec.scale
        width = spec.heads * spec.key_size
        self.q_proj, self.k_proj, self.v_proj = (Linear(hidden, width, bias=bias) for _ in range(3))
        self.heads = Tap()
        self.o_proj = Linear(width, hidden, bias=bias)

    def forward(self, x: Tensor, tokens: LayerTokens, source: Tensor | None) -> Tensor:
        """x and source [batch, tokens, hidden] -> [batch, kept tokens, hidden]. None: the source is cached."""
        k, v = (None, None) if source is None else self.keys_and_values(source)
        q = self.q_proj(tokens.kept(x)).unflatten(-1, (-1, self.head_dim))
        if self.scale != 1:
            q = q * self.scale
        return self.o_proj(self.heads(self.attended(tokens, q, k, v)).flatten(-2))

    def keys_and_values(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, tokens, hidden] -> each [batch, tokens, heads, head size]"""
        k = self.k_proj(source).unflatten(-1, (-1, self.head_dim))
        v = self.v_proj(source).unflatten(-1, (-1, self.head_dim))
        return k, v


class PlainMLP(Block):
    def __init__(self, hidden: int, width: int, activation: nn.Module, bias: bool = False) -> None:
        super().__init__()
        self.up_proj = Linear(hidden, width, bias=bias)
        self.act_fn = activation
        self.down_proj = Linear(width, hidden, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.up_proj(x)))


def follows(marker: int, ids: Tensor, positions: Tensor) -> Tensor:
    """bool [batch, tokens]: whether that id comes earlier in each token's document, whose positions count from 0."""
    earlier = (ids == marker).cumsum(-1) - (ids == marker).long()
    starts = torch.arange(ids.shape[-1], device=ids.device) - positions.long()
    return earlier > earlier.gather(-1, starts.clamp_min(0))
