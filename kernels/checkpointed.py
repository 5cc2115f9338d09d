"""What makes the two runs of a checkpointed layer cheap in training.

The second reuses the products of the first, which are most of its work. And in both, the small operations run on their
kernels: only the backward pass needs their references.
"""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_Product = Callable[[], Tensor]


class Run(AbstractContextManager):
    """One of the two. The second is entered again for each backward pass through one graph."""

    def __init__(self, kept: deque[tuple[Tensor, int]], budget: int | None) -> None:
        self._kept, self._budget = kept, budget

    def __enter__(self) -> None:
        self._token = current_run.set(self)

    def __exit__(self, *_: object) -> None:
        current_run.reset(self._token)
        if self._budget is None:  # torch may end a second run early, and a third must not start midway
            self._kept.clear()

    def product(self, compute: _Product) -> Tensor:
        if self._budget is None:
            result, version = self._kept.popleft() if self._kept else (None, 0)
            return result if result is not None and result._version == version else compute()  # a hook may edit it
        result = compute()
        self._budget -= result.nbytes
        if self._budget >= 0:
            self._kept.append((result, result._version))
        return result


current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)


def two_runs(budget: int) -> tuple[Run, Run]:
    """For the `context_fn` of torch's `checkpoint`. The first run keeps its products until they fill `budget` bytes."""
    kept: deque[tuple[Tensor, int]] = deque()
    return Run(kept, budget), Run(kept, None)


class KernelForward(torch.autograd.Function):
    """An operation whose value comes from its kernel, and whose gradient from its reference."""

    @staticmethod
    def forward(ctx: Any, operation: Any, *args: Any) -> Tensor:
        ctx.reference, ctx.constants = operation.reference, [None if isinstance(x, Tensor) else x for x in args]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in args))
        return operation.run(*args).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        given = list(zip(ctx.constants, ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True))
        args = [constant if x is None else x.detach().requires_grad_(wanted) for constant, x, wanted in given]
        with torch.enable_grad():
            ctx.reference(*args).backward(gradient)
        return None, *(getattr(arg, "grad", None) for arg in args)
