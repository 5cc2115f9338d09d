"""Records one call as a list of operations, which is then fused and repeated without the Python that made it."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import Tensor

from . import ops
from .fusion import fuse
from .operation import Operation
from .program import Call, Program, Value, map_leaves, tensors_in
from .torch_internals import is_alias_of
from .watching import Watcher, changes_nothing

# What a call may tell Python about a tensor: these are the same in every replay.
_LAYOUT_QUERIES = {"__get__", "__len__", "size", "dim", "ndimension", "numel", "nelement", "stride", "element_size"}
_LAYOUT_QUERIES |= {"is_contiguous", "is_floating_point", "is_complex", "is_inference", "data_ptr", "untyped_storage"}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}


class Lowered(Protocol):
    """A back end's own form of a function, which it calls once: native calls, or a CUDA graph."""

    result: Tensor

    def replay(self) -> Tensor:
        """Computes the result again, from the new contents of the same tensors, in place of the last."""


class Recording:
    """Calls `function` once. `replay` then computes its result again, from the new contents of the same tensors.

    lower: if it is None, a replay makes the fused calls from Python.
    dry_on: the tensors whose contents will change. If they are given, that one call only pretends to run our
        operations on them. Then there is no `result`, and only the fused kernels ever have to be compiled.
    """

    def __init__(
        self,
        function: Callable[[], Tensor],
        lower: Callable[[Callable[[], Tensor]], Lowered] | None,
        dry_on: Sequence[Tensor] = (),
    ) -> None:
        self._lower, recorder = lower, _Recorder(dry_on)
        self._lowered: Lowered | None = None
        self.result: Tensor | None = None
        self.replayable = False
        with suppress(_NeedsValues):
            result = recorder.watch(function)
            self.program = fuse(Program(recorder.calls, recorder.value_of(result)), result.device)
            self.result, self.replayable = None if dry_on else result, recorder.is_repeatable

    def replay(self) -> Tensor:
        """The next replay may overwrite what it returns."""
        if self._lower is None:
            return self.program.run()
        if self._lowered is not None:
            return self._lowered.replay()
        self._lowered = self._lower(self.program.run)
        return self._lowered.result


class _NeedsValues(BaseException):
    """Ends a dry call before Python can act on a value that is only pretended."""


class _Recorder(Watcher):
    def __init__(self, dry_on: Sequence[Tensor]) -> None:
        self._is_dry = bool(dry_on)
        # The ids of those tensors, and the values that follow from them. The rest is computed, as a module may keep it.
        self._changing: set[int | Value] = set(map(id, dry_on))
        self.calls: list[Call] = []
        self.is_repeatable = True  # whether the same calls would be right for other values
        self._values: dict[int, tuple[weakref.ref, Value]] = {}  # by id, and weakly, so that memory is freed as usual

    def value_of(self, leaf: Any) -> Any:
        """The `Value` for a tensor that a recorded call made. Anything else is a constant, and stands for itself."""
        known = self._values.get(id(leaf))
        return known[1] if known and known[0]() is leaf else leaf

    def see(self, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = self._record(function, args, kwargs)
        if self._is_dry and not self.is_repeatable:
            raise _NeedsValues
        return result

    def _record(self, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        function = function if kwargs else _as_operation(name, args) or function
        is_changing = self._is_dry and any(map(self._changes, tensors_in((args, kwargs))))
        if isinstance(function, Operation):
            args, kwargs = function.positional(args, kwargs), {}
            result, is_pure = (function.pretend if is_changing else function.run)(*args), True
        else:
            result, is_pure = changes_nothing(function, args, kwargs)
            if is_pure and not tensors_in(result):
                self.is_repeatable &= name in _LAYOUT_QUERIES or not tensors_in(args)  # or Python may branch on a value
                return result
            self.is_repeatable &= not _is_shaped_by_values(name, args, kwargs)
            if is_pure and args and result is args[0]:  # such as `.float()`
                return result
        tensors = tensors_in(result)
        if self._is_dry and is_pure and tensors and not any(tensor.numel() for tensor in tensors):
            return result  # a constant, as in the last layers of a step that needs no logits
        call = Call(function, map_leaves(self.value_of, args), map_leaves(self.value_of, kwargs), [], is_pure)
        call.is_view = is_pure and not isinstance(function, Operation) and _are_views(tensors, args)
        base = call.args[0].base if call.is_view and isinstance(call.args[0], Value) else None
        for tensor in tensors:
            self.is_repeatable &= not torch.is_autocast_enabled(tensor.device.type)  # which a replay would lack
            call.results.append(Value.like(tensor, base))
            self._values[id(tensor)] = weakref.ref(tensor), call.results[-1]
        self._changing.update(call.results if is_changing else ())
        self.calls.append(call)
        return result

    def _changes(self, tensor: Tensor) -> bool:
        value = self.value_of(tensor)
        return (value if isinstance(value, Value) else id(tensor)) in self._changing


def _are_views(results: list[Tensor], args: tuple) -> bool:
    return bool(args) and isinstance(args[0], Tensor) and all(is_alias_of(x, args[0]) for x in results)


def _is_shaped_by_values(name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    given = tensors_in((args, kwargs))
    if name == "__getitem__":
        index = args[1] if isinstance(args[1], tuple) else args[1:]
        bounds = [(each.start, each.stop, each.step) for each in index if isinstance(each, slice)]
        if tensors_in(bounds) or any(each.dtype == torch.bool for each in given[1:]):
            return True
    if name in _SHAPED_BY_VALUES or (name, len(args) + len(kwargs)) == ("where", 1):
        return True
    if name == "repeat_interleave" and not given[-1].is_floating_point():
        return True
    return any(not (each.ndim or each.is_floating_point()) for each in given)  # torch takes it for a size or an index


def _as_operation(name: str, args: tuple) -> Operation | None:
    """The operation for a plain `a + b` or `a * b`. It gives the same bits, and can be fused."""
    if name not in ("add", "mul") or len(args) != 2 or not _is_float_rows(x := args[0]):
        return None
    if not isinstance(other := args[1], Tensor):
        return ops.multiply if name == "mul" and isinstance(other, float) else None
    if not _is_float_rows(other):
        return None
    if name == "add":
        return ops.add if other.shape == x.shape else None
    return ops.multiply if other.shape in (x.shape, x.shape[-1:], (1,)) else None


def _is_float_rows(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.float32 and x.ndim > 0 and x.numel() > 0
