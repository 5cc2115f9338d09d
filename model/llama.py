"""Llama: the plain pre-norm transformer."""

from torch import Tensor

from .attention import Attention, LayerTokens
from .base import Block
from .blocks import GatedMLP, RMSNorm, SiLU, Steer
from .config import Config
from .decoder import Decoder


class LlamaConfig(Config):
    architecture = "llama"


class LlamaLayer(Block):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = GatedMLP(config.hidden_size, config.layer_specs[layer].ffn, SiLU())
        self.steer = Steer()

    def forward(self, x: Tensor, tokens: LayerTokens) -> Tensor:
        """[batch, tokens, hidden] -> [batch, kept tokens, hidden]"""
        x = tokens.kept(x) + self.self_attn(self.input_layernorm(x), tokens)
        return self.steer(x + self.mlp(self.post_attention_layernorm(x)))


class Llama(Decoder):
    def __init__(self, config: Config) -> None:
        super().__init__(config, LlamaLayer, embedding_scale=1.0)
