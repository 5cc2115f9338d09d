"""Usage figures and the integrity check."""

from dataclasses import dataclass

import numpy as np

from .pool import PAGE, Pool, pages_for
from .rows import RELEASED
from .store import Store, live_cells


@dataclass(frozen=True)
class PoolUsage:
    cells: int = 0  # in use; a shared cell counts once
    shared_cells: int = 0
    pages: int = 0  # with any cell in use
    bytes: int = 0  # of those pages
    reserved_bytes: int = 0  # of the pool's tensors


@dataclass(frozen=True)
class Usage:
    capacity: int  # cells in each pool
    sequences: int
    pools: dict[str, PoolUsage]  # by name

    @property
    def full(self) -> PoolUsage:
        return self.pools.get("full", PoolUsage())

    @property
    def sliding(self) -> PoolUsage:
        return self.pools.get("sliding", PoolUsage())


def pool_usage(pool: Pool) -> PoolUsage:
    pages = int(np.count_nonzero(pool.page_use))
    return PoolUsage(
        cells=pool.used,
        shared_cells=int(np.count_nonzero(pool.references > 1)),
        pages=pages,
        bytes=min(pages * PAGE, pool.size) * pool.cell_bytes,
        reserved_bytes=pool.size * pool.cell_bytes,
    )


def integrity_problems(store: Store) -> list[str]:
    problems = []
    for key, rows in store.rows.items():
        if not len(rows) or rows.positions[0] < 0 or (np.diff(rows.positions) < 0).any():
            problems.append(f"sequence {key} is empty, unsorted or below position 0")
        problems += [f"sequence {key} has a row without a {p.name} cell" for p in store.pools if not p.is_whole(rows)]
    for pool in store.pools:
        name = pool.name
        cells = live_cells(store.rows.values(), pool)
        if len(cells) and not 0 <= cells.min() <= cells.max() < pool.size <= pool.capacity:
            problems.append(f"a row names a cell outside the {name} pool")
            continue
        in_use = np.unique(cells)
        if not np.array_equal(pool.references, np.bincount(cells, minlength=pool.size)):
            problems.append(f"the {name} pool's reference counts differ from the rows")
        pages = np.bincount(in_use // PAGE, minlength=pages_for(pool.size))
        if pool.used != len(in_use) or not np.array_equal(pool.page_use, pages):
            problems.append(f"the {name} pool's page counts differ from the rows")
        for key, rows in store.rows.items():
            live = rows.cells(pool) != RELEASED
            if not rows.moved and (pool.rotated_to[rows.cells(pool)[live]] != rows.positions[live]).any():
                problems.append(f"sequence {key} has a {name} key rotated to another position, and none is due")
    return problems
