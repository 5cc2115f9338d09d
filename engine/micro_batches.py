"""Cuts a batch into the parts that go through the model in one pass each."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..cache import EngineCache
from ..model.segments import Segments
from .batch import Inputs


def locate_segments(
    segments: Segments, batch: Inputs, positions: np.ndarray, cache: EngineCache
) -> tuple[np.ndarray, np.ndarray]:
    """For each token: its horizon, which is the last position of its segment, and whether it is part of a source."""
    is_source = np.zeros(len(positions), bool)
    if segments.is_causal:
        return positions, is_source
    horizons = positions.copy()
    for seq in set(batch.seqs.tolist()):
        own = np.flatnonzero(batch.seqs == seq)
        is_start = not cache.length(seq)
        horizons[own] = positions[own][segments.ends(batch.tokens[own], is_start)]
        is_source[own[: segments.source_length(batch.tokens[own], is_start)]] = True
    return horizons, is_source


def micro_batches(
    seqs: np.ndarray, horizons: np.ndarray, is_source: np.ndarray, size: int, keeps_sequences_apart: bool
) -> list[np.ndarray]:
    """The indices of the tokens in each part, about `size` of them. Sources come first, and by themselves."""
    groups = [np.flatnonzero(is_source), np.flatnonzero(~is_source)]
    if keeps_sequences_apart:
        groups = [group[seqs[group] == seq] for group in groups for seq in dict.fromkeys(seqs.tolist())]
    parts = []
    for group in filter(len, groups):
        cuts = _cuts(seqs[group], horizons[group], size)
        parts += [group[start:stop] for start, stop in pairwise(cuts)]
    return parts


def in_batch_order(outputs: list[Tensor], parts: list[np.ndarray], wanted: np.ndarray) -> Tensor:
    """Joins the parts' outputs [wanted tokens, width]. wanted: bool, for each token of the batch."""
    if len(outputs) == 1:
        return outputs[0]
    joined = torch.cat(outputs)
    tokens = np.concatenate([part[wanted[part]] for part in parts])
    if (np.diff(tokens) > 0).all():
        return joined
    return joined[torch.from_numpy(tokens.argsort())]


def _cuts(seqs: np.ndarray, horizons: np.ndarray, size: int) -> list[int]:
    """The bounds of the parts. A sequence's tokens with one horizon see each other, so no cut comes between them."""
    count = len(seqs)
    if count <= size:
        return [0, count]
    order = np.argsort(seqs, kind="stable")
    joins_next = (np.diff(seqs[order]) == 0) & (np.diff(horizons[order]) == 0)
    partner = np.arange(count)  # a later token that must be in the same part as each, or else itself
    partner[order[:-1][joins_next]] = order[1:][joins_next]
    possible = np.flatnonzero(np.maximum.accumulate(partner) == np.arange(count)) + 1

    cuts = [0]
    while cuts[-1] < count:
        nearest = possible.searchsorted(cuts[-1], "right")
        last_within_size = possible.searchsorted(cuts[-1] + size, "right") - 1
        cuts.append(int(possible[max(nearest, last_within_size)]))
    return cuts
