"""Applies a policy: chooses each head's tokens, and gathers them into as few cells as the fullest head needs.

In a full-attention pool, every later query sees every row, and a key carries its own position. So one cell can hold
a different token in each head. The n-th tokens of all heads share a cell, in the row of the latest of them:

    head 0 keeps    0  2  5  9
    head 1 keeps    0  4  5  8
    rows            0  4  5  9     the ledger has the lags: 2 for head 0 in row 4, and 1 for head 1 in row 9
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import InvalidArgument
from ..pool import Pool
from ..replacing import NewCells, cells_gained, replace_cells
from ..rotation import settle_one
from ..rows import FIRST_CELL, RELEASED, Rows
from ..storage import Contents, rotated
from ..store import Store
from .observing import Observation
from .policy import CachePolicy
from .pools import Ledger, LedgerPool

_EMPTY = -1  # in place of a row's index, where a head keeps fewer tokens than the fullest


class _Eviction(NamedTuple):
    rows: Rows
    new: dict[Pool, NewCells]


@torch.no_grad()
def evict(store: Store, seqs: list[int], policy: CachePolicy, slack: int) -> None:
    """Compresses all these sequences, or none. slack: the positions behind a sliding window whose cells stay."""
    full = store.pools[0]
    evictions = {}
    for seq in seqs:
        settle_one(store, seq)
        evictions[seq] = _plan(store, seq, policy, slack)
    gains = [cells_gained(store, seq, rows, full, new[full].places) for seq, (rows, new) in evictions.items()]
    store.require_free(full, int(np.cumsum(gains).max(initial=0)))
    for seq, (rows, new) in evictions.items():
        replace_cells(store, seq, rows, new)


def close_gaps(store: Store, seq: int) -> None:
    """Numbers the rows from 0 again, and moves each head's token to its row."""
    settle_one(store, seq)
    _, ledger_pool = store.enable_policies()
    seen = Observation(store, seq)
    full = seen.pool
    rows = store.get(seq).copy()
    rows.positions[:] = np.arange(len(rows))
    rows.moved = True

    cells = full.index(seen.rows.cells(full))
    contents = []
    for nth, storage in enumerate(full.layers.values()):
        old = seen.positions[:, nth].flatten().numpy()
        new = seen.places.repeat(full.spec.kv_heads)
        stored = {name: tensor[cells] for name, tensor in storage.tensors.items()}
        keys = stored["keys"].flatten(0, 1).unsqueeze(1)  # a view, with a row for each head
        moves = old != new
        cos, sin = full.turn(old[moves], new[moves])
        if cos.numel():
            keys[full.index(moves)] = rotated(keys[full.index(moves)], cos, sin)
        contents += [(storage, name, values) for name, values in stored.items()]

    ledger = Ledger(seen.ledger.lag * 0, seen.ledger.attention)  # an empty slot's NaN stays
    entries = NewCells(seen.places, ledger_pool.contents(ledger))
    replace_cells(store, seq, rows, {full: NewCells(seen.places, contents), ledger_pool: entries})


def _plan(store: Store, seq: int, policy: CachePolicy, slack: int) -> _Eviction:
    query_pool, ledger_pool = store.enable_policies()
    seen = Observation(store, seq)
    full = seen.pool
    sums_attention = policy.attention_window == "all"
    totals = seen.total_attention() if sums_attention else torch.zeros_like(seen.ledger.attention)
    scores = [_checked_scores(policy, seen, nth, totals) for nth in range(len(full.layers))]
    # Both count among the rows that have a full cell.
    chosen = _choose(torch.stack(scores, 1).masked_fill(seen.is_empty, -torch.inf), policy.budget)
    owners = chosen.amax((1, 2)).numpy()  # [kept]: the row that gets each new cell

    rows = store.get(seq).copy()
    rows.cells(full)[np.delete(seen.places, owners)] = RELEASED
    rows.cells(ledger_pool)[:] = RELEASED
    if sums_attention:  # its queries are in the totals now
        rows.cells(query_pool)[:] = RELEASED
    is_needed = _release_windows(store, rows, slack)
    new_places = (np.cumsum(is_needed) - 1)[seen.places[owners]]  # of the owners, once the needless rows are gone

    new = {
        full: _full_cells(seen, chosen, owners, new_places),
        ledger_pool: _ledger_cells(ledger_pool, _ledger_of(seen, totals, chosen, owners), new_places),
    }
    return _Eviction(rows.select(is_needed), new)


def _full_cells(seen: Observation, chosen: Tensor, owners: np.ndarray, new_places: np.ndarray) -> NewCells:
    """A cell that all heads keep stays shared with any forks. The others are packed, so that whole pages come free."""
    full = seen.pool
    cells = seen.rows.cells(full)
    is_kept_by_all = (chosen == torch.from_numpy(owners)[:, None, None]).flatten(1).all(1).numpy()
    is_shared = full.references[cells[owners]] > 1
    is_new = ~(is_kept_by_all & is_shared)
    sources = chosen[torch.from_numpy(is_new)]
    contents = _gather(full, torch.from_numpy(cells)[sources.clamp_min(0)], is_empty=sources == _EMPTY)
    return NewCells(new_places[is_new], contents)


def _ledger_of(seen: Observation, totals: Tensor, chosen: Tensor, owners: np.ndarray) -> Ledger:
    """For the chosen tokens [kept, layers, kv heads]."""
    is_empty = chosen == _EMPTY
    sources = chosen.clamp_min(0)
    lag = torch.from_numpy(seen.rows.positions[owners])[:, None, None] - seen.positions.gather(0, sources)
    return Ledger(lag.float().masked_fill(is_empty, torch.nan), totals.gather(0, sources).masked_fill(is_empty, 0))


def _ledger_cells(pool: LedgerPool, ledger: Ledger, new_places: np.ndarray) -> NewCells:
    """An entry of zeros needs no cell."""
    has_entry = torch.cat(ledger, 1).flatten(1).ne(0).any(1)
    entries = Ledger(ledger.lag[has_entry], ledger.attention[has_entry])
    return NewCells(new_places[has_entry.numpy()], pool.contents(entries))


def _checked_scores(policy: CachePolicy, seen: Observation, nth: int, totals: Tensor) -> Tensor:
    """float64 [rows, kv heads] on the CPU. That type keeps the order of large integers, such as positions."""
    layer = seen.view(nth, policy, totals)
    shape = layer.positions.shape
    scores = policy.score(layer)
    method = f"{type(policy).__name__}.score"
    if not isinstance(scores, Tensor) or scores.shape != shape or scores.is_complex():
        found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise InvalidArgument(f"{method} must return a tensor of shape [rows, kv heads], {list(shape)}, not {found}")
    scores = scores.cpu().double()
    if scores[~seen.is_empty[:, nth]].isnan().any():
        raise InvalidArgument(f"{method} returned NaN for layer {layer.index}")
    return scores


def _choose(scores: Tensor, budget: int) -> Tensor:
    """[rows, layers, kv heads] -> the indices of the rows that stay, in order: [kept, layers, kv heads]"""
    ranked, ranking = scores.permute(1, 2, 0).contiguous().sort(stable=True)
    best = ranking[..., -budget:].masked_fill(ranked[..., -budget:] == -torch.inf, _EMPTY)
    chosen = best.sort().values.permute(2, 0, 1)
    return chosen[chosen.amax((1, 2)) != _EMPTY]


def _gather(pool: Pool, cells: Tensor, is_empty: Tensor) -> Contents:
    """The contents of new cells, in which each head is a copy from another cell. Both are [rows, layers, kv heads]."""
    cells = cells.to(pool.device)
    is_empty = is_empty.to(pool.device)
    heads = torch.arange(cells.shape[2], device=pool.device)
    return [
        (storage, name, tensor[cells[:, nth], heads].masked_fill_(is_empty[:, nth, :, None], 0))
        for nth, storage in enumerate(pool.layers.values())
        for name, tensor in storage.tensors.items()
    ]


def _release_windows(store: Store, rows: Rows, slack: int) -> np.ndarray:
    """Marks the cells behind the sliding windows as released. Returns whether each row is still needed."""
    is_needed = np.zeros(len(rows), bool)
    is_needed[-1] = True  # it tells where the sequence goes on
    for pool in store.model_pools:
        if pool.window:
            rows.cells(pool)[: rows.first_at(rows.last_position + 1 - pool.window - slack)] = RELEASED
            # One released row stays before the window. A rewind that reaches it then raises WindowLost.
            is_needed[:-1] |= rows.cells(pool)[1:] != RELEASED
    return is_needed | (rows.table[FIRST_CELL:] != RELEASED).any(0)
