"""One decoding step: checked, planned once, and then run."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np

from ..errors import InvalidBatch, WindowLost
from .plan import CachePlan, PoolPlan, Step
from .rotation import copies_needed, settle
from .rows import ORIGIN, POSITION, RELEASED, Rows
from .store import Store

MAX_POSITION = 2**31 - 1


def _by_sequence(seqs: np.ndarray) -> tuple[np.ndarray, dict[int, slice]]:
    """An order of the tokens in which those of a sequence stand together, and where in it they stand."""
    order = np.argsort(seqs, kind="stable")
    ordered = seqs[order]
    bounds = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(seqs)]
    return order, {ordered.item(start): slice(start, stop) for start, stop in pairwise(bounds)}


def admit(store: Store, seqs: np.ndarray, positions: np.ndarray | None, may_repeat: bool) -> np.ndarray:
    store.repair()
    order, groups = _by_sequence(seqs)
    ordered = np.arange(len(seqs)) if positions is None else positions[order].astype(np.int64)
    for seq, tokens in groups.items():
        rows = store.get(seq)
        if positions is None:
            ordered[tokens] += rows.last_position + 1 - tokens.start
        else:
            _require_continuation(seq, rows, ordered[tokens], may_repeat)
        if ordered.item(tokens.stop - 1) > MAX_POSITION:
            raise InvalidBatch(f"sequence {seq} would pass the largest position, {MAX_POSITION}")
        _require_windows(store, seq, first_position=ordered.item(tokens.start))
    for pool in store.pools:
        store.require_free(pool, len(seqs) + copies_needed(store, groups, pool))
    return ordered[order.argsort()]


def _require_windows(store: Store, seq: int, first_position: int) -> None:
    rows = store.get(seq)
    for pool in store.pools:
        if not pool.window:
            continue
        in_window = rows.cells(pool)[rows.first_at(first_position - pool.window + 1) :]
        if np.count_nonzero(in_window == RELEASED):
            raise WindowLost(
                f"position {first_position} of sequence {seq} needs sliding cells that were released. "
                "Decode the sequence again from its start, or use keep_window=True"
            )


def _require_continuation(seq: int, rows: Rows, positions: np.ndarray, may_repeat: bool) -> None:
    if positions[0] < 0:
        raise InvalidBatch(
            f"sequence {seq} is given the negative position {positions[0]}; its last is {rows.last_position}"
        )
    previous = np.append(rows.last_position if len(rows) else positions[0] - 1, positions[:-1])
    gaps = positions - previous
    least_gap = 0 if may_repeat else 1
    wrong = np.flatnonzero((gaps < least_gap) | (gaps > 1))
    if len(wrong):
        last = previous[wrong[0]]
        given = positions[wrong[0]]
        expected = f"{last} or {last + 1}" if may_repeat else last + 1
        raise InvalidBatch(f"sequence {seq} ends at position {last}, so the next must be {expected}, not {given}")


@contextmanager
def stepping(
    store: Store, seqs: np.ndarray, positions: np.ndarray, keep: np.ndarray, horizons: np.ndarray, is_source: bool
) -> Iterator[CachePlan]:
    order, groups = _by_sequence(seqs)
    settle(store, groups)
    with store.changing():
        old = [store.get(seq) for seq in groups]
        new = store.blank_rows(len(seqs))
        new.table[POSITION] = positions[order]
        new.table[ORIGIN] = store.new_origins(len(seqs))[order]
        counts = [tokens.stop - tokens.start for tokens in groups.values()]
        step = Step(old, counts, new, order.argsort(), keep, horizons[order], is_source)
        for pool in store.pools:
            pool.place(step)
        step.grown = [rows.extended(new.table[:, tokens]) for rows, tokens in zip(old, groups.values(), strict=True)]

        yield [pool.plan(step) for pool in store.pools]

        store.rows.update(zip(groups, step.grown, strict=True))
        for pool in store.pools:
            pool.finish(step)


def reading_plan(store: Store, seq: int) -> CachePlan:
    settle(store, [seq])
    rows = store.get(seq)
    plan = []
    for pool in store.pools:
        first_row = rows.first_at(rows.last_position + 2 - pool.window) if pool.window else 0
        slots = rows.cells(pool)[first_row:]
        write = np.zeros(0, np.int64)
        plan.append(PoolPlan.of(write, slots, lo=np.array([0]), hi=np.array([len(slots)]), keep=np.array([0])))
    return plan
