"""The cache as SVG: each sequence by position, and each pool by page."""

import html
from collections.abc import Iterator

import numpy as np

from .access import head_positions
from .pool import PAGE, Pool
from .rows import RELEASED, Rows
from .store import Store

_COLOURS = ("#2a78d6", "#e8702a", "#1a9e77", "#c2519b", "#c9a800", "#7a5fd0", "#23a9c4", "#a3623b")
_SHARED = "#4a4f57"
_SNAPSHOT = "#a9afb8"
_RELEASED = "#f6d9d5"
_HOLE = "#ffffff"
_INK = "#222222"
_LEGEND = {"shared": _SHARED, "hole": _HOLE, "released from the window": _RELEASED, "held by a snapshot": _SNAPSHOT}
_LEFT = 96
_CELL = 9
_GAP = 8
_LINE = 16
_PAGES_IN_LINE = 4
_SPAN = _PAGES_IN_LINE * (PAGE * _CELL + _GAP) - _GAP
_MOST_SEQUENCES = 16
_MOST_PAGES = 48
_MOST_COMPRESSED = 2
_HEADS_HEIGHT = 360  # that all the heads of a sequence share


def draw(store: Store, seqs: list[int], title: str) -> str:
    canvas = _Canvas()
    canvas.text(10, title, bold=True)
    canvas.y += 1.6 * _LINE
    colours = {seq: _COLOURS[seq % len(_COLOURS)] for seq in seqs}
    _draw_sequences(canvas, store, seqs[:_MOST_SEQUENCES], colours)
    canvas.more(len(seqs) - _MOST_SEQUENCES, "sequences")
    compressed = [seq for seq in seqs if _is_compressed(store, store.get(seq))]
    for seq in compressed[:_MOST_COMPRESSED]:
        _draw_heads(canvas, store, seq, colours[seq])
    canvas.more(len(compressed) - _MOST_COMPRESSED, "compressed sequences")
    for pool in store.model_pools:
        canvas.y += _LINE / 2
        _draw_pool(canvas, pool, _cell_colours(store, pool, colours))
    canvas.y += _LINE / 2
    x = _LEFT
    for label, colour in _LEGEND.items():
        canvas.box(x, _CELL, colour)
        canvas.text(x + _CELL + 4, label)
        x += 6 * len(label) + 36
    return canvas.svg()


class _Canvas:
    def __init__(self) -> None:
        self.y = 10.0  # the top of the present line
        self._parts: list[str] = []

    def text(self, x: float, text: str, bold: bool = False, anchor: str = "start") -> None:
        style = f'text-anchor="{anchor}"'
        if bold:
            style += ' font-weight="bold"'
        self._parts.append(f'<text x="{x:.1f}" y="{self.y + 10:.1f}" {style}>{text}</text>')

    def box(self, x: float, width: float, fill: str, height: float = 12, outline: str = "#c9ced6") -> None:
        place = f'x="{x:.1f}" y="{self.y:.1f}" width="{width:.1f}" height="{height}"'
        self._parts.append(f'<rect {place} fill="{fill}" stroke="{outline}" stroke-width="0.5"/>')

    def marks(self, pixels: np.ndarray, fill: str, height: float) -> None:
        """Fills these columns, counted from the left edge of the plot."""
        runs = np.split(pixels, 1 + np.flatnonzero(np.diff(pixels) > 1))
        middle = self.y + height / 2
        path = "".join(f"M{_LEFT + run[0]} {middle:.1f}h{len(run)}" for run in runs if len(run))
        self._parts.append(f'<path d="{path}" stroke="{fill}" stroke-width="{height:.1f}"/>')

    def more(self, count: int, what: str) -> None:
        if count > 0:
            self.text(_LEFT, f"and {count} more {what}")
            self.y += _LINE

    def svg(self) -> str:
        width = _LEFT + _SPAN + 12
        height = round(self.y + _LINE + 6)
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            f'font-family="sans-serif" font-size="11" fill="{_INK}">'
            f'<rect width="{width}" height="{height}" rx="6" fill="#fafbfc"/>{"".join(self._parts)}</svg>'
        )


def _draw_sequences(canvas: _Canvas, store: Store, seqs: list[int], colours: dict[int, str]) -> None:
    if not seqs:
        return
    end = max(store.get(seq).last_position for seq in seqs) + 1
    unit = _SPAN / end
    windows = {pool: pool.window for pool in store.pools if pool.window}
    canvas.text(10, "position")
    canvas.text(_LEFT, "0")
    canvas.text(_LEFT + _SPAN / 2, "a line marks the next token's window" if windows else "", anchor="middle")
    canvas.text(_LEFT + _SPAN, str(end - 1), anchor="end")
    canvas.y += _LINE
    for seq in seqs:
        rows = store.get(seq)
        canvas.text(10, f"sequence {seq}" if seq < 10_000 else f"…{seq % 10**9}")
        canvas.box(_LEFT, unit * (rows.last_position + 1), _HOLE)
        cells = rows.cells(store.pools[0])
        fills = np.where((cells != RELEASED) & (store.pools[0].references[cells] > 1), _SHARED, colours[seq])
        for pool in windows:
            fills[rows.cells(pool) == RELEASED] = _RELEASED
        for first, last, fill in _runs(rows.positions, fills):
            canvas.box(_LEFT + unit * first, max(1, unit * (last + 1 - first)), fill, outline="none")
        canvas.y += 14
        if windows:
            start = max(rows.last_position + 2 - max(windows.values()), 0)
            canvas.box(_LEFT + unit * start, unit * (rows.last_position + 1 - start), _INK, 1.5, outline="none")
        canvas.y += 7


def _is_compressed(store: Store, rows: Rows) -> bool:
    """Whether a policy may have left gaps in it."""
    if store.policy_pools is None:
        return False
    return len(rows.with_cell(store.pools[0])) <= rows.last_position


def _draw_heads(canvas: _Canvas, store: Store, seq: int, colour: str) -> None:
    """A stripe for each KV head of each full layer, with the positions that it has kept."""
    pool = store.pools[0]
    rows = store.get(seq)
    end = rows.last_position + 1
    kv_heads = pool.spec.kv_heads
    height = float(np.clip(_HEADS_HEIGHT / (len(pool.layers) * kv_heads), 1, 8))
    canvas.y += _LINE / 2
    canvas.text(_LEFT, f"the tokens that each KV head of sequence {seq} has kept, from position 0 to {end - 1}")
    canvas.y += _LINE
    label_below = 0.0
    for layer in pool.layers:
        if canvas.y >= label_below:
            canvas.text(_LEFT - 8, f"layer {layer}", anchor="end")
            label_below = canvas.y + 12
        canvas.box(_LEFT, _SPAN, _HOLE, height * kv_heads)
        for positions in head_positions(store, rows.select(rows.with_cell(pool)), pool, layer).T.numpy():
            canvas.marks(_pixels(positions[positions >= 0], end), colour, height)
            canvas.y += height
        canvas.y += 2


def _pixels(positions: np.ndarray, end: int) -> np.ndarray:
    """The columns that these positions cover, where the plot's width stands for `end` of them."""
    covered = np.zeros(_SPAN, bool)
    covered[positions * _SPAN // end] = True  # a position may be narrower than a column
    covered |= np.isin(np.arange(_SPAN) * end // _SPAN, positions)
    return np.flatnonzero(covered)


def _runs(positions: np.ndarray, fills: np.ndarray) -> Iterator[tuple[int, int, str]]:
    """The first and last position, and the colour, of each unbroken stretch."""
    breaks = np.flatnonzero((np.diff(positions) > 1) | (fills[1:] != fills[:-1])) + 1
    for start, stop in zip([0, *breaks], [*breaks, len(positions)], strict=True):
        yield int(positions[start]), int(positions[stop - 1]), str(fills[start])


def _cell_colours(store: Store, pool: Pool, colours: dict[int, str]) -> np.ndarray:
    fills = np.where(pool.references > 0, _SNAPSHOT, _HOLE)
    for seq, colour in colours.items():
        cells = store.get(seq).live_cells(pool)
        fills[cells] = np.where(pool.references[cells] > 1, _SHARED, colour)
    return fills


def _draw_pool(canvas: _Canvas, pool: Pool, fills: np.ndarray) -> None:
    pages = np.flatnonzero(pool.page_use)
    canvas.text(10, f"{html.escape(pool.name)} pool")
    canvas.text(_LEFT, f"{pool.used} cells in {len(pages)} pages; {np.count_nonzero(pool.references > 1)} are shared")
    canvas.y += _LINE
    for start in range(0, min(len(pages), _MOST_PAGES), _PAGES_IN_LINE):
        canvas.text(_LEFT - 8, f"page {pages[start]}", anchor="end")
        for column, page in enumerate(pages[start : start + _PAGES_IN_LINE]):
            for cell, fill in enumerate(fills[page * PAGE :][:PAGE]):
                canvas.box(_LEFT + column * (PAGE * _CELL + _GAP) + cell * _CELL, _CELL, fill)
        canvas.y += _LINE
    canvas.more(len(pages) - _MOST_PAGES, "pages")
