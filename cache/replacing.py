"""Gives a sequence new rows, some of them with newly filled cells, in one step that an interrupt cannot split."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .pool import Pool, to_completion
from .rows import RELEASED, Rows
from .storage import Contents
from .store import Store


class NewCells(NamedTuple):
    places: np.ndarray  # the rows that get them
    contents: Contents


def cells_gained(store: Store, seq: int, rows: Rows, pool: Pool, places: np.ndarray) -> int:
    """How many more cells of the pool are in use after `replace_cells`. It is negative if some become free."""
    kept = np.delete(rows.cells(pool), places)
    held, claims = np.unique(store.get(seq).live_cells(pool), return_counts=True)
    freed = np.setdiff1d(held[pool.references[held] == claims], kept)
    return len(places) - len(freed)


def replace_cells(store: Store, seq: int, rows: Rows, new: Mapping[Pool, NewCells]) -> None:
    """The new cells may take the place of the sequence's old ones, so a full cache is no obstacle."""
    for pool, cells in new.items():
        store.require_free(pool, cells_gained(store, seq, rows, pool, cells.places))
        rows.cells(pool)[cells.places] = RELEASED

    def commit() -> None:
        for pool, (places, contents) in new.items():
            cells = rows.cells(pool)[places]
            for storage, name, values in contents:
                storage.tensors[name][pool.index(cells)] = values
            pool.set_positions(cells, rows.positions[places])
        store.rows[seq] = rows

    with store.changing():
        for pool in store.pools:
            pool.release(store.get(seq).live_cells(pool))
            pool.hold(rows.live_cells(pool))
        for pool, cells in new.items():
            rows.cells(pool)[cells.places] = pool.allocate(len(cells.places))
        to_completion(commit)
