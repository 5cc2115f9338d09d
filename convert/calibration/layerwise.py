"""Runs a model over all the texts one layer at a time, so that only one layer's inputs are in memory."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import InvalidArgument
from ...model import Backbone
from .gradients import HEAD_PATH
from .texts import Row

_STACKS = ("encoder.layers", "layers")  # in the order in which they run

Inputs = dict[str, list[tuple]]
"""By a matrix's path, the arguments of each of its calls."""


class _Call(NamedTuple):
    """What a layer gets beside the residual. That carries the keys and values which later layers share."""

    args: tuple
    kwargs: dict[str, Any]


def stage_count(model: Backbone) -> int:
    return sum(map(len, _stacks(model))) + 1


@torch.no_grad()
def inputs_by_stage(model: Backbone, rows: list[Row], wanted: Collection[str]) -> Iterator[Inputs]:
    """The inputs of the wanted matrices: for each layer in turn, and last for those outside the layers."""
    finished: list[tuple[nn.ModuleList, list[Tensor]]] = []  # each stack, with its output for each row
    remaining = {path: model.get_submodule(path) for path in wanted}
    for stack in _stacks(model):
        residuals, calls = zip(*(_calls(model, stack, finished, row, n) for n, row in enumerate(rows)), strict=True)
        states = list(residuals)
        del residuals
        for place, layer in enumerate(stack):
            inside = set(layer.modules())
            own = {path: remaining.pop(path) for path, module in list(remaining.items()) if module in inside}
            with _recording(own) as inputs:
                for n, by_layer in enumerate(calls):
                    states[n] = layer(states[n], *by_layer[place].args, **by_layer[place].kwargs)
            yield inputs
            inputs.clear()
        finished.append((stack, states))

    with _recording(remaining) as inputs:
        for n, row in enumerate(rows):
            with _skipping(finished, n):
                hidden = row.hidden_states(model)
            if HEAD_PATH in remaining:
                inputs[HEAD_PATH].append((hidden,))
    yield inputs


def _stacks(model: Backbone) -> list[nn.ModuleList]:
    return [module for path in _STACKS if isinstance(module := dict(model.named_modules()).get(path), nn.ModuleList)]


def _calls(
    model: Backbone, stack: nn.ModuleList, finished: list[tuple[nn.ModuleList, list[Tensor]]], row: Row, n: int
) -> tuple[Tensor, list[_Call]]:
    """What the stack's first layer gets for the n-th row, and each layer's other arguments. No layer is computed."""
    residuals = []
    calls = []

    def note(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        residuals.append(x)
        calls.append(_Call(args, kwargs))
        return x

    with ExitStack() as patches:
        for other in _stacks(model):
            patches.enter_context(_replaced(other, note if other is stack else lambda x, *_, **__: x))
        patches.enter_context(_skipping(finished, n))
        row.hidden_states(model)
    if len(calls) != len(stack) or any(x is not residuals[0] for x in residuals):
        raise InvalidArgument("this model cannot be calibrated: it does not pass each layer's output to the next one")
    return residuals[0], calls


@contextmanager
def _skipping(finished: list[tuple[nn.ModuleList, list[Tensor]]], n: int) -> Iterator[None]:
    """The layers of those stacks give their stack's output for the n-th row."""
    with ExitStack() as patches:
        for stack, outputs in finished:
            patches.enter_context(_replaced(stack, partial(_given, outputs[n])))
        yield


def _given(output: Tensor, *_: Any, **__: Any) -> Tensor:
    return output


@contextmanager
def _replaced(stack: nn.ModuleList, forward: Callable[..., Tensor]) -> Iterator[None]:
    earlier = {layer: layer.forward for layer in stack}
    for layer in stack:
        layer.forward = forward
    try:
        yield
    finally:
        for layer, own in earlier.items():
            layer.forward = own


@contextmanager
def _recording(matrices: dict[str, nn.Module]) -> Iterator[Inputs]:
    inputs: Inputs = defaultdict(list)
    with ExitStack() as hooks:
        for path, module in matrices.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(_record, inputs[path])))
        yield inputs


def _record(calls: list[tuple], module: nn.Module, args: tuple) -> None:
    calls.append(args)
