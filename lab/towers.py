"""Tracing and editing the vision and audio towers, which run while a prompt is read, before the text model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import Tensor

from ..convert import kind_of
from ..errors import InvalidArgument
from ..media import Towers
from ..model import Backbone
from ..text.prompt import Prompt, Span
from .edit import EDITS_USAGE, Edit, Positions, editing
from .recording import Recorder


def by_tower(patterns: Iterable[str]) -> dict[str | None, list[str]]:
    """The patterns by the kind of tower that they address. Those for the text model are under None."""
    groups: dict[str | None, list[str]] = {}
    for pattern in patterns:
        groups.setdefault(kind_of(str(pattern)), []).append(pattern)
    return groups


@contextmanager
def editing_all(
    model: Backbone, towers: Towers, edits: Mapping[str, Edit], positions: Positions | None
) -> Iterator[None]:
    """Like `editing`, but each edit goes to the text model or to the tower that its pattern addresses."""
    if not isinstance(edits, Mapping):
        raise InvalidArgument(EDITS_USAGE)
    with ExitStack() as stack:
        for kind, patterns in by_tower(edits).items():
            if kind is not None and positions is not None:
                raise InvalidArgument(f"positions= counts the text's tokens, so it cannot apply to {patterns[0]}")
            module = model if kind is None else towers[kind]
            stack.enter_context(editing(module, {pattern: edits[pattern] for pattern in patterns}, positions))
        stack.enter_context(model.without_checkpointing())
        model.active_edits += 1
        try:
            yield
        finally:
            model.active_edits -= 1


def record_towers(
    towers: Towers, read: Callable[[], Prompt], patterns: Mapping[str, list[str]], grad: bool
) -> tuple[Prompt, dict[str, Tensor], dict[int, Tensor]]:
    """Calls `read`, which runs the towers, and records their modules.

    Gives the prompt, the outputs by path, and the prompt's embedded rows. With `grad`, those rows are the towers' own
    outputs, so that a backward pass reaches the towers.
    """
    recorders = [Recorder(towers[kind], each, grad) for kind, each in patterns.items()]
    tower_outputs: dict[str, list[Tensor]] = {}  # by the digest of the span that each becomes

    def keep(module: object, args: object, output: Tensor) -> None:
        tower_outputs.setdefault(Span(0, output[0]).digest, []).append(output[0])

    with ExitStack() as stack:
        for recorder in recorders:
            stack.enter_context(recorder.hooked())
            stack.enter_context(recorder.model.register_forward_hook(keep))
        prompt = read()
        outputs: dict[str, Tensor] = {}
        for recorder in recorders:
            outputs |= recorder.outputs()
        embedded = prompt.embedded()
        for span in prompt.spans:
            if grad and tower_outputs.get(span.digest):
                rows = tower_outputs[span.digest].pop(0).cpu()
                embedded.update(enumerate(rows, span.start))
    return prompt, outputs, embedded
