"""Settles the difference between the position that a row has and the one that its key is rotated to."""

from collections.abc import Iterable

import numpy as np

from .pool import Pool
from .rows import Rows
from .store import Store


def _moved(store: Store, seqs: Iterable[int]) -> dict[int, Rows]:
    return {seq: store.get(seq) for seq in seqs if store.get(seq).moved}


def _stale(table: Rows, pool: Pool) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose key must turn, and those among them that first need a cell of their own."""
    cells = table.cells(pool)
    live = table.with_cell(pool)
    stale = live[pool.rotated_to[cells[live]] != table.positions[live]]
    return stale, stale[pool.need_copies(cells[stale])]


def _joined(sequences: dict[int, Rows]) -> Rows:
    return Rows(np.concatenate([rows.table for rows in sequences.values()], axis=1), moved=True)


def copies_needed(store: Store, seqs: Iterable[int], pool: Pool) -> int:
    moved = _moved(store, seqs)
    return len(_stale(_joined(moved), pool)[1]) if moved else 0


def settle_one(store: Store, seq: int) -> None:
    """`settle` outside a step, where nothing has checked that there is room for the copies."""
    for pool in store.pools:
        store.require_free(pool, copies_needed(store, [seq], pool))
    settle(store, [seq])


def settle(store: Store, seqs: Iterable[int]) -> None:
    """Rotates the moved keys of these sequences. Shared cells are copied first, so no other sequence changes."""
    moved = _moved(store, seqs)
    if not moved:
        return
    joined = _joined(moved)
    ends = np.cumsum([len(rows) for rows in moved.values()])[:-1]
    with store.changing():
        stale = {}
        fresh = {}
        for pool in store.pools:
            stale[pool], shared = _stale(joined, pool)
            fresh[pool] = pool.allocate(len(shared))
            pool.copy(joined.cells(pool)[shared], fresh[pool])
            joined.cells(pool)[shared] = fresh[pool]
        tables = np.split(joined.table, ends, axis=1)
        store.replace({seq: Rows(table.copy(), moved=True) for seq, table in zip(moved, tables, strict=True)})
        for pool in store.pools:
            pool.release(fresh[pool])
            pool.rotate(joined.cells(pool)[stale[pool]], joined.positions[stale[pool]])
    for seq in moved:
        store.get(seq).moved = False
