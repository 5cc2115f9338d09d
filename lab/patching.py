"""Activation patching: how much of one prompt's answer each single activation carries over to another prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InvalidArgument
from ..model import Backbone
from ..model.paths import INPUT, batch_axis
from ..runtime import Runtime
from ..scheduling.prefixes import common_length
from ..text import Messages
from ..text.prompt import Prompt
from ..text.reader import PromptLike, PromptReader, as_list, is_chat
from . import plots
from .display import token_label
from .recording import Recorder, check_length
from .reruns import Reruns

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Metric = Callable[[Tensor], Tensor | float]  # of the last token's logits [vocab]
_TOKENS_AT_ONCE = 512


@dataclass(frozen=True, eq=False, repr=False)
class Patching:
    paths: list[str]
    tokens: list[str]  # a label for each of the target's: its counterpart in the source, or else itself
    scores: Tensor  # [paths, streams or heads, tokens]: the target's metric, with that one activation from the source
    source_score: float
    target_score: float
    part: str  # what the second axis counts: "stream" or "head"
    counterparts: list[int | None]  # for each of the target's tokens, the place in the source that patches it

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


@dataclass(frozen=True)
class PatchOptions:
    """See `LM.patch`."""

    pattern: str
    method: str
    all_streams: bool
    special: bool | None

    def __post_init__(self) -> None:
        if self.method not in ("exact", "gradient"):
            raise InvalidArgument(f'method is "exact" or "gradient", not {self.method!r:.80}')


def patch_pairs(
    runtime: Runtime, sources: Any, targets: Any, answers: Any, rivals: Any, options: PatchOptions
) -> Patching | list[Patching]:
    """Lists of sources and targets give a list. One answer, or one rival, may serve all the pairs."""
    listed, several = ([sources], False) if is_chat(sources) else as_list(sources)
    if not several or not listed:
        return patch(runtime, sources, targets, _metric(runtime.reader, answers, rivals), options)

    def for_each_source(name: str, given: Any) -> Sequence[Any]:
        column = given if isinstance(given, list | tuple) else [given] * len(listed)
        if len(column) != len(listed):
            raise InvalidArgument(f"there are {len(listed)} sources, but {len(column)} {name}")
        return column

    own_targets = for_each_source("targets", [targets] if is_chat(targets) else as_list(targets)[0])
    compared = zip(for_each_source("answers", answers), for_each_source("tokens in against", rivals), strict=True)
    metrics = [_metric(runtime.reader, answer, rival) for answer, rival in compared]
    return [patch(runtime, *pair, options) for pair in zip(listed, own_targets, metrics, strict=True)]


def patch(
    runtime: Runtime,
    source: PromptLike | Messages,
    target: PromptLike | Messages,
    metric: Metric,
    options: PatchOptions,
) -> Patching:
    model = runtime.model
    source = runtime.reader.read(source, options.special)
    target = runtime.reader.read(target, options.special)
    is_estimate = options.method == "gradient"
    # Products with packed weights are exact under gradients, so both prompts must run in the same mode.
    source_outputs, source_score = _recorded(model, source, options.pattern, metric, grad=is_estimate)
    target_outputs, target_score = _recorded(model, target, options.pattern, metric, grad=is_estimate)
    if source_score == target_score:
        raise InvalidArgument(f"the source and the target both score {source_score:g}, so there is nothing to explain")

    counterparts = _counterparts(source.identities(), target.identities())
    has_counterpart = torch.tensor([place is not None for place in counterparts], device=model.device)
    places = [place or 0 for place in counterparts]
    donors = {}  # by path: what each of the target's activations is replaced with
    for path, own in target_outputs.items():
        given = _parts(path, model, source_outputs[path].detach())[:, places]
        donors[path] = torch.where(has_counterpart[:, None], given, _parts(path, model, own.detach()))
    if len({len(donor) for donor in donors.values()}) != 1:
        raise InvalidArgument(f"{options.pattern!r} must match outputs with the same streams or heads")

    if is_estimate:
        changes = torch.stack([_estimated_changes(path, model, target_outputs[path], donors[path]) for path in donors])
        scores = target_score + (changes.sum(1, keepdim=True) if options.all_streams else changes).cpu()
    else:
        reruns = Reruns(model, target)
        scores = torch.stack(
            [_exact_scores(reruns, path, donors[path], metric, options.all_streams) for path in donors]
        )

    ids = [own if place is None else source.ids[place] for own, place in zip(target.ids, counterparts, strict=True)]
    tokens = [token_label(runtime.origin.tokenizer, token) for token in ids]
    paths = list(donors)
    part = "head" if _has_heads(paths[0]) else "stream"
    return Patching(paths, tokens, scores, source_score, target_score, part, counterparts)


def _recorded(
    model: Backbone, prompt: Prompt, pattern: str, metric: Metric, grad: bool
) -> tuple[dict[str, Tensor], float]:
    """The outputs by path, and the prompt's score. With `grad`, each output has the gradient of that score."""
    check_length(model, prompt)
    recorder = Recorder(model, [pattern], grad)
    with recorder.hooked(), model.without_checkpointing():
        ids = torch.tensor([prompt.ids], device=model.device)
        hidden = model.hidden_states(ids, model.embed(ids, [prompt.embedded()]))
        score = metric(model.logits(hidden[:, -1:])[0, 0])
        if torch.as_tensor(score).numel() != 1:
            raise InvalidArgument(
                f"the answer must return one number, not {list(torch.as_tensor(score).shape)} of them"
            )
        outputs = recorder.outputs()
        if not outputs:
            raise InvalidArgument(f"no module that {pattern!r} matches is called")
        for path, output in outputs.items():
            _parts(path, model, output)  # which refuses one that cannot be patched
        if grad:
            if not isinstance(score, Tensor) or not score.requires_grad:
                raise InvalidArgument('for method="gradient", the answer must return a tensor computed from the logits')
            score.backward()
    return outputs, float(score.detach() if isinstance(score, Tensor) else score)


def _counterparts(source: list[int], target: list[int]) -> list[int | None]:
    """For each of the target's tokens, the source's. After a common start, the prompts are aligned at the end."""
    surplus = len(source) - len(target)
    start = min(common_length(np.array(source), np.array(target)), min(len(source), len(target)) - 1)
    later = [place + surplus if place + surplus >= start else None for place in range(start, len(target))]
    return [*range(start), *later]


def _estimated_changes(path: str, model: Backbone, output: Tensor, donor: Tensor) -> Tensor:
    """[parts, tokens]: the change of each activation, times the score's gradient there (attribution patching)."""
    if output.grad is None:  # the score does not depend on it
        return donor.new_zeros(donor.shape[:2])
    return ((donor - _parts(path, model, output.detach())) * _parts(path, model, output.grad)).sum(-1)


@torch.no_grad()
def _exact_scores(reruns: Reruns, path: str, donor: Tensor, metric: Metric, all_streams: bool) -> Tensor:
    """[parts or 1, tokens], from a donor [parts, tokens, width]. Each row of a batch gets one patch."""
    shape = (1 if all_streams else len(donor), donor.shape[1])
    scores = []
    for cells in torch.arange(shape[0] * shape[1]).split(max(1, _TOKENS_AT_ONCE // shape[1])):
        parts, tokens = torch.unravel_index(cells, shape)
        hook = partial(_patched, path, reruns.model, donor, None if all_streams else parts, tokens)
        scores += [float(metric(logits)) for logits in reruns.last_logits(len(cells), path, hook)]
    return torch.tensor(scores).view(shape)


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


def _has_heads(path: str) -> bool:
    return path.removesuffix(INPUT).endswith(".self_attn.heads")


def _parts(path: str, model: Backbone, traced: Tensor) -> Tensor:
    """A view of a traced output as [streams or heads, tokens, width]."""
    return _by_part(path, model, traced.unsqueeze(batch_axis(path, model)))[0]


def _by_part(path: str, model: Backbone, output: Tensor) -> Tensor:
    """A view of the output as [batch, streams or heads, tokens, width]."""
    if model.has_streams(path):
        return output.transpose(0, 1)
    if _has_heads(path):
        return output.transpose(1, 2)
    if output.ndim != 3 or path.startswith("lm_head"):
        raise InvalidArgument(f"{path} cannot be patched. Choose a module that gives one vector for each token, once")
    return output.unsqueeze(1)


def _patched(path: str, model: Backbone, donor: Tensor, parts: Tensor | None, tokens: Tensor, output: Tensor) -> Tensor:
    """Each row of the batch gets the donor's activation at its token: in its part, or for None in all."""
    output = output.clone()
    view = _by_part(path, model, output)
    rows = torch.arange(len(tokens))
    if parts is None:
        view[rows, :, tokens] = donor[:, tokens].transpose(0, 1)
    else:
        view[rows, parts, tokens] = donor[parts, tokens]
    return output
