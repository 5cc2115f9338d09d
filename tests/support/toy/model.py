"""A toy transformer. Attention and the FFN run side by side, and each layer has a window of its own."""

from dataclasses import dataclass, replace

from torch import Tensor

from gemma3n.model import Block, Config, Decoder
from gemma3n.model.attention import Attention, LayerTokens
from gemma3n.model.blocks import GatedMLP, RMSNorm, SiLU, Steer
from gemma3n.model.specs import AttentionSpec


@dataclass(frozen=True, kw_only=True)
class ToyConfig(Config):
    architecture = "toy"

    windows: tuple[int, ...]  # one per layer; 0 is full attention
    full_key_size: int  # of the full layers. Their values, and the other layers' keys and values, have `head_dim`

    def __post_init__(self) -> None:
        self.require_one_per_layer("windows")
        self.require_sizes("full_key_size")
        super().__post_init__()

    def attention_spec(self, layer: int) -> AttentionSpec:
        spec, window = super().attention_spec(layer), self.windows[layer]
        if window:
            return replace(spec, kind=f"window of {window}", window=window)
        return replace(spec, key_size=self.full_key_size)


class ToyLayer(Block):
    def __init__(self, config: ToyConfig, layer: int) -> None:
        super().__init__()
        self.shared_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = Attention(config, layer)
        self.mlp = GatedMLP(config.hidden_size, config.layer_specs[layer].ffn, SiLU())
        self.steer = Steer()

    def forward(self, x: Tensor, tokens: LayerTokens) -> Tensor:
        """[batch, tokens, hidden] -> [batch, kept tokens, hidden]"""
        normed = self.shared_norm(x)
        return self.steer(tokens.kept(x) + self.self_attn(normed, tokens) + self.mlp(tokens.kept(normed)))


class Toy(Decoder):
    def __init__(self, config: ToyConfig) -> None:
        super().__init__(config, ToyLayer, embedding_scale=1.0)
