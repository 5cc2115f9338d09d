"""A function as a list of prepared calls on fixed memory. It is to the CPU and Metal what a CUDA graph is to CUDA."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..cpu import extension
from ..cpu.buffers import BufferPool, allocate
from ..nested import tensors_in
from .intercept import Interceptor, call_and_check_purity, name_of

_COMPUTE_NOTHING = {"__get__", "__len__", "numel", "view", "detach", "empty", "new_empty", "empty_like"}
# These compute each value by itself. torch's sums and products take an order that depends on the shape.
_BATCH_INVARIANT = {
    "add", "sub", "mul", "div", "neg", "cos", "sin", "lt", "ne", "__and__", "where", "arange",
    "stack", "cat", "__getitem__", "contiguous", "flatten", "reshape", "clone", "to", "float", "long", "int",
}  # fmt: skip


class CallList:
    """Calls `function` once. `replay` then computes its result again, from the present contents of the same tensors."""

    def __init__(self, function: Callable[[], Tensor]) -> None:
        collector = _CallCollector()
        self.result = collector.run(function)
        self.is_batch_invariant = collector.foreign_calls <= _BATCH_INVARIANT
        self._steps: list[Callable[[], object]] = []
        for is_python, group in groupby(collector.steps, callable):
            if is_python:
                self._steps += group
            else:  # consecutive native calls run without returning to Python
                self._steps.append(partial(extension.run, tuple(group)))

    def replay(self) -> Tensor:
        """Overwrites and returns `result`."""
        for step in self._steps:
            step()
        return self.result


def launch_gpu_kernel(kernel: Callable[..., None], *args: object, **options: object) -> None:
    """Calls the kernel through torch's override protocol, which is how a `CallList` sees it."""
    if has_torch_function(args[:1]):
        return handle_torch_function(launch_gpu_kernel, args[:1], kernel, *args, **options)
    return kernel(*args, **options)


class _CallCollector(Interceptor):
    def __init__(self) -> None:
        self.steps: list[Any] = []  # the extension's prepared calls, and Python callables for the rest
        self.foreign_calls: set[str] = set()  # the names of the rest
        self._memory = BufferPool()

    def intercept(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if name_of(function) in _COMPUTE_NOTHING:
            return function(*args, **kwargs)
        if function is allocate:
            return self._memory.empty(*args)
        if function is extension.launch:
            # The prepared call holds aliases, so each buffer still returns to the pool when Python lets go of it.
            # A replay keeps the order of the calls, so reusing the buffer is safe there too.
            name, *operands = args
            prepared = extension.prepare(name, *map(self._memory.alias, operands))
            self.steps.append(prepared)
            return extension.run((prepared,))
        if function is launch_gpu_kernel:
            kernel, *operands = args
            launch = partial(kernel, *operands, **kwargs)
            self.steps.append(launch)
            self.foreign_calls.add(name_of(function))
            return launch()
        return self._collect_torch_call(function, args, kwargs)

    def _collect_torch_call(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        result, is_pure = call_and_check_purity(function, args, kwargs)
        if not is_pure:
            self.steps.append(partial(function, *args, **kwargs))
            self.foreign_calls.add(name_of(function))
            return result
        if args and result is args[0]:
            return result
        outputs = tensors_in(result)
        if not all(_is_empty_or_view(output, args) for output in outputs):
            self.steps.append(partial(_recompute, outputs, function, args, kwargs))
            self.foreign_calls.add(name_of(function))
        return result


def _is_empty_or_view(output: Tensor, args: tuple) -> bool:
    if not output.numel():
        return True
    address = output.untyped_storage().data_ptr()
    return any(arg.untyped_storage().data_ptr() == address for arg in tensors_in(args))


def _recompute(outputs: list[Tensor], function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
    """Later calls read the first results' memory, so the new results are copied there."""
    for output, value in zip(outputs, tensors_in(function(*args, **kwargs)), strict=True):
        output.copy_(value)
