"""Lets traces and edits reach into the towers, which run before the text model, as a prompt is read."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ..convert import kind_of
from ..media import Towers
from ..model import Backbone
from ..text.prompt import Prompt, Span
from .edit import Edit, editing
from .recording import Keeper


def by_tower(patterns: Iterable[Any]) -> dict[str | None, list[Any]]:
    """Those for the text model are under None."""
    groups: dict[str | None, list[Any]] = {}
    for pattern in patterns:
        groups.setdefault(kind_of(str(pattern)), []).append(pattern)
    return groups


@contextmanager
def editing_all(model: Backbone, towers: Towers, edits: Mapping[str, Edit]) -> Iterator[None]:
    groups = by_tower(edits) if isinstance(edits, Mapping) else {}
    with ExitStack() as stack:
        for kind in filter(None, groups):
            stack.enter_context(editing(towers[kind], {pattern: edits[pattern] for pattern in groups[kind]}))
        stack.enter_context(editing(model, {each: edits[each] for each in groups.get(None, ())} if groups else edits))
        stack.enter_context(model.without_checkpointing())
        model.active_edits += 1
        try:
            yield
        finally:
            model.active_edits -= 1


def record_towers(
    towers: Towers, read: Callable[[], Prompt], patterns: Mapping[str, list[str]], grad: bool
) -> tuple[Prompt, dict[str, Tensor], dict[int, Tensor]]:
    """The prompt, the outputs by path, and `Prompt.embedded` with its way back into the towers."""
    keepers = [Keeper(towers[kind], each, grad) for kind, each in patterns.items()]
    made: dict[str, list[Tensor]] = {}

    def note(module: object, args: object, output: Tensor) -> None:
        made.setdefault(Span(0, output[0]).digest, []).append(output[0])

    with ExitStack() as stack:
        for keeper in keepers:
            stack.enter_context(keeper.hooked())
            stack.enter_context(keeper.model.register_forward_hook(note))
        prompt = read()
        outputs = {path: tensor for keeper in keepers for path, tensor in keeper.outputs().items()}
        embedded = prompt.embedded()
        for span in prompt.spans:
            if grad and made.get(span.digest):
                embedded |= enumerate(made[span.digest].pop(0).to(torch.device("cpu")), span.start)
    return prompt, outputs, embedded
