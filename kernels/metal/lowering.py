"""How Metal compiles a step: one of few tokens becomes a list of launches."""

from collections.abc import Callable

from torch import Tensor

from ..gpu.lowering import GpuLowering
from ..jit.call_list import CallList
from ..jit.lowering import Lower, StepShape
from . import FEW_TOKENS, METAL


class MetalLowering(GpuLowering):
    def lower_for(self, shape: StepShape) -> Lower | None:
        return _LaunchList if shape.tokens <= FEW_TOKENS else None


class _LaunchList:
    """A `CallList` keeps every tensor that its step makes, so it is used only where no matrix gets unpacked."""

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self.result = function()  # this checks the kernels, and the checks must stay out of the list
        self._replay = function
        if all(METAL.guard.verdicts.values()):  # a kernel that has failed gives way to torch, which unpacks
            self._replay = CallList(function).replay

    def replay(self) -> Tensor:
        return self._replay()
