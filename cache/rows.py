"""A sequence: rows sorted by position, each naming its cell in each pool."""

from typing import Any, Protocol, Self

import numpy as np

# A row's fields. Its origin is a serial number that its copies inherit. Its cell in each pool follows.
POSITION, ORIGIN, TOKEN_ID, FIRST_CELL = range(4)
MAX_POSITION = 2**31 - 1
RELEASED = -1  # in place of a cell, as behind the window


class NumberedPool(Protocol):
    number: int  # which of a row's cells is in this pool


class Rows:
    """Edits make a new `Rows`, so that a failed one leaves the old intact."""

    def __init__(self, table: np.ndarray, moved: bool = False) -> None:
        self.table = table  # [field, row]
        self.moved = moved  # whether some key may still be rotated to an earlier position
        self._room = self.table  # `table` is the start of this

    def __len__(self) -> int:
        return self.table.shape[1]

    @property
    def positions(self) -> np.ndarray:
        return self.table[POSITION]

    @property
    def last_position(self) -> int:
        return self.table.item(POSITION, -1) if self.table.size else -1

    def last_cell(self, pool: NumberedPool) -> int:
        return self.table.item(FIRST_CELL + pool.number, -1) if self.table.size else RELEASED

    def first_at(self, position: Any) -> Any:
        """The first row with that position or a later one. An array gives an array."""
        return self.table[POSITION].searchsorted(position)

    def cells(self, pool: NumberedPool) -> np.ndarray:
        """A view, which can be written to."""
        return self.table[FIRST_CELL + pool.number]

    def live_cells(self, pool: NumberedPool) -> np.ndarray:
        cells = self.cells(pool)
        return cells[cells != RELEASED]

    def with_cell(self, pool: NumberedPool) -> np.ndarray:
        """The indices of the rows that have a cell in that pool."""
        return np.flatnonzero(self.cells(pool) != RELEASED)

    def span(self, p0: int, p1: int) -> slice:
        """The rows with positions in [p0, p1). A negative bound is no bound."""
        start = int(self.positions.searchsorted(p0))
        return slice(start, len(self) if p1 < 0 else max(start, int(self.positions.searchsorted(p1))))

    def select(self, which: slice | np.ndarray) -> Self:
        return type(self)(self.table[:, which].copy(), self.moved)

    def copy(self) -> Self:
        return self.select(slice(None))

    def sorted(self) -> Self:
        return self.select(np.argsort(self.positions, kind="stable"))

    def extended(self, new: np.ndarray) -> Self:
        """These rows and then `new` [field, row], in amortised constant time. The result takes over the spare room."""
        old = len(self)
        room = self._room
        length = old + new.shape[1]
        if length > room.shape[1]:
            room = np.empty((len(new), 2 * length), np.int64)
            room[:, :old] = self.table
        room[:, old:length] = new
        longer = type(self)(room[:, :length], self.moved)
        longer._room = room
        return longer
