"""The two pools that a cache gains with its first policy. As cells, their contents follow forks, moves and saves."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..layout import Layout
from ..plan import PoolPlan, Step
from ..pool import Pool
from ..rows import MAX_POSITION, RELEASED, Rows
from ..storage import Contents, Storage

_UNLIMITED = MAX_POSITION  # these pools never have more cells than there are rows, so they need no capacity


class QueryPool(Pool):
    """The queries of a few recent rows, in every layer that reads the full pool.

    The kernels never form attention weights. A policy's weights are computed from these queries, when it acts.
    """

    is_sparse = True

    def __init__(self, full: Pool, layout: Layout, number: int) -> None:
        spec = replace(full.spec, name="queries", layers=(), memory="queries")
        super().__init__(spec, number, _UNLIMITED, torch.float32, full.device)
        for layer, source in enumerate(layout.sources):
            if source in full.layers:
                self.layers[layer] = Storage(replace(spec, kv_heads=layout.heads[layer]), torch.float32, full.device)

    def plan(self, step: Step) -> PoolPlan:
        """Nothing attends to these cells. Both bounds of a token are the cell that its query is written to."""
        cells = step.new.cells(self)[step.places]
        return PoolPlan.of(write=cells, slots=cells[:0], lo=cells, hi=cells, keep=step.keep)

    def finish(self, step: Step) -> None:
        for rows, first, count in zip(step.grown, step.firsts, step.counts, strict=True):
            cells = rows.cells(self)[-count:]
            is_unwanted = ~step.is_observed[first : first + count]
            unwanted = cells[is_unwanted]
            cells[is_unwanted] = RELEASED
            self.release(unwanted)


class Ledger(NamedTuple):
    """What differs between the heads of a full cell. Each is float32 [rows, layers, kv heads], on the CPU."""

    lag: Tensor  # how many positions the head's token lies before its row. NaN marks an empty slot
    attention: Tensor  # that the token has received, from the queries that are no longer kept


class LedgerPool(Pool):
    """A `Ledger` entry for the rows whose entry is not all zeros."""

    is_sparse = True

    def __init__(self, full: Pool, number: int) -> None:
        spec = replace(
            full.spec,
            name="ledger",
            layers=(0,),  # one storage, whose axes of heads and of values serve for the layers and the kv heads
            kv_heads=len(full.layers),
            key_size=full.spec.kv_heads,
            frequencies=lambda: torch.zeros(0),
            memory="ledger",
        )
        super().__init__(spec, number, _UNLIMITED, torch.float32, torch.device("cpu"))
        self.may_have_empty_slots = False  # most policies make none, and their steps need not look
        self._full = full
        self._storage = self.layers[0]

    def read(self, rows: Rows) -> Ledger:
        cells = rows.cells(self)
        has_entry = cells != RELEASED
        fields = []
        for name in Ledger._fields:
            stored = self._storage.tensors[name]
            field = stored.new_zeros(len(rows), *stored.shape[1:])
            field[self.index(has_entry)] = stored[self.index(cells[has_entry])]
            fields.append(field)
        return Ledger(*fields)

    def contents(self, ledger: Ledger) -> Contents:
        """The entries, in the form that `replace_cells` takes."""
        self.may_have_empty_slots |= bool(ledger.lag.isnan().any())
        return [(self._storage, name, field) for name, field in ledger._asdict().items()]

    def has_empty_slots(self, sequences: Iterable[Rows]) -> bool:
        if not self.may_have_empty_slots:
            return False
        lag = self._storage.tensors["lag"].numpy()
        return any(np.isnan(lag[rows.live_cells(self)]).any() for rows in sequences)

    def place(self, step: Step) -> None:
        """A new row needs no entry."""

    def plan(self, step: Step) -> PoolPlan:
        """The full pool's plan for `Storage.attend_by_head`. `lo` and `hi` are [tokens, layers, kv heads]."""
        full = self._full
        common = full.plan(step)
        cells = common.slots.numpy()
        lag = torch.cat([self.read(rows.select(rows.with_cell(full))).lag for rows in step.grown])
        is_filled = ~lag.isnan().permute(1, 2, 0).numpy()  # [layers, kv heads, cells]

        # The slots are the filled ones of each head, one head after another.
        _, kv_heads, _ = is_filled.shape
        of_heads = cells * kv_heads + np.arange(kv_heads)[:, None]
        slots = np.broadcast_to(of_heads, is_filled.shape)[is_filled]
        filled_through = np.cumsum(is_filled).reshape(is_filled.shape)
        lo = (filled_through - is_filled)[..., common.lo.numpy()]
        hi = filled_through[..., common.hi.numpy() - 1]
        return PoolPlan.of(common.write.numpy(), slots, np.moveaxis(lo, -1, 0), np.moveaxis(hi, -1, 0), step.keep)


class PolicyPools(NamedTuple):
    queries: QueryPool
    ledger: LedgerPool
