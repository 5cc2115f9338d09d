"""T5: an encoder reads the source once, and a decoder attends to that. Both know positions only by their distance."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn

from ..attend import Seq2SeqAttend
from ..attention import LayerTokens
from ..base import Block
from ..blocks import GELU, GatedMLP, RMSNorm, Steer
from ..config import Config, require
from ..decoder import Decoder
from ..specs import AttentionSpec, FFNSpec, Purpose
from ..weights import expect_many_rows
from .cross_attention import BiasedAttend, DenseSeq2SeqAttend, PositionBias
from .plain import PlainAttention, PlainMLP, require_plain_attention
from .scaled_head import scale_head


@dataclass(frozen=True, kw_only=True)
class T5Config(Config):
    """The layers are the decoder's."""

    architecture = "t5"
    purpose = Purpose.SEQ2SEQ

    encoder_layers: int
    encoder_width: int  # of its FFNs
    buckets: int = 32
    longest_distance: int = 128
    is_gated: bool = True  # with GELU; or else the FFN is plain, with ReLU
    scales_output: bool = False
    end_id: int = 1
    start_id: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_plain_attention(self)
        require(not any(self.sliding), "T5's attention has no window, so no layer can slide")
        self.require_sizes("encoder_width", "buckets")
        require(0 < self.encoder_layers <= 1024, f"the encoder has {self.encoder_layers} layers")
        require(
            4 <= self.buckets < 2 * self.longest_distance, f"{self.buckets} buckets for {self.longest_distance} places"
        )
        ids = {self.end_id, self.start_id}
        require(
            len(ids) == 2 and 0 <= min(ids) <= max(ids) < self.vocab_size, f"a source cannot end with the ids {ids}"
        )

    @property
    def source_ending(self) -> tuple[int, int]:
        return self.end_id, self.start_id

    def attention_spec(self, layer: int) -> AttentionSpec:
        return replace(super().attention_spec(layer), kind="target", memory="target", rotated=0)

    @cached_property
    def attention_specs(self) -> tuple[AttentionSpec, ...]:
        """Each layer's self-attention, and then each layer's cross-attention."""
        own = [spec.attention for spec in self.layer_specs]
        cross = [replace(spec, kind="source", memory="source", kv_source=spec.kv_source + len(own)) for spec in own]
        return (*own, *cross)

    def highlights(self) -> dict[str, str]:
        return {"Encoder": f"{self.encoder_layers} layers"}


class T5Layer(Block):
    def __init__(self, config: T5Config, layer: int, in_encoder: bool = False) -> None:
        super().__init__()
        hidden = config.hidden_size
        eps = config.norm_eps
        width = config.encoder_width if in_encoder else config.ffn_widths[layer]
        self.input_layernorm = RMSNorm(hidden, eps)
        self.self_attn = PlainAttention(config, 0 if in_encoder else layer)
        if not in_encoder:
            self.cross_layernorm = RMSNorm(hidden, eps)
            self.cross_attn = PlainAttention(config, config.layers + layer)
        self.pre_feedforward_layernorm = RMSNorm(hidden, eps)
        self.mlp = GatedMLP(hidden, FFNSpec(width), GELU()) if config.is_gated else PlainMLP(hidden, width, nn.ReLU())
        self.steer = Steer()

    def forward(
        self, x: Tensor, own: LayerTokens, across: LayerTokens | None = None, source: Tensor | None = None
    ) -> Tensor:
        """[batch, tokens, hidden], likewise. across: for cross-attention to the source, or to the cache's."""
        normed = self.input_layernorm(x)
        x = x + self.self_attn(normed, own, normed)
        if across is not None:
            x = x + self.cross_attn(self.cross_layernorm(x), across, source)
        return self.steer(x + self.mlp(self.pre_feedforward_layernorm(x)))


class T5Encoder(Block):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.position_bias = PositionBias(config.buckets, config.longest_distance, config.heads, both_ways=True)
        self.layers = nn.ModuleList(T5Layer(config, layer, in_encoder=True) for layer in range(config.encoder_layers))
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)

    def forward(self, x: Tensor, tokens: LayerTokens, groups: Tensor) -> Tensor:
        """[batch, tokens, hidden], likewise. groups: [batch, tokens]; tokens with one number see each other."""
        bias = self.position_bias(tokens.positions[:, None] - tokens.positions[..., None])
        own = replace(tokens, attend=BiasedAttend(bias, groups[:, None] == groups[..., None]))
        for layer in self.layers:
            x = layer(x, own)
        return self.norm(x)


class T5(Decoder):
    """It takes the source with its end marker, the start token, and the target. The source's own logits are zeros."""

    dense_attend = DenseSeq2SeqAttend

    def __init__(self, config: T5Config) -> None:
        super().__init__(config, T5Layer, embedding_scale=1.0)
        self.encoder = T5Encoder(config)
        self.position_bias = PositionBias(config.buckets, config.longest_distance, config.heads, both_ways=False)
        expect_many_rows(self.encoder)
        if config.scales_output:
            scale_head(self, config.hidden_size**-0.5)

    def transform(
        self, x: Tensor, ids: Tensor | None, by_layer: list[LayerTokens], table_rows: Tensor | None
    ) -> Tensor:
        tokens = replace(by_layer[0], keep=None)
        attend = cast(Seq2SeqAttend, tokens.attend)
        first_cross = self.config.layers  # cross-attention's numbers follow those of self-attention
        source = None
        if attend.has_source:
            parts = 2 * attend.documents + attend.is_source  # a number for each document's source, and for its target
            source = self.encoder(x, tokens, parts)
        if not attend.has_target:
            for place, layer in enumerate(self.layers):
                attend.write(first_cross + place, *layer.cross_attn.keys_and_values(source))  # type: ignore[operator, union-attr]
            return by_layer[-1].kept(torch.zeros_like(x))
        visible, key_positions = attend.target_layout()
        bias = self.position_bias(key_positions[:, None] - tokens.positions[..., None])
        self_attend = BiasedAttend(bias, visible, attend)
        for place, layer in enumerate(self.layers):
            own = replace(tokens, attend=self_attend, layer=place)
            across = replace(tokens, layer=first_cross + place)
            x = self.run_layer(layer, x, own, across, source)
        return by_layer[-1].kept(x * ~attend.is_source[..., None])
