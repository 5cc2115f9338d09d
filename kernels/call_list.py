"""A function as a list of prepared calls on fixed memory: what the CPU and Metal have for a CUDA graph."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from .cpu import extension
from .cpu.buffers import Recycler, allocate
from .program import tensors_in
from .watching import Watcher, changes_nothing

_FREE = {"__get__", "__len__", "numel", "view", "detach", "empty", "new_empty", "empty_like"}  # they compute nothing


class CallList:
    def __init__(self, function: Callable[[], Tensor]) -> None:
        lister = _Lister()
        self.result = lister.watch(function)
        self._steps: list[Callable[[], object]] = []
        for is_torch, group in groupby(lister.steps, callable):
            steps = tuple(group)
            self._steps += steps if is_torch else [partial(extension.run, steps)]

    def replay(self) -> Tensor:
        """Overwrites and returns `result`."""
        for step in self._steps:
            step()
        return self.result


def launch_listed(kernel: Callable[..., None], *args: Any, **options: Any) -> None:
    """Calls a GPU's kernel. It follows torch's override protocol, which is how a `CallList` sees it."""
    if has_torch_function(args[:1]):
        return handle_torch_function(launch_listed, args[:1], kernel, *args, **options)
    return kernel(*args, **options)


class _Lister(Watcher):
    def __init__(self) -> None:
        self.steps: list[Any] = []  # prepared native calls, and Python callables for the rest
        self._memory = Recycler()

    def see(self, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if getattr(function, "__name__", "") in _FREE:
            return function(*args, **kwargs)
        if function is allocate:
            return self._memory.empty(*args)
        if function is extension.launch:
            # A replay keeps this order, so memory that the Python has let go of can serve a later step there too.
            self.steps.append(extension.prepare(*map(self._memory.alias, args)))
            return extension.run((self.steps[-1],))
        if function is launch_listed:
            self.steps.append(partial(args[0], *args[1:], **kwargs))
            return self.steps[-1]()
        result, is_pure = changes_nothing(function, args, kwargs)
        if not is_pure:
            self.steps.append(partial(function, *args, **kwargs))
        elif not (args and result is args[0]) and not all(_is_view(output, args) for output in tensors_in(result)):
            self.steps.append(partial(_recompute, tensors_in(result), function, args, kwargs))
        return result


def _is_view(output: Tensor, args: tuple) -> bool:
    memory = output.untyped_storage().data_ptr()
    return not output.numel() or any(arg.untyped_storage().data_ptr() == memory for arg in tensors_in(args))


def _recompute(outputs: list[Tensor], function: Callable[..., Any], args: tuple, kwargs: dict) -> None:
    for output, value in zip(outputs, tensors_in(function(*args, **kwargs)), strict=True):
        output.copy_(value)
