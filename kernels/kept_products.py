"""Lets a checkpointed layer's second run reuse the products of its first, which are most of its work."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

from torch import Tensor

_Product = Callable[[], Tensor]
_current: ContextVar[Callable[[_Product], Tensor] | None] = ContextVar("products", default=None)


def kept_or_computed(product: _Product) -> Tensor:
    return product() if (handler := _current.get()) is None else handler(product)


def two_runs(budget: int) -> tuple[AbstractContextManager, AbstractContextManager]:
    """For the `context_fn` of torch's `checkpoint`. The first run keeps its products until they fill `budget` bytes."""
    kept: deque[tuple[Tensor, int]] = deque()

    def keep(product: _Product) -> Tensor:
        nonlocal budget
        result = product()
        if (budget := budget - result.nbytes) >= 0:
            kept.append((result, result._version))
        return result

    def reuse(product: _Product) -> Tensor:
        result, version = kept.popleft() if kept else (None, 0)
        return result if result is not None and result._version == version else product()  # a hook may have changed it

    return _Handling(keep), _Handling(reuse, kept.clear)  # torch may end a run early, and a third must not start midway


class _Handling(AbstractContextManager):
    """It can be entered again, as it is for each backward pass through one graph."""

    def __init__(self, handler: Callable[[_Product], Tensor], finish: Callable[[], None] = lambda: None) -> None:
        self._handler, self._finish = handler, finish

    def __enter__(self) -> None:
        self._token = _current.set(self._handler)

    def __exit__(self, *_: object) -> None:
        self._finish()
        _current.reset(self._token)
