"""Seeing every call that a function makes to torch and to our operations."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .program import tensors_in
from .torch_internals import function_mode_depth, pop_function_mode, version_counters

_KNOWN_TO_CHANGE_NOTHING = {
    "__get__",
    "__getitem__",
    "unflatten",
    "flatten",
    "float",
    "contiguous",
}  # and very frequent


class Watcher(TorchFunctionMode):
    _finished = False  # from then on it does nothing, should torch ever put it back on the stack

    def see(self, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Makes the call, or one in its place. What that calls in turn is not seen."""
        raise NotImplementedError

    def watch(self, function: Callable[[], Tensor]) -> Tensor:
        depth = function_mode_depth()
        try:  # not `with`: Ctrl-C inside torch's own pushing and popping of modes leaves the stack uneven
            self.__enter__()
            return function()
        finally:
            self._finished = True
            while function_mode_depth() > depth:
                pop_function_mode()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return func(*args, **kwargs or {}) if self._finished else self.see(func, args, kwargs or {})


def changes_nothing(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Calls a function of torch's. Returns its result, and whether it left its arguments as they were."""
    if getattr(function, "__name__", "") in _KNOWN_TO_CHANGE_NOTHING:
        return function(*args, **kwargs), True
    given = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_inference()]
    versions = version_counters(given)
    result = function(*args, **kwargs)
    return result, versions == version_counters(given)
