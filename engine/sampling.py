"""Chooses a token: repetition penalty, then biases, temperature, top-k, top-p and min-p, in that order."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .. import kernels
from .options import Options

_BLOCK = 64


class TokenRule(NamedTuple):
    """How the token is chosen from one row of logits."""

    options: Options
    history: Sequence[int] = ()  # for the repetition penalty and for logits processors
    draw: float = 0.0  # uniform in [0, 1)
    allowed: np.ndarray | None = None  # bool [vocabulary]
    token: int | None = None  # if given, it is only scored
    scores: Tensor | None = None  # [vocab]: if given, the token is drawn from these in place of the logits
    biases: Mapping[int, float] = {}  # added to these tokens' scores


class Choice(NamedTuple):
    token: int
    logprob: float  # NaN if the logits are broken
    top_logprobs: dict[int, float]


def token_biases(options: Options, generated: Iterable[int]) -> Mapping[int, float]:
    """As OpenAI defines them, the two penalties count only the tokens of the reply."""
    if not (options.frequency_penalty or options.presence_penalty):
        return options.logit_bias
    return options.logit_bias | {
        token: options.logit_bias.get(token, 0) - count * options.frequency_penalty - options.presence_penalty
        for token, count in Counter(generated).items()
    }


def highest(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` highest scores, highest first; ties go to the lower index."""
    candidates = np.arange(len(scores)) if count * _BLOCK >= len(scores) else _above_floor(scores, count)
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


def _above_floor(scores: np.ndarray, count: int) -> np.ndarray:
    """A few more than the `count` highest, in one pass. They lie in the columns with the highest maximums."""
    whole = len(scores) // _BLOCK * _BLOCK
    table = scores[:whole].reshape(_BLOCK, -1)
    peaks = table.max(axis=0)
    floor = np.partition(peaks, -count)[-count]
    places = np.arange(0, whole, len(peaks))[:, None] + np.flatnonzero(peaks >= floor)
    places = np.append(places, np.arange(whole, len(scores)))
    return places[scores[places] >= floor]


def distribution(
    logits: np.ndarray,
    options: Options,
    history: Sequence[int],
    allowed: np.ndarray | None = None,
    biases: Mapping[int, float] = {},
) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that can be drawn from logits [vocab], and their probabilities."""
    if options.repetition_penalty != 1:
        seen = np.array([token for token in set(history) if token < len(logits)], np.int64)
        logits = logits.copy()
        logits[seen] *= np.where(logits[seen] > 0, 1 / options.repetition_penalty, options.repetition_penalty)
    if biases:
        logits = logits.copy()
        logits[list(biases)] += np.array(list(biases.values()), logits.dtype)
    if allowed is None:
        return _filtered(logits, options)
    ids = np.flatnonzero(allowed)
    places, probabilities = _filtered(logits[ids], options)
    return ids[places], probabilities


def _filtered(logits: np.ndarray, options: Options) -> tuple[np.ndarray, np.ndarray]:
    if options.temperature == 0:
        return np.array([logits.argmax()]), np.ones(1)
    tokens = highest(logits, options.top_k) if options.top_k else np.arange(len(logits))
    scores = logits[tokens].astype(np.float64)
    with np.errstate(over="ignore"):
        weights = np.exp((scores - scores.max()) / options.temperature)
    if options.top_p < 1:
        wanted = options.top_p * weights.sum()
        if not options.top_k:
            # Sort only the tokens above this floor. The others together weigh less than top-p leaves out.
            tokens = np.flatnonzero(weights >= (weights.sum() - wanted) / len(weights) / 2)
            tokens = tokens[np.argsort(-logits[tokens], kind="stable")]
            weights = weights[tokens]
        count = np.cumsum(weights).searchsorted(wanted) + 1
        tokens, weights = tokens[:count], weights[:count]
    likely = (weights >= options.min_p) & (weights > 0)
    return tokens[likely], weights[likely] / weights[likely].sum()


def choose(logits: Tensor, rule: TokenRule, vocabulary: int) -> Choice:
    """logits: [vocab] on the CPU, of which the first `vocabulary` can be drawn."""
    scores, normaliser = logits.numpy(), float(kernels.log_sum_exp(logits))
    if not np.isfinite(normaliser):
        return Choice(0, np.nan, {})
    options, token = rule.options, rule.token
    if token is None:
        drawn_from = scores if rule.scores is None else rule.scores.numpy()
        tokens, probabilities = distribution(drawn_from[:vocabulary], options, rule.history, rule.allowed, rule.biases)
        token = int(tokens[np.cumsum(probabilities)[:-1].searchsorted(rule.draw, "right")])
    likeliest = highest(scores[:vocabulary], options.top_logprobs).tolist() if options.top_logprobs else []
    return Choice(token, float(scores[token]) - normaliser, {t: float(scores[t]) - normaliser for t in likeliest})


class Draws:
    """One random number for each new token, so a seed gives the same text however the steps are batched or drafted."""

    def __init__(self, seed: int | None, sample: int) -> None:
        self._seed = None if seed is None else [int(seed) % 2**64, sample]
        self._drawn: list[float] = []

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self._seed)

    def __getitem__(self, index: int) -> float:
        while len(self._drawn) <= index:
            self._drawn.append(self._random.random())
        return self._drawn[index]
