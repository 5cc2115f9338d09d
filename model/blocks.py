"""Norms, activations, the gated feed-forward network, and the places where an experiment can reach in."""

import torch
from torch import Tensor, nn

from .. import kernels
from .base import Block
from .specs import FFNSpec
from .weights import Linear, gated


class Tap(Block):
    """Changes nothing. It gives a value a module path, for hooks."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class Steer(Block):
    """Adds a control vector's direction [hidden], if it has one."""

    direction: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("direction", None)

    def forward(self, x: Tensor) -> Tensor:
        return x if self.direction is None else x + self.direction


class RMSNorm(Block):
    def __init__(self, width: int, eps: float, learned: bool = True, start: float = 1.0) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.full([width], start)) if learned else None

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


class LayerNorm(Block):
    def __init__(self, width: int, eps: float, bias: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)


class GELU(Block):
    function = "gelu"  # names it in a fingerprint

    def forward(self, x: Tensor) -> Tensor:
        return kernels.gelu(x)


class SiLU(Block):
    function = "silu"

    def forward(self, x: Tensor) -> Tensor:
        return kernels.silu(x)


class GaussianTopK(Block):
    """Keeps a token's largest units without sorting: relu(x - mean - quantile * std)."""

    def __init__(self, quantile: float) -> None:
        super().__init__()
        self.quantile = quantile

    def forward(self, x: Tensor) -> Tensor:
        return kernels.gaussian_top_k(x, self.quantile)

    def extra_repr(self) -> str:
        return f"quantile={self.quantile:.3f}"


class GatedMLP(Block):
    """down(act(gate(x)) * up(x)), with an optionally sparse gate."""

    def __init__(self, hidden: int, spec: FFNSpec, activation: nn.Module) -> None:
        super().__init__()
        width = spec.width
        quantile = spec.sparsity_quantile
        self.gate_proj = Linear(hidden, width)
        self.sparsity = None if quantile is None else GaussianTopK(quantile)
        self.act_fn = activation
        self.up_proj = Linear(hidden, width)
        self.down_proj = Linear(width, hidden, sparse_input=quantile is not None and quantile > 1)  # under 16% fire

    def forward(self, x: Tensor) -> Tensor:
        """[..., hidden] -> [..., hidden]"""
        gate = self.gate_proj(x)
        if self.sparsity is not None:
            gate = self.sparsity(gate)
        return self.down_proj(gated(self.up_proj, x, self.act_fn(gate)))
