"""Gemma 3's text model: norms on both sides of each block, and normalised queries and keys."""

import math

from torch import Tensor

from .attention import Attention, LayerTokens
from .base import Block
from .blocks import GELU, GatedMLP, RMSNorm, Steer
from .config import Config
from .decoder import Decoder


class Gemma3Config(Config):
    architecture = "gemma3"


class Gemma3Layer(Block):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        eps = config.norm_eps
        self.input_layernorm = RMSNorm(hidden, eps)
        self.self_attn = Attention(config, layer, qk_norm=True)
        self.post_attention_layernorm = RMSNorm(hidden, eps)
        self.pre_feedforward_layernorm = RMSNorm(hidden, eps)
        self.mlp = GatedMLP(hidden, config.layer_specs[layer].ffn, GELU())
        self.post_feedforward_layernorm = RMSNorm(hidden, eps)
        self.steer = Steer()

    def forward(self, x: Tensor, tokens: LayerTokens) -> Tensor:
        """[batch, tokens, hidden] -> [batch, kept tokens, hidden]"""
        x = tokens.kept(x) + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), tokens))
        return self.steer(x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x))))


class Gemma3(Decoder):
    def __init__(self, config: Config) -> None:
        super().__init__(config, Gemma3Layer, embedding_scale=math.sqrt(config.hidden_size))
