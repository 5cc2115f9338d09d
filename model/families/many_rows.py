"""An encoder multiplies all of a text's rows at once, where 16-bit integers beat floats."""

from torch import Tensor, nn

from ... import kernels
from ..weights import Linear

_MANY = 96


class ManyRowLinear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        if self.packing or self.adapters or x.numel() < _MANY * x.shape[-1]:
            return super().forward(x)
        y = kernels.bulk_linear(x, self.weight, None, self.compute_dtype)
        return y if self.bias is None else y + self.bias


def expect_many_rows(module: nn.Module) -> None:
    """For blocks that other models use a token at a time."""
    for each in module.modules():
        if type(each) is Linear:
            each.__class__ = ManyRowLinear
