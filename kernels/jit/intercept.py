"""Intercepts every call that a function makes to torch and to our operations. Tracing and lowering both do that."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..nested import tensors_in
from ..torch_internals import function_mode_depth, pop_function_mode, version_counters

# These are called so often that it pays to skip the check.
_KNOWN_TO_BE_PURE = {"__get__", "__getitem__", "unflatten", "flatten", "float", "contiguous"}


class Interceptor(TorchFunctionMode):
    _is_finished = False  # from then on it passes calls through, should torch ever put it back on the stack

    def intercept(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Makes the call, or another in its place. What that calls in turn is not intercepted."""
        raise NotImplementedError

    def run(self, function: Callable[[], Tensor]) -> Tensor:
        # A `with` block would not do: a Ctrl-C while torch pushes or pops a mode leaves the stack of modes uneven.
        depth = function_mode_depth()
        try:
            self.__enter__()
            return function()
        finally:
            self._is_finished = True
            while function_mode_depth() > depth:
                pop_function_mode()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_finished:
            return func(*args, **kwargs)
        return self.intercept(func, args, kwargs)


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "")


def call_and_check_purity(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Calls a function of torch's. Returns its result, and whether it left its arguments as they were."""
    if name_of(function) in _KNOWN_TO_BE_PURE:
        return function(*args, **kwargs), True
    versioned = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_inference()]
    versions = version_counters(versioned)
    result = function(*args, **kwargs)
    return result, version_counters(versioned) == versions
