"""Sampling on the CPU. The order is: repetition penalty, then biases, temperature, top-k, top-p and min-p."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from ... import kernels
from ..options import Options
from .noise import uniform
from .rules import Choice, TokenRule

_BLOCK = 64


def highest(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` highest scores, highest first; ties go to the lower index."""
    is_small = len(scores) <= count * _BLOCK
    candidates = np.arange(len(scores)) if is_small else _above_floor(scores, count)
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


def _above_floor(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of a few more than the `count` highest scores, found without sorting them all.

    Laid out as a table, the scores have `count` columns whose maximum reaches some floor. So at least that many scores
    reach it, and they all lie in such columns.
    """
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
    logits = penalised(logits, options, history, biases)
    if allowed is None:
        return _filtered(logits, options)
    ids = np.flatnonzero(allowed)
    places, probabilities = _filtered(logits[ids], options)
    return ids[places], probabilities


def penalised(logits: np.ndarray, options: Options, history: Sequence[int], biases: Mapping[int, float]) -> np.ndarray:
    """[vocab], after the repetition penalty and the biases."""
    if options.repetition_penalty != 1:
        seen = np.array([token for token in set(history) if token < len(logits)], np.int64)
        logits = logits.copy()
        logits[seen] *= np.where(logits[seen] > 0, 1 / options.repetition_penalty, options.repetition_penalty)
    if biases:
        logits = logits.copy()
        logits[list(biases)] += np.array(list(biases.values()), logits.dtype)
    return logits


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
        tokens = tokens[:count]
        weights = weights[:count]
    likely = (weights >= options.min_p) & (weights > 0)  # the likeliest token has the weight 1
    return tokens[likely], weights[likely] / weights[likely].sum()


def choose(logits: Tensor, rule: TokenRule, vocabulary: int) -> Choice:
    """logits: [vocab] on the CPU, of which the first `vocabulary` can be drawn."""
    scores = logits.numpy()
    normaliser = float(kernels.log_sum_exp(logits))
    if not np.isfinite(normaliser):
        return Choice(0, np.nan, {})
    token = _draw(scores, rule, vocabulary) if rule.token is None else rule.token
    top_logprobs = {}
    if rule.options.top_logprobs:
        likeliest = highest(scores[:vocabulary], rule.options.top_logprobs).tolist()
        top_logprobs = {each: float(scores[each]) - normaliser for each in likeliest}
    return Choice(token, float(scores[token]) - normaliser, top_logprobs)


def _draw(logits: np.ndarray, rule: TokenRule, vocabulary: int) -> int:
    scores = logits if rule.scores is None else rule.scores.numpy()
    tokens, probabilities = distribution(scores[:vocabulary], rule.options, rule.history, rule.allowed, rule.biases)
    noise = -np.log1p(-uniform(tokens.astype(np.int64), *rule.noise))
    return int(tokens[(probabilities / noise).argmax()])
