"""Tokens that see later ones, and so must be in one step with them: an image, a source, or all of an encoder's text."""

import numpy as np

from ...errors import InvalidBatch
from ...model import Config
from ...model.specs import Purpose

LONGEST_IMAGE = 4096  # tokens


def has_runs(config: Config) -> bool:
    return config.purpose is not Purpose.GENERATE or config.two_way_id is not None


def run_ends(config: Config, ids: np.ndarray, is_start: bool = True) -> np.ndarray:
    """For each of a sequence's next tokens, the place of the last one in its run. is_start: if none went before."""
    is_tied = np.zeros(len(ids), bool)  # to the next
    if config.two_way_id is not None:
        is_tied[:-1] = (ids[:-1] == config.two_way_id) & (ids[1:] == config.two_way_id)
    elif config.purpose is Purpose.REWRITE:
        is_tied[: max(0, source_length(config, ids, is_start) - 1)] = True
    else:
        is_tied[:-1] = config.purpose is not Purpose.GENERATE
    ends = np.flatnonzero(~is_tied)
    return ends[ends.searchsorted(np.arange(len(ids)))]


def run_around(config: Config, ids: list[int], cut: int) -> range:
    """The run that a cut before that token would part; an empty one at the cut if there is none."""
    ends = run_ends(config, np.array(ids))
    if not 0 < cut < len(ids) or ends[cut - 1] < cut:
        return range(cut, cut)
    return range(int(ends.searchsorted(ends[cut])), int(ends[cut]) + 1)


def source_length(config: Config, ids: np.ndarray | list[int], is_start: bool = True) -> int:
    if config.source_ending is None or not is_start:
        return 0
    if not len(ends := np.flatnonzero(np.equal(ids, end := config.source_ending[0]))):
        raise InvalidBatch(f"a sequence of this model begins with its whole source, which ends with the id {end}")
    return int(ends[0]) + 1


def horizons_and_sources(
    config: Config, ids: np.ndarray, seqs: np.ndarray, positions: np.ndarray, started: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """For each token of a batch: the last position of its run, and whether it is part of a source."""
    horizons, is_source = positions.copy(), np.zeros(len(ids), bool)
    for seq in set(seqs.tolist()):
        own, is_start = np.flatnonzero(seqs == seq), seq not in started
        horizons[own] = positions[own][run_ends(config, ids[own], is_start)]
        is_source[own[: source_length(config, ids[own], is_start)]] = True
    return horizons, is_source
