"""DeepSeek-V2: latent attention, and after the first layers a mixture of experts beside some that every token uses."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..attention import LayerTokens
from ..base import Block
from ..blocks import GatedMLP, RMSNorm, SiLU, Steer
from ..config import Config, require
from ..decoder import Decoder
from ..experts import Experts
from ..specs import AttentionSpec, ExpertsSpec, FFNSpec
from ..weights import Linear
from .latent_attention import LatentAttention
from .yarn import Yarn


@dataclass(frozen=True, kw_only=True)
class DeepSeek2Config(Config):
    """`head_dim` is the size of a query. RoPE rotates its last `rotated_size` values."""

    architecture = "deepseek2"

    latent_size: int
    rotated_size: int
    value_size: int
    query_rank: int = 0
    yarn: Yarn | None = None
    experts: ExpertsSpec
    dense_layers: int = 0  # the first ones
    shared_experts: int = 1
    expert_scale: float = 1.0
    groups: tuple[int, int] = (1, 1)  # of experts, and from how many of them a token may choose

    def __post_init__(self) -> None:
        self.require_sizes("latent_size", "rotated_size", "value_size", "shared_experts")
        if self.query_rank:
            self.require_sizes("query_rank")
        require(self.kv_heads == 1, f"all heads share one latent, so kv_heads must be 1, not {self.kv_heads}")
        self.require_own_kv("each layer has its own latent")
        require(self.rotated_size < self.head_dim, f"{self.rotated_size} of a head's {self.head_dim} values turn")
        require(
            0 < self.expert_scale < math.inf and self.dense_layers >= 0,
            "the experts' scale or first layer is impossible",
        )
        groups, used = self.groups
        experts = self.experts
        is_even = 0 < used <= groups and experts.count % groups == 0
        require(
            is_even and experts.used <= experts.count // groups * used,
            f"{experts} cannot form the groups {self.groups}",
        )
        super().__post_init__()

    def attention_spec(self, layer: int) -> AttentionSpec:
        spec = super().attention_spec(layer)
        size = self.latent_size
        spec = replace(
            spec, key_size=size + self.rotated_size, value_size=size, rotated=self.rotated_size, memory="latent"
        )
        yarn = self.yarn
        if yarn is None:
            return spec
        return replace(
            spec,
            rope=yarn.rope(self.rope_base, self.rotated_size),
            scale=spec.scale * yarn.sharpening(yarn.mscale_all_dim),
        )

    def ffn_spec(self, layer: int) -> FFNSpec:
        if layer < self.dense_layers:
            return super().ffn_spec(layer)
        return FFNSpec(self.shared_experts * self.experts.width, experts=self.experts)


class DeepSeek2Layer(Block):
    def __init__(self, config: DeepSeek2Config, layer: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        ffn = config.layer_specs[layer].ffn
        plain = config.head_dim - config.rotated_size
        self.has_experts = ffn.experts is not None
        self.scale = config.expert_scale
        self.groups = config.groups
        self.input_layernorm = RMSNorm(hidden, config.norm_eps)
        gain = config.yarn.rotated_sharpening if config.yarn else 1.0
        self.self_attn = LatentAttention(config, layer, plain, config.value_size, config.query_rank, gain)
        self.post_attention_layernorm = RMSNorm(hidden, config.norm_eps)
        if ffn.experts:
            self.router = Linear(hidden, ffn.experts.count)
            self.experts = Experts(hidden, ffn.experts, SiLU(), among_all=True)
            self.shared_experts = GatedMLP(hidden, ffn, SiLU())
        else:
            self.mlp = GatedMLP(hidden, ffn, SiLU())
        self.steer = Steer()

    def forward(self, x: Tensor, tokens: LayerTokens) -> Tensor:
        """[batch, tokens, hidden] -> [batch, kept tokens, hidden]"""
        x = tokens.kept(x) + self.self_attn(self.input_layernorm(x), tokens)
        normed = self.post_attention_layernorm(x)
        if not self.has_experts:
            return self.steer(x + self.mlp(normed))
        scores = self.router(normed)
        mixed = self.experts(normed, scores, ranks=_in_best_groups(scores, *self.groups))
        return self.steer(x + mixed * self.scale + self.shared_experts(normed))


def _in_best_groups(scores: Tensor, groups: int, used: int) -> Tensor:
    """[..., experts], with minus infinity outside the groups that have the best experts"""
    if used == groups:
        return scores
    grouped = scores.unflatten(-1, (groups, scores.shape[-1] // groups))
    best = grouped.amax(-1, keepdim=True)
    return grouped.masked_fill(best < best.topk(used, -2).values[..., -1:, :], -torch.inf).flatten(-2)


class DeepSeek2(Decoder):
    def __init__(self, config: DeepSeek2Config) -> None:
        super().__init__(config, DeepSeek2Layer, embedding_scale=1.0)
