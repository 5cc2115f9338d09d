"""A recorded step: a list of calls, joined by the values that pass between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .operation import Operation


class Value:
    """Stands for a tensor that the program computes. Weights, inputs and the cache appear as themselves."""


@dataclass(eq=False)
class Call:
    function: Callable[..., Any]  # an Operation, or one of torch's
    args: tuple
    kwargs: dict[str, Any]
    results: list[Value]
    is_pure: bool = True  # False if torch changes an argument in place

    @property
    def inputs(self) -> list[Value]:
        return _leaves((self.args, self.kwargs), Value)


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
    return _leaves(tree, Tensor)


def _leaves(tree: Any, kind: type) -> list[Any]:
    if isinstance(tree, tuple | list | dict):
        return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in _leaves(item, kind)]
    return [tree] if isinstance(tree, kind) else []


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """For arguments: nested tuples, lists and dicts."""
    if isinstance(tree, dict):
        return {key: map_leaves(change, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return (list if isinstance(tree, list) else tuple)([map_leaves(change, item) for item in tree])
    return change(tree)
