"""Activation editing: hooks that change the outputs of modules for the length of a block."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import InvalidArgument
from ..model.paths import addressable, batch_axis, hook_output, is_attention_weights, select

Edit = Callable[[Tensor], Tensor | None]
"""edit(output) -> the new output, or None after changing it in place. It gets one sequence, as in a trace."""

EDITS_USAGE = 'edits map patterns to functions, as in {"layers.*.laurel": lambda x: x * 0}'


@contextmanager
def editing(model: nn.Module, edits: Mapping[str, Edit]) -> Iterator[None]:
    if not all(map(callable, edits.values())):
        raise InvalidArgument(EDITS_USAGE)
    paths = addressable(model)
    module_paths = [path for path in paths if not is_attention_weights(path)]
    with ExitStack() as hooks:
        for pattern, edit in edits.items():
            # A wildcard does not match attention weights: one function would not suit both them and modules' outputs.
            candidates = paths if is_attention_weights(str(pattern)) else module_paths
            for path in select([pattern], candidates):
                hooks.enter_context(hook_output(model, path, partial(_apply, edit, path, batch_axis(path, model))))
        yield


def _apply(edit: Edit, path: str, axis: int, output: Tensor) -> Tensor:
    if output.ndim <= 2:  # the head, when it is given a flat list of tokens
        return _edited(edit, path, output)
    return torch.stack([_edited(edit, path, row) for row in output.unbind(axis)], axis)


def _edited(edit: Edit, path: str, output: Tensor) -> Tensor:
    given = output.clone()  # the output may be the very tensor that another part of the layer still needs
    result = edit(given)
    if result is None:
        result = given
    if not isinstance(result, Tensor):
        raise InvalidArgument(f"the edit of {path} returned {type(result).__name__}, not a tensor or None")
    try:
        return torch.broadcast_to(result, given.shape).to(output).contiguous()
    except RuntimeError:
        shapes = f"{list(given.shape)} and returned {list(result.shape)}"
        raise InvalidArgument(f"the edit of {path} was given {shapes}, which does not broadcast to that") from None
