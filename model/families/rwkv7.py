"""RWKV-7: no attention and no positions. Each head keeps a matrix, which every token fades, erases from and adds to."""

import math
from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import InvalidArgument
from ..attend import RecurrentAttend
from ..attention import LayerTokens
from ..base import Block
from ..blocks import LayerNorm, Steer, Tap
from ..config import Config, require
from ..decoder import Decoder
from ..specs import AttentionSpec
from ..weights import Linear
from .plain import PlainMLP
from .recurrence import DenseRecurrentAttend, Scan

_STRONGEST_DECAY = math.exp(-0.5)


@dataclass(frozen=True, kw_only=True)
class RWKV7Config(Config):
    architecture = "rwkv7"

    decay_rank: int
    rate_rank: int
    value_rank: int
    gate_rank: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_sizes("decay_rank", "rate_rank", "value_rank", "gate_rank")
        require(not any(self.sliding), "RWKV has no attention, so no layer can slide")
        self.require_own_kv("RWKV has no keys and values to share")
        require(
            self.heads * self.head_dim == self.hidden_size, f"heads of {self.head_dim} cannot fill {self.hidden_size}"
        )

    def attention_spec(self, layer: int) -> AttentionSpec:
        """A state has the last token's input to both blocks, and the heads' matrices."""
        size = self.hidden_size * (2 + self.head_dim)
        spec = super().attention_spec(layer)
        return replace(spec, kind="state", memory="state", rotated=0, kv_heads=1, key_size=size, value_size=0)


@dataclass
class Carried:
    """What one call's layers share."""

    scan: Scan
    attend: RecurrentAttend
    first_values: Tensor | None = None


class Bottleneck(Block):
    def __init__(self, hidden: int, rank: int, activation: nn.Module, bias: bool = True) -> None:
        super().__init__()
        self.inward = Linear(hidden, rank)
        self.act_fn = activation
        self.outward = Linear(rank, hidden, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.outward(self.act_fn(self.inward(x)))


class HeadNorm(Block):
    def __init__(self, heads: int, size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(heads * size))
        self.bias = nn.Parameter(torch.zeros(heads * size))

    def forward(self, x: Tensor) -> Tensor:
        """[..., heads, size] -> [..., heads * size]"""
        return F.layer_norm(x, x.shape[-1:], eps=self.eps).flatten(-2) * self.weight + self.bias


class TimeMix(Block):
    def __init__(self, config: RWKV7Config, layer: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.head_dim = config.head_dim
        self.x_x = nn.Parameter(torch.full([6, 1, 1, hidden], 0.5))  # how much each input takes from the last token
        self.k_k, self.k_a, self.r_k = (nn.Parameter(torch.ones(hidden)) for _ in range(3))
        self.r_proj, self.k_proj, self.v_proj = (Linear(hidden, hidden) for _ in range(3))
        self.w_lora = Bottleneck(hidden, config.decay_rank, nn.Tanh())
        self.a_lora = Bottleneck(hidden, config.rate_rank, nn.Identity())
        self.v_lora = Bottleneck(hidden, config.value_rank, nn.Identity()) if layer else None
        self.g_lora = Bottleneck(hidden, config.gate_rank, nn.Sigmoid(), bias=False)
        self.heads = Tap()
        self.g_norm = HeadNorm(config.heads, config.head_dim, config.head_dim * config.norm_eps)
        self.o_proj = Linear(hidden, hidden)

    def forward(self, x: Tensor, carried: Carried, state: list[Tensor]) -> Tensor:
        """[batch, tokens, hidden], likewise. It replaces the last input and the matrices in `state`."""
        previous, state[0] = carried.scan.shifted(state[0], x)
        for_r, for_w, for_k, for_v, for_a, for_g = x + (previous - x) * self.x_x
        r, k, v = self.r_proj(for_r), self.k_proj(for_k), self.v_proj(for_v)
        decay = (-_STRONGEST_DECAY * self.w_lora(for_w).sigmoid()).exp()
        rate = self.a_lora(for_a).sigmoid()
        if self.v_lora is not None:
            if carried.first_values is None:
                raise InvalidArgument("RWKV's first layer must stay first, since the others mix its values into theirs")
            v = v + (carried.first_values - v) * self.v_lora(for_v).sigmoid()
        elif carried.first_values is None:  # a checkpointed layer comes here twice
            carried.first_values = v

        def by_head(values: Tensor) -> Tensor:
            return values.unflatten(-1, (-1, self.head_dim))

        erased = F.normalize(by_head(k * self.k_k), dim=-1)
        k = by_head(k + k * self.k_a * (rate - 1))
        r, v, decay, rate = map(by_head, (r, v, decay, rate))
        matrices = state[2].unflatten(-1, (-1, self.head_dim, self.head_dim))
        read, matrices = carried.scan.run(_update, matrices, r, decay, k, v, erased, erased * rate)
        state[2] = matrices.flatten(1)
        bonus = ((r * k * by_head(self.r_k)).sum(-1, keepdim=True) * v).flatten(-2)  # from the token itself
        return self.o_proj((self.g_norm(self.heads(read)) + bonus) * self.g_lora(for_g))


def _update(
    matrix: Tensor, r: Tensor, decay: Tensor, k: Tensor, v: Tensor, key: Tensor, loss: Tensor
) -> tuple[Tensor, Tensor]:
    """matrix: [sequences, heads, value, key]. The others: [sequences, heads, size]. What `key` finds is erased."""
    found = matrix @ key[..., None]
    matrix = (
        (matrix * decay[..., None, :])
        .addcmul(found, loss[..., None, :], value=-1)
        .addcmul(v[..., None], k[..., None, :])
    )
    return (matrix @ r[..., None])[..., 0], matrix


class SquaredReLU(Block):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu().square()


class RWKV7Layer(Block):
    def __init__(self, config: RWKV7Config, layer: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.sizes = (hidden, hidden, hidden * config.head_dim)
        self.attn_norm = LayerNorm(hidden, config.norm_eps)
        self.attn = TimeMix(config, layer)
        self.ffn_norm = LayerNorm(hidden, config.norm_eps)
        self.x_k = nn.Parameter(torch.full([hidden], 0.5))
        self.mlp = PlainMLP(hidden, config.ffn_widths[layer], SquaredReLU())
        self.steer = Steer()

    def forward(self, x: Tensor, carried: Carried, place: int) -> Tensor:
        """[batch, tokens, hidden], likewise. place: of this layer in the model."""
        held = carried.attend.read_state(place)
        if held is None:
            held = x.new_zeros(carried.scan.sequences, sum(self.sizes))
        state = list(held.split(self.sizes, -1))  # the last input of the time mix, that of the FFN, and the matrices
        x = x + self.attn(self.attn_norm(x), carried, state)
        normed = self.ffn_norm(x)
        previous, state[1] = carried.scan.shifted(state[1], normed)
        carried.attend.write_state(place, torch.cat(state, -1))
        return self.steer(x + self.mlp(normed + (previous - normed) * self.x_k))


class RWKV7(Decoder):
    dense_attend = DenseRecurrentAttend

    def __init__(self, config: RWKV7Config) -> None:
        super().__init__(config, RWKV7Layer, embedding_scale=1.0)
        self.embed_norm = LayerNorm(config.hidden_size, config.norm_eps)
        self.norm = LayerNorm(config.hidden_size, config.norm_eps)  # type: ignore[assignment]

    def transform(
        self, x: Tensor, ids: Tensor | None, by_layer: list[LayerTokens], table_rows: Tensor | None
    ) -> Tensor:
        attend = cast(RecurrentAttend, by_layer[0].attend)
        x = self.embed_norm(x)
        carried = Carried(Scan(attend.documents), attend)
        for place, layer in enumerate(self.layers):
            x = self.run_layer(layer, x, carried, place)
        return by_layer[-1].kept(x)
