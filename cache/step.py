"""One decoding step: checked, planned once, and then run."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np

from ..errors import InvalidBatch, WindowLost
from .plan import CachePlan, NewTokens, PoolPlan, Step
from .rotation import copies_needed, settle
from .rows import MAX_POSITION, ORIGIN, POSITION, RELEASED, TOKEN_ID, Rows
from .store import Store


def _by_sequence(seqs: np.ndarray) -> tuple[np.ndarray, dict[int, slice]]:
    """An order of the tokens in which those of a sequence stand together, and where in it they stand."""
    order = np.argsort(seqs, kind="stable")
    ordered = seqs[order]
    bounds = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(seqs)]
    return order, {ordered.item(start): slice(start, stop) for start, stop in pairwise(bounds)}


def admit(
    store: Store, seqs: np.ndarray, positions: np.ndarray | None, may_repeat: bool, allow_gaps: bool = False
) -> np.ndarray:
    store.repair()
    order, groups = _by_sequence(seqs)
    ordered = np.arange(len(seqs)) if positions is None else positions[order].astype(np.int64)
    for seq, tokens in groups.items():
        rows = store.get(seq)
        if positions is None:
            ordered[tokens] += rows.last_position + 1 - tokens.start
        else:
            _require_continuation(seq, rows, ordered[tokens], may_repeat, allow_gaps)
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


def _require_continuation(seq: int, rows: Rows, positions: np.ndarray, may_repeat: bool, allow_gaps: bool) -> None:
    if positions[0] < 0:
        raise InvalidBatch(
            f"sequence {seq} is given the negative position {positions[0]}; its last is {rows.last_position}"
        )
    previous = np.append(rows.last_position if len(rows) else positions[0] - 1, positions[:-1])
    gaps = positions - previous
    least_gap = 0 if may_repeat else 1
    widest_gap = np.inf if allow_gaps else 1
    wrong = np.flatnonzero((gaps < least_gap) | (gaps > widest_gap) | (positions < 0))
    if not len(wrong):
        return
    last = previous[wrong[0]]
    given = positions[wrong[0]]
    if allow_gaps:
        expected = f"at least {last + least_gap}"
    else:
        expected = f"{last} or {last + 1}" if may_repeat else f"{last + 1}"
    advice = ". To leave a gap, pass allow_gaps=True" if given > last else ""
    raise InvalidBatch(f"sequence {seq} ends at position {last}, so the next must be {expected}, not {given}{advice}")


@contextmanager
def stepping(store: Store, tokens: NewTokens) -> Iterator[CachePlan]:
    order, groups = _by_sequence(tokens.seqs)
    settle(store, groups)
    with store.changing():
        step = _new_step(store, tokens, order, groups)
        pools = store.pools_in(step)
        for pool in pools:
            pool.place(step)
        step.grown = [
            rows.extended(step.new.table[:, own]) for rows, own in zip(step.old, groups.values(), strict=True)
        ]

        yield [pool.plan(step) for pool in pools]

        if tokens.ids is not None:
            for rows, old, own in zip(step.grown, step.old, groups.values(), strict=True):
                rows.table[TOKEN_ID, len(old) :] = tokens.ids[order[own]]
        store.rows.update(zip(groups, step.grown, strict=True))
        for pool in pools:
            pool.finish(step)


def _new_step(store: Store, tokens: NewTokens, order: np.ndarray, groups: dict[int, slice]) -> Step:
    count = len(order)
    new = store.blank_rows(count)
    new.table[POSITION] = tokens.positions[order]
    new.table[ORIGIN] = store.new_origins(count)[order]
    new.table[TOKEN_ID] = 0
    return Step(
        old=[store.get(seq) for seq in groups],
        counts=[own.stop - own.start for own in groups.values()],
        new=new,
        places=order.argsort(),
        keep=tokens.keep,
        horizons=new.positions if tokens.horizons is None else tokens.horizons[order],
        is_source=tokens.is_source,
        is_observed=np.zeros(count, bool) if tokens.observed is None else tokens.observed[order],
    )


def reading_plan(store: Store, seq: int) -> CachePlan:
    settle(store, [seq])
    rows = store.get(seq)
    plan = []
    for pool in store.model_pools:
        first_row = rows.first_at(rows.last_position + 2 - pool.window) if pool.window else 0
        slots = rows.select(slice(first_row, None)).live_cells(pool)
        write = np.zeros(0, np.int64)
        plan.append(PoolPlan.of(write, slots, lo=np.array([0]), hi=np.array([len(slots)]), keep=np.array([0])))
    return plan
