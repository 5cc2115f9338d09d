"""How the CPU compiles a step: for its exact number of tokens, into a list of native calls."""

from torch import Tensor

from ..jit.call_list import CallList
from ..jit.lowering import Lower, Lowering, StepShape
from .buffers import allocate


class CpuLowering(Lowering):
    max_tokens = 32  # above this, Python's overhead is negligible beside the kernels
    traces_dry = False

    def __init__(self, is_encoder: bool) -> None:
        # An encoder's texts have many lengths, and its recordings are small because they hold no logits.
        self.max_recordings = 64 if is_encoder else 6

    def lower_for(self, shape: StepShape) -> Lower:
        return CallList

    def take_outputs(self, result: Tensor, shape: StepShape, keep: Tensor) -> Tensor:
        return allocate(*result.shape).copy_(result)  # pooled memory saves the page faults of a plain clone
