"""An engine's computed prefixes as saved state, and back."""

import numpy as np
import torch

from ...cache import EngineCache, State, saved_sequence_ids
from ...scheduling import Scheduler
from ...scheduling.prefixes import Prefix, common_length

_SAVED_PREFIXES = 3  # the last sequence, and the latest places where it may be branched


def export_prefixes(scheduler: Scheduler, cache: EngineCache, tokens: list[int] | None) -> State:
    """What has been computed of `tokens`; for None, of the most recently used prefix."""
    entries = scheduler.prefixes.entries
    wanted = entries[-1].tokens if tokens is None and entries else np.array(tokens or [], np.int64)
    matching = [entry for entry in entries if common_length(entry.tokens, wanted) == len(entry.tokens)]
    chosen = sorted(matching[-_SAVED_PREFIXES:], key=lambda entry: len(entry.tokens))
    state = cache.export([entry.seq for entry in chosen])
    state["tokens"] = torch.from_numpy(chosen[-1].tokens if chosen else np.zeros(0, np.int64))
    return state


def import_prefixes(scheduler: Scheduler, cache: EngineCache, state: State) -> None:
    """Adds them to the scheduler's prefixes, as far as they fit."""
    prefixes = scheduler.prefixes
    seqs = saved_sequence_ids(state)
    while prefixes.entries and not cache.has_room_for(state):
        prefixes.drop_oldest()
    if not cache.has_room_for(state):
        seqs = seqs[-1:]  # the others are its prefixes, but need not share its cells
    targets = {seq: next(scheduler.ids) for seq in seqs}
    cache.restore(state, targets, max_rows=min(scheduler.limit, cache.free_cells))
    for seq in targets.values():
        prefixes.adopt(Prefix(seq, state["tokens"][: cache.length(seq)].numpy().copy()))
