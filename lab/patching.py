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
from ..text.prompt import Prompt
from . import plots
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


def answer_metric(answer: int, against: int | None) -> Metric:
    """The answer's log-probability, or its logit's lead over another token's."""
    return lambda logits: logits[answer] - (logits.logsumexp(-1) if against is None else logits[against])


@torch.no_grad()
def patch(model: Backbone, source: Prompt, target: Prompt, metric: Metric, pattern: str, tokens: list[str]) -> Patching:
    if len(source) != len(target):
        raise InvalidArgument(f"the source has {len(source)} tokens and the target {len(target)}; they must be as long")
    donors = record(model, source, [pattern], logits=False)
    by_part = {path: _by_part(path, model, donor.unsqueeze(batch_axis(path, model))) for path, donor in donors.items()}
    if len(shapes := {each.shape[1:3] for each in by_part.values()}) != 1:
        raise InvalidArgument(f"{pattern!r} must match outputs with the same streams or heads")
    source_score, target_score = (_scores(model, prompt, 1, metric)[0] for prompt in (source, target))
    if source_score == target_score:
        raise InvalidArgument(f"the source and the target both score {source_score:g}, so there is nothing to explain")

    (shape,), scores = shapes, []
    for path, donor in by_part.items():
        for cells in torch.arange(shape.numel()).split(max(1, _TOKENS_AT_ONCE // len(target))):
            with hook_output(model, path, partial(_patched, path, model, donor[0], torch.unravel_index(cells, shape))):
                scores += _scores(model, target, len(cells), metric)
    part = "head" if next(iter(donors)).endswith(".heads") else "stream"
    return Patching(list(donors), tokens, torch.tensor(scores).view(-1, *shape), source_score, target_score, part)


def _by_part(path: str, model: Backbone, output: Tensor) -> Tensor:
    """A view of it as [batch, streams or heads, tokens, width]"""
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
