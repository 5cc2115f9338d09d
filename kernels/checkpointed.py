"""Makes gradient checkpointing cheap. A checkpointed layer runs twice: in the forward pass, and again for the backward.

The second pass reuses the matrix products of the first, which are most of its work. And in both, the small operations
run on their kernels: only their gradients need the references.
"""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .torch_internals import version_counters

_SavedProducts = deque[tuple[Tensor, tuple[int, ...]]]  # each with its version counter, in the order of their use


class CheckpointPass(AbstractContextManager):
    """One of the two passes through a checkpointed layer. While it is entered, it is the `current_pass`."""

    def __init__(self, saved: _SavedProducts) -> None:
        self._saved = saved

    def __enter__(self) -> None:
        self._token = current_pass.set(self)

    def __exit__(self, *_: object) -> None:
        current_pass.reset(self._token)

    def product(self, compute: Callable[[], Tensor]) -> Tensor:
        """The result of the layer's next matrix product."""
        raise NotImplementedError


class _Forward(CheckpointPass):
    def __init__(self, saved: _SavedProducts, budget: int) -> None:
        super().__init__(saved)
        self._bytes_left = budget

    def product(self, compute: Callable[[], Tensor]) -> Tensor:
        result = compute()
        self._bytes_left -= result.nbytes
        if self._bytes_left >= 0:
            self._saved.append((result, version_counters([result])))
        return result


class _Recomputation(CheckpointPass):
    """It is entered again for each backward pass through one graph."""

    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        # torch may stop a recomputation early. The next one must not take the leftovers for its first products.
        self._saved.clear()

    def product(self, compute: Callable[[], Tensor]) -> Tensor:
        if not self._saved:
            return compute()
        result, version = self._saved.popleft()
        was_edited = version_counters([result]) != version  # by a hook, in place
        return compute() if was_edited else result


current_pass: ContextVar[CheckpointPass | None] = ContextVar("current_pass", default=None)


def checkpoint_passes(budget: int) -> tuple[CheckpointPass, CheckpointPass]:
    """For the `context_fn` of torch's `checkpoint`. The first pass saves up to `budget` bytes of products."""
    saved: _SavedProducts = deque()
    return _Forward(saved, budget), _Recomputation(saved)


class KernelForward(torch.autograd.Function):
    """An operation whose value comes from its kernel, and whose gradient from its reference."""

    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Tensor], reference: Callable[..., Tensor], *args: Any) -> Tensor:
        ctx.reference = reference
        # Both lists have an entry for every argument, which is None if the argument is in the other list.
        ctx.constants = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        return kernel(*args).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        args = []
        for constant, tensor, needs_gradient in zip(
            ctx.constants, ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True
        ):
            args.append(constant if tensor is None else tensor.detach().requires_grad_(needs_gradient))
        with torch.enable_grad():
            ctx.reference(*args).backward(gradient)
        return None, None, *(getattr(arg, "grad", None) for arg in args)
