"""Chooses a token: repetition penalty, then temperature, top-k, top-p and min-p, in that order."""

import numpy as np

from .options import Options

_BLOCK = 64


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


def distribution(logits: np.ndarray, options: Options, history: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that can be drawn from logits [vocab], and their probabilities."""
    if options.repetition_penalty != 1:
        seen = np.array([token for token in set(history) if token < len(logits)], np.int64)
        logits = logits.copy()
        logits[seen] *= np.where(logits[seen] > 0, 1 / options.repetition_penalty, options.repetition_penalty)
    if options.temperature == 0:
        return np.array([logits.argmax()]), np.ones(1)
    needs_order = options.top_k or options.top_p < 1
    tokens = highest(logits, options.top_k or len(logits)) if needs_order else np.arange(len(logits))
    scores = logits[tokens].astype(np.float64)
    with np.errstate(over="ignore"):
        weights = np.exp((scores - scores.max()) / options.temperature)
    if options.top_p < 1:
        count = np.cumsum(weights).searchsorted(options.top_p * weights.sum()) + 1
        tokens, weights = tokens[:count], weights[:count]
    allowed = (weights >= options.min_p) & (weights > 0)
    return tokens[allowed], weights[allowed] / weights[allowed].sum()


class Sampler:
    """Uses one random number per token, so a seed gives the same text however the steps are batched or drafted."""

    def __init__(self, options: Options, sample: int) -> None:
        self._options = options
        self._random = np.random.default_rng(None if options.seed is None else [int(options.seed) % 2**64, sample])
        self._draws: list[float] = []

    def choose(self, logits: np.ndarray, history: list[int], index: int) -> int:
        """The `index`-th new token."""
        while len(self._draws) <= index:
            self._draws.append(self._random.random())
        tokens, probabilities = distribution(logits, self._options, history)
        return int(tokens[np.cumsum(probabilities)[:-1].searchsorted(self._draws[index], "right")])
