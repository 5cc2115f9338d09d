"""A recorded step: a list of calls, joined by the values that pass between them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .operation import Operation

_NESTED = (tuple, list, dict)


class Value:
    """Stands for a tensor that the program computes. Weights, inputs and the cache appear as themselves."""

    __slots__ = ("_viewed", "dtype", "offset", "shape")

    def __init__(self, shape: torch.Size, dtype: torch.dtype, base: "Value | None" = None, offset: int | None = 0):
        """For a view of another value, the offset says where in that it starts, unless it is not contiguous."""
        self.shape, self.dtype, self._viewed, self.offset = shape, dtype, base, offset

    @staticmethod
    def like(tensor: Tensor, base: "Value | None" = None) -> "Value":
        return Value(tensor.shape, tensor.dtype, base, int(tensor.storage_offset()) if tensor.is_contiguous() else None)

    @property
    def base(self) -> "Value":
        return self._viewed or self


@dataclass(eq=False)
class Call:
    function: Callable[..., Any]  # an Operation, or one of torch's
    args: tuple
    kwargs: dict[str, Any]
    results: list[Value]
    is_pure: bool = True  # False if torch changes an argument in place
    is_view: bool = False  # whether its results only show its first argument's memory

    @cached_property
    def inputs(self) -> list[Value]:
        return _leaves((*self.args, *self.kwargs.values()), Value, [])


@dataclass
class Program:
    calls: list[Call]
    output: Value | Tensor

    def run(self) -> Tensor:
        """Lets go of each tensor after its last use, so that its memory can serve a later call."""
        last_use = {value: call for call in self.calls for value in (*call.results, *call.inputs)}
        tensors: dict[Value, Tensor] = {}

        def look_up(leaf: Any) -> Any:
            return tensors[leaf] if isinstance(leaf, Value) else leaf

        for call in self.calls:
            function = call.function.run if isinstance(call.function, Operation) else call.function
            results = tensors_in(function(*map_leaves(look_up, call.args), **map_leaves(look_up, call.kwargs)))
            tensors.update(zip(call.results, results, strict=True))
            for value in {*call.results, *call.inputs}:
                if last_use[value] is call and value is not self.output:
                    del tensors[value]
        return look_up(self.output)


def tensors_in(tree: Any) -> list[Tensor]:
    return _leaves((tree,), Tensor, [])


def _leaves(items: Iterable[Any], kind: type, found: list[Any]) -> list[Any]:
    for item in items:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, _NESTED):
            _leaves(item.values() if isinstance(item, dict) else item, kind, found)
    return found


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """For arguments: a tuple, a list or a dict, which may hold others."""
    if isinstance(tree, dict):
        return dict(zip(tree, map_leaves(change, list(tree.values())), strict=True)) if tree else {}
    items = [map_leaves(change, item) if isinstance(item, _NESTED) else change(item) for item in tree]
    return items if isinstance(tree, list) else tuple(items)
