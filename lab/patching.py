"""Activation patching: how much of one prompt's answer each single activation carries over to another prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..errors import InvalidArgument
from ..model import Backbone
from ..model.paths import batch_axis, hook_output
from ..runtime import Runtime
from ..text import Messages
from ..text.prompt import Prompt
from ..text.reader import PromptLike, PromptReader
from . import plots
from .display import token_label
from .recording import record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Metric = Callable[[Tensor], Tensor | float]  # of the last token's logits [vocab]
_TOKENS_AT_ONCE = 512


@dataclass(frozen=True, eq=False, repr=False)
class Patching:
    paths: list[str]
    tokens: list[str]  # of the source
    scores: Tensor  # [paths, streams or heads, tokens]: the target's metric, with that one activation from the source
    source_score: float
    target_score: float
    part: str  # what the second axis counts: "stream" or "head"

    @property
    def effects(self) -> Tensor:
        """`scores` on a scale from the target's own, 0, to the source's, 1."""
        return (self.scores - self.target_score) / (self.source_score - self.target_score)

    def __repr__(self) -> str:
        path, part, token = map(int, torch.unravel_index(self.effects.abs().argmax(), self.scores.shape))
        place = f"{self.paths[path]}, {self.part} {part}, token {token} {self.tokens[token]!r}"
        return f"Patching({list(self.scores.shape)}, largest effect {self.effects[path, part, token]:.2f} at {place})"

    def plot(self) -> "Figure":
        return plots.patching(self.paths, self.tokens, self.effects, self.part)


@torch.no_grad()
def patch(
    runtime: Runtime,
    source: PromptLike | Messages,
    target: PromptLike | Messages,
    answer: str | int | Metric,
    against: str | int | None,
    pattern: str,
    special: bool | None,
) -> Patching:
    """See `LM.patch`."""
    metric = _metric(runtime.reader, answer, against)
    source = runtime.reader.read(source, special)
    target = runtime.reader.read(target, special)
    model = runtime.model
    if len(source) != len(target):
        raise InvalidArgument(f"the source has {len(source)} tokens and the target {len(target)}; they must be as long")

    donors = {}  # the source's activations by path, each [parts, tokens, width]. A part is a stream or a head
    for path, output in record(model, source, [pattern], logits=False).items():
        donors[path] = _by_part(path, model, output.unsqueeze(batch_axis(path, model)))[0]
    shapes = {donor.shape[:2] for donor in donors.values()}
    if len(shapes) != 1:
        raise InvalidArgument(f"{pattern!r} must match outputs with the same streams or heads")
    (shape,) = shapes

    (source_score,) = _scores(model, source, 1, metric)
    (target_score,) = _scores(model, target, 1, metric)
    if source_score == target_score:
        raise InvalidArgument(f"the source and the target both score {source_score:g}, so there is nothing to explain")

    scores = []
    batch_size = max(1, _TOKENS_AT_ONCE // len(target))
    for path, donor in donors.items():
        for cells in torch.arange(shape.numel()).split(batch_size):
            hook = partial(_patched, path, model, donor, torch.unravel_index(cells, shape))
            with hook_output(model, path, hook):
                scores += _scores(model, target, len(cells), metric)
    paths = list(donors)
    tokens = [token_label(runtime.origin.tokenizer, token) for token in source.ids]
    part = "head" if paths[0].endswith(".heads") else "stream"
    return Patching(paths, tokens, torch.tensor(scores).view(-1, *shape), source_score, target_score, part)


def _metric(reader: PromptReader, answer: str | int | Metric, against: str | int | None) -> Metric:
    """The user's function, the answer's log-probability, or the answer's logit minus another token's."""
    if callable(answer):
        if against is not None:
            raise InvalidArgument("against goes with an answer that is a token, and not with a function")
        return answer
    if against is None:
        token = reader.one_token("answer", answer)
        return lambda logits: logits[token] - logits.logsumexp(-1)
    rival = reader.one_token("against", against)
    token = reader.one_token("answer", answer)
    return lambda logits: logits[token] - logits[rival]


def _by_part(path: str, model: Backbone, output: Tensor) -> Tensor:
    """A view of the output as [batch, streams or heads, tokens, width]."""
    if model.has_streams(path):
        return output.transpose(0, 1)
    if path.endswith(".self_attn.heads"):
        return output.transpose(1, 2)
    if output.ndim != 3 or path.startswith("lm_head"):
        raise InvalidArgument(f"{path} cannot be patched. Choose a module that gives one vector for each token, once")
    return output.unsqueeze(1)


def _patched(path: str, model: Backbone, donor: Tensor, cells: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Each row of the batch gets one cell, a part at a token, from the donor [parts, tokens, width]."""
    output = output.clone()
    _by_part(path, model, output)[torch.arange(len(cells[0])), *cells] = donor[cells]
    return output


def _scores(model: Backbone, prompt: Prompt, rows: int, metric: Metric) -> list[float]:
    ids = torch.tensor([prompt.ids] * rows, device=model.device)
    hidden = model.hidden_states(ids, model.embed(ids, [prompt.embedded()] * rows))
    return [float(metric(logits)) for logits in model.logits(hidden[:, -1])]
