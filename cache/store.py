"""The cache's state, and the one way to change it.

The rows are the truth; reference counts follow from them. New rows take effect in a single assignment, and after any
failure the counts are rebuilt. So an interrupt at any moment leaves each operation either done or not done.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from ..errors import CacheFull
from .kinds.source import SourcePool, TargetPool
from .kinds.state import StatePool
from .layout import Layout
from .plan import Step
from .policies.pools import LedgerPool, PolicyPools, QueryPool
from .pool import Pool
from .rows import FIRST_CELL, RELEASED, Rows

_NO_ROWS = np.zeros(0, np.int64)
_KINDS: dict[str, type[Pool]] = {"source": SourcePool, "target": TargetPool, "state": StatePool}


class Store:
    def __init__(self, layout: Layout, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        specs = sorted(layout.pools, key=lambda spec: spec.window is not None)
        # The first pool has a cell for every row that no policy has evicted, if only to count them.
        if specs[0].window is not None or specs[0].memory in _KINDS:
            specs.insert(0, replace(specs[0], name="full", layers=(), window=None, memory="keys and values"))
        self.model_pools = [
            _KINDS.get(spec.memory, Pool)(spec, number, capacity, dtype, device) for number, spec in enumerate(specs)
        ]
        self.policy_pools: PolicyPools | None = None  # added when a cache policy is first used
        self.layout = layout
        self.sources = layout.sources
        self.pool_of = {layer: pool for pool in self.pools for layer in pool.layers}  # of the layers that write
        self.rows: dict[Hashable, Rows] = {}  # by sequence id; snapshots keep theirs here under other keys
        self.next_origin = 0
        self._counts_trusted = True

    @property
    def pools(self) -> list[Pool]:
        return [*self.model_pools, *self.policy_pools] if self.policy_pools else self.model_pools

    def pools_in(self, step: Step) -> list[Pool]:
        """A step pays for a policy's pools only if it needs them."""
        if self.policy_pools is None:
            return self.model_pools
        if self.policy_pools.ledger.has_empty_slots(step.old):
            return self.pools
        if step.is_observed.any():
            return [*self.model_pools, self.policy_pools.queries]
        return self.model_pools

    @property
    def obstacle_to_policies(self) -> str | None:
        """Why the model cannot take a cache policy, if it cannot."""
        full, *others = self.model_pools
        if any(pool.is_partial for pool in others):
            return "no token can be taken out of its recurrent state or its encoder's source"
        if not full.layers:
            return "all its layers have a sliding window, which bounds the cache already"
        if not all(pool.window for pool in others):
            return "it has more than one kind of full attention"
        return None

    def enable_policies(self) -> PolicyPools:
        """Adds the pools that cache policies need, unless it has them."""
        if self.policy_pools:
            return self.policy_pools
        full = self.model_pools[0]
        count = len(self.model_pools)
        pools = PolicyPools(QueryPool(full, self.layout, count), LedgerPool(full, count + 1))
        rows = {key: widened(each, FIRST_CELL + count + len(pools)) for key, each in self.rows.items()}
        full.is_sparse = True
        vars(self).update(rows=rows, policy_pools=pools)  # in one call, so that no interrupt can come between them
        return pools

    def get(self, key: Hashable) -> Rows:
        return self.rows[key] if key in self.rows else self.blank_rows()

    def blank_rows(self, count: int = 0) -> Rows:
        return Rows(np.full((FIRST_CELL + len(self.pools), count), RELEASED, np.int64))

    def new_origins(self, count: int) -> np.ndarray:
        self.next_origin += count
        return np.arange(self.next_origin - count, self.next_origin)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Wraps whatever touches the reference counts."""
        self.repair()
        self._counts_trusted = False
        yield
        self._counts_trusted = True

    @property
    def is_changing(self) -> bool:
        return not self._counts_trusted

    def repair(self) -> None:
        """Rebuilds the counts if a change broke off. Call it before reading them."""
        if not self._counts_trusted:
            self.rows = {key: rows for key, rows in self.rows.items() if len(rows)}
            for pool in self.pools:
                pool.recount(live_cells(self.rows.values(), pool))
            self._counts_trusted = True

    def replace(self, changes: Mapping[Hashable, Rows]) -> None:
        """Gives sequences new rows, whose cells are in use already. Only inside `changing`."""
        old = [self.get(key) for key in changes]
        self.rows.update(changes)
        for pool in self.pools:
            pool.share(live_cells(changes.values(), pool))
            pool.release(live_cells(old, pool))
        for key, rows in changes.items():
            if not len(rows):
                del self.rows[key]

    def edit(self, changes: Mapping[Hashable, Rows]) -> None:
        with self.changing():
            self.replace(changes)

    def remove(self, keys: Iterable[Hashable]) -> None:
        self.edit({key: self.blank_rows() for key in keys})

    def require_free(self, pool: Pool, needed: int, freed_first: int = 0) -> None:
        if needed > pool.free + freed_first:
            raise CacheFull(
                f"{needed} more cells are needed, but {pool.free + freed_first} of the cache's {pool.capacity} are "
                "free. Remove a sequence, or use a larger capacity"
            )


def widened(rows: Rows, fields: int) -> Rows:
    """The same rows, without a cell in the pools that have been added since."""
    missing = fields - len(rows.table)
    return Rows(np.pad(rows.table, [(0, missing), (0, 0)], constant_values=RELEASED), rows.moved)


def live_cells(sequences: Iterable[Rows], pool: Pool) -> np.ndarray:
    """One entry for each reference that the sequences hold to a cell of the pool."""
    return np.concatenate([_NO_ROWS, *(rows.live_cells(pool) for rows in sequences)])
