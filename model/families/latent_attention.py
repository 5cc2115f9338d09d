"""Latent attention. All heads share one key, of a latent and a rotated part, and the latent is their value too."""

import torch
from torch import Tensor

from ... import kernels
from ..attention import Angles, Attending, LayerTokens
from ..blocks import RMSNorm, Tap
from ..config import Config
from ..weights import Linear, Routed

_EPS = 1e-6


class LatentAttention(Attending):
    def __init__(
        self, config: Config, layer: int, plain_size: int, value_size: int, query_rank: int, gain: float = 1.0
    ) -> None:
        """A head has `plain_size` and `value_size`. query_rank: 0 for one projection. gain: of the rotated part."""
        super().__init__()
        spec = config.attention_specs[layer]
        hidden = config.hidden_size
        self.scale = spec.scale
        self.gain = gain
        self.query_rank = query_rank
        latent = spec.value_size
        self.query_parts = (plain_size, spec.rope_size)
        self.key_parts = (latent, spec.rope_size)
        if query_rank:
            self.q_a_proj = Linear(hidden, query_rank)
            self.q_a_layernorm = RMSNorm(query_rank, _EPS)
            self.q_b_proj = Linear(query_rank, spec.heads * sum(self.query_parts))
        else:
            self.q_proj = Linear(hidden, spec.heads * sum(self.query_parts))
        self.kv_a_proj_with_mqa = Linear(hidden, spec.key_size)
        self.kv_a_layernorm = RMSNorm(latent, _EPS)
        # What would expand the latent to a head's key and value is applied to its query and its output instead.
        self.k_b_proj = Routed(spec.heads, plain_size, latent)
        self.v_b_proj = Routed(spec.heads, latent, value_size)
        self.heads = Tap()
        self.o_proj = Linear(spec.heads * value_size, hidden)

    def forward(self, x: Tensor, tokens: LayerTokens) -> Tensor:
        """[batch, tokens, hidden] -> [batch, kept tokens, hidden]"""
        latent, k_rope = self.kv_a_proj_with_mqa(x).unsqueeze(-2).split(self.key_parts, -1)
        latent = self.kv_a_layernorm(latent)
        x = tokens.kept(x)
        k = torch.cat([latent, _rotated(k_rope, tokens.key_angles)], -1)

        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if self.query_rank else self.q_proj(x)
        q_plain, q_rope = q.unflatten(-1, (self.k_b_proj.count, sum(self.query_parts))).split(self.query_parts, -1)
        # Each head has its own matrix in k_b_proj and v_b_proj, as if it were an expert. [batch, tokens, heads]
        head_ids = torch.arange(q_plain.shape[-2], dtype=torch.int32, device=x.device)
        head_ids = head_ids.expand(q_plain.shape[:-1]).contiguous()
        q_latent = self.k_b_proj(q_plain, head_ids)
        q = torch.cat([q_latent, _rotated(q_rope, tokens.query_angles) * self.gain], -1) * self.scale

        heads = self.v_b_proj(self.attended(tokens, q, k, latent), head_ids)
        return self.o_proj(self.heads(heads).flatten(-2))


def _rotated(x: Tensor, angles: Angles) -> Tensor:
    """RoPE on interleaved pairs. The result stays de-interleaved, which changes no product of a query and a key."""
    return kernels.rotate(torch.cat([x[..., 0::2], x[..., 1::2]], -1), *angles)
