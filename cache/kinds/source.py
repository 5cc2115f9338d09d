"""For cross-attention. A sequence begins with its source, whose keys and values are written once, in a step apart."""

from collections.abc import Iterable

import numpy as np

from ...errors import InvalidArgument
from ..plan import PoolPlan, Step
from ..pool import Pool
from ..rows import ORIGIN, RELEASED, Rows


class TargetPool(Pool):
    """Has the rows that follow the source."""

    is_partial = is_sparse = True

    def place(self, step: Step) -> None:
        if not step.is_source:
            super().place(step)

    def plan(self, step: Step) -> PoolPlan:
        sources = [np.count_nonzero(rows.cells(self) == RELEASED) for rows in step.grown]
        starts = np.repeat(sources, step.counts)
        return step.seeing(self, starts, np.maximum(step.ends, starts))


class SourcePool(Pool):
    is_partial = is_sparse = True

    def place(self, step: Step) -> None:
        if step.is_source:
            super().place(step)

    def plan(self, step: Step) -> PoolPlan:
        ends = np.repeat([len(self._origins(rows)) for rows in step.grown], step.counts)
        return step.seeing(self, np.zeros_like(ends), ends)

    def resumable(self, rows: Rows, length: int, held: Iterable[Rows]) -> int:
        return length if length >= len(self._origins(rows)) else 0

    def mend(self, rows: Rows, held: Iterable[Rows], operation: str) -> None:
        own = self._origins(rows)
        if not (self.is_whole(rows) and any(np.array_equal(own, self._origins(other)) for other in held)):
            raise InvalidArgument(
                f"{operation} cannot do that to a source, which the encoder has read as a whole. "
                "What is left must be nothing, or begin with all of one source"
            )

    def is_whole(self, rows: Rows) -> bool:
        count = len(self._origins(rows))
        return count > 0 and RELEASED not in rows.cells(self)[:count]

    def _origins(self, rows: Rows) -> np.ndarray:
        return rows.table[ORIGIN, rows.cells(self) != RELEASED]
