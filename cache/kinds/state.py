"""A recurrent state. It sums up a whole sequence, and so only the last row has a cell."""

from collections.abc import Iterable

import numpy as np

from ...errors import InvalidArgument
from ..plan import PoolPlan, Step
from ..pool import Pool
from ..rows import ORIGIN, RELEASED, Rows


class StatePool(Pool):
    is_partial = is_sparse = True
    can_rewind = False

    def allocate(self, count: int, after: int = -1) -> np.ndarray:
        """The lowest free cells, and not whole pages: one state takes megabytes."""
        if self.used + count > self.size:
            self._grow(min(self.capacity, 2 * (self.used + count)))
        cells = np.flatnonzero(self.references == 0)[:count]
        self.take(cells)
        return cells

    def place(self, step: Step) -> None:
        """The old states stay as they are, for the forks that share them and in case the step fails."""
        cells = self.allocate(len(step.counts))
        step.new.cells(self)[step.lasts] = cells
        self.set_positions(cells, step.new.positions[step.lasts])

    def plan(self, step: Step) -> PoolPlan:
        """For each sequence: `write` is its new state's cell, and `slots` its old one's, if it has any."""
        new = np.array([rows.last_cell(self) for rows in step.grown])
        old = np.array([rows.last_cell(self) for rows in step.old])
        unused = np.zeros(0, np.int64)
        return PoolPlan.of(write=new, slots=old, lo=unused, hi=unused, keep=unused)

    def finish(self, step: Step) -> None:
        for rows, old in zip(step.grown, step.old, strict=True):
            cell = old.last_cell(self)
            if cell != RELEASED:
                rows.cells(self)[len(old) - 1] = RELEASED
                self.release(np.array([cell]))

    def resumable(self, rows: Rows, length: int, held: Iterable[Rows]) -> int:
        return max((len(other) for other in held if len(other) <= length and _begins_with(rows, other)), default=0)

    def mend(self, rows: Rows, held: Iterable[Rows], operation: str) -> None:
        twin = next((other for other in held if len(other) == len(rows) and _begins_with(rows, other)), None)
        if twin is None:
            raise InvalidArgument(
                f"{operation} cannot do that to a recurrent state, which sums up all the tokens of its sequence. "
                "What is left must be nothing, or all of a sequence or of a snapshot"
            )
        rows.cells(self)[:] = twin.cells(self)

    def is_whole(self, rows: Rows) -> bool:
        return rows.last_cell(self) != RELEASED


def _begins_with(rows: Rows, other: Rows) -> bool:
    return np.array_equal(rows.table[ORIGIN, : len(other)], other.table[ORIGIN])
