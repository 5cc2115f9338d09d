"""Records the operations of one call and repeats them without its Python: a CUDA graph for the CPU."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import extension, native
from .buffers import Recycler, allocate

_FREE = {"__get__", "__len__", "numel", "view", "detach", "empty"}  # they compute nothing, and are very frequent
_HOST_READS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__", "__array__"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}


class Recording:
    """Calls `function` once. `replay` then computes its result again, from the new contents of the same tensors."""

    def __init__(self, function: Callable[[], Tensor]) -> None:
        recorder, depth = _Recorder(), torch._C._len_torch_function_stack()
        try:  # not `with`: Ctrl-C inside torch's own pushing and popping of modes leaves the stack uneven
            recorder.__enter__()
            self.result = function()
        finally:
            recorder.finished = True
            while torch._C._len_torch_function_stack() > depth:
                torch._C._pop_torch_function_stack()
        self.replayable = not recorder.read_on_host
        self._steps: list[Callable[[], object]] = []
        for is_torch, group in groupby(recorder.steps if self.replayable else (), callable):
            steps = tuple(group)
            self._steps += steps if is_torch else [partial(extension.run, steps)]

    def replay(self) -> Tensor:
        """Overwrites and returns `result`."""
        for step in self._steps:
            step()
        return self.result


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.steps: list[Any] = []  # prepared native calls, and Python callables for what torch computes
        self.read_on_host = False  # if so, the Python may have branched on a value
        self.finished = False  # from then on it does nothing, should torch ever put it back on the stack
        self._memory = Recycler()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _FREE or self.finished:
            return func(*args, **kwargs)
        if func is allocate:
            return self._memory.empty(*args)
        if func is extension.launch:
            # A replay keeps this order, so memory that the Python has let go of can serve a later step there too.
            self.steps.append(extension.prepare(*map(self._memory.alias, args)))
            return extension.run((self.steps[-1],))
        if not kwargs and (substitute := _native_arithmetic(name, args)):
            self.__enter__()
            result = substitute(*args)  # after a failure, `Recording` evens the stack
            self.__exit__(None, None, None)
            return result
        result = func(*args, **kwargs)
        if name in _HOST_READS:
            self.read_on_host = True
        elif name in _IN_PLACE or "out" in kwargs or (name.endswith("_") and not name.endswith("__")):
            self.steps.append(partial(func, *args, **kwargs))
        elif not all(_is_view(output, args) for output in _tensors(result)):
            self.steps.append(partial(_recompute, _tensors(result), func, args, kwargs))
        return result


def _native_arithmetic(name: str, args: tuple) -> Callable[..., Tensor] | None:
    """The kernel for a plain `a + b` or `a * b`. It gives the same bits, and keeps a replay inside native code."""
    if name not in ("add", "mul") or not all(map(_is_float_rows, _tensors(args))) or not native.accepts(*args):
        return None
    x, other = args
    if not isinstance(x, Tensor):
        return None
    if name == "add":
        return native.add if isinstance(other, Tensor) and other.shape == x.shape else None
    fits = other.shape in (x.shape, x.shape[-1:]) if isinstance(other, Tensor) else isinstance(other, float)
    return native.multiply if fits else None


def _is_float_rows(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.ndim > 0 and x.numel() > 0


def _tensors(value: object) -> list[Tensor]:
    return [item for item in (value if isinstance(value, tuple | list) else [value]) if isinstance(item, Tensor)]


def _is_view(output: Tensor, args: tuple) -> bool:
    memory = output.untyped_storage().data_ptr()
    return not output.numel() or any(arg.untyped_storage().data_ptr() == memory for arg in _tensors(args))


def _recompute(outputs: list[Tensor], func: Callable[..., Any], args: tuple, kwargs: dict) -> None:
    for output, value in zip(outputs, _tensors(func(*args, **kwargs)), strict=True):
        output.copy_(value)
