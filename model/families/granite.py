"""IBM's Granite with experts: Llama with a mixture for its FFN, and with constant factors here and there."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from ..attention import Attention, LayerTokens
from ..base import Block
from ..blocks import RMSNorm, SiLU, Steer
from ..config import Config, require
from ..decoder import Decoder
from ..experts import Experts
from ..specs import ExpertsSpec, FFNSpec
from ..weights import Linear
from .scaled_head import scale_head


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(Config):
    architecture = "granitemoe"

    experts: ExpertsSpec
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("embedding_scale", "residual_scale", "logit_divisor"):
            require(0 < getattr(self, name) < math.inf, f"{name} is {getattr(self, name)}; it must be positive")

    def ffn_spec(self, layer: int) -> FFNSpec:
        return replace(super().ffn_spec(layer), experts=self.experts)


class GraniteLayer(Block):
    def __init__(self, config: GraniteConfig, layer: int) -> None:
        super().__init__()
        self.scale = config.residual_scale
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.router = Linear(config.hidden_size, config.experts.count)
        self.experts = Experts(config.hidden_size, config.experts, SiLU())
        self.steer = Steer()

    def forward(self, x: Tensor, tokens: LayerTokens) -> Tensor:
        """[batch, tokens, hidden] -> [batch, kept tokens, hidden]"""
        x = tokens.kept(x) + self.self_attn(self.input_layernorm(x), tokens) * self.scale
        normed = self.post_attention_layernorm(x)
        return self.steer(x + self.experts(normed, self.router(normed)) * self.scale)


class Granite(Decoder):
    def __init__(self, config: GraniteConfig) -> None:
        super().__init__(config, GraniteLayer, config.embedding_scale)
        scale_head(self, 1 / config.logit_divisor)
