"""One decoding step: checked, planned once, and then run by each layer through `PagedAttend`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..errors import InvalidBatch, WindowLost
from .pool import Pool
from .rotation import copies_needed, settle
from .rows import ORIGIN, POSITION, RELEASED, Rows
from .store import Store

_T = TypeVar("_T")
_Edit = Callable[[Tensor], Tensor | None]
MAX_POSITION = 2**31 - 1


class PoolPlan(NamedTuple):
    """How a step uses one pool. All are int32. Token t is written to write[t] and sees slots[lo[t]:hi[t]]."""

    write: Tensor
    slots: Tensor
    lo: Tensor
    hi: Tensor
    kept_lo: Tensor  # lo and hi of the tokens that need logits
    kept_hi: Tensor


Plan = list[PoolPlan]  # by pool. It is made on the host, and whoever runs the step moves it to the pools' device.


class PagedAttend:
    """The model's `attend`, for a batch of one row that holds the step's tokens."""

    def __init__(self, store: Store, plan: Plan) -> None:
        self._store, self._plan = store, plan

    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, edit_weights: _Edit | None = None
    ) -> Tensor:
        """q [1, queries, heads, dim], and k and v [1, tokens, kv heads, dim] or None -> [1, queries, heads, dim]"""
        source = self._store.sources[layer]
        pool = self._store.pool_of[source]
        storage, plan = pool.layers[source], self._plan[pool.number]
        if k is not None and v is not None:
            storage.write(k[0], v[0], plan.write)
        lo, hi = (plan.lo, plan.hi) if q.shape[1] == len(plan.lo) else (plan.kept_lo, plan.kept_hi)
        edit = edit_weights and partial(self._edit_from_start, edit_weights)
        edited = storage.attend_edited(q[0], plan.slots, lo, hi, edit) if edit and len(lo) else None
        return (storage.attend(q[0], plan.slots, lo, hi) if edited is None else edited)[None]

    def _edit_from_start(self, edit: _Edit, weights: Tensor) -> Tensor | None:
        """Puts zeros for the keys behind a window, so that a token has the same index in every layer."""
        behind = max(len(plan.slots) for plan in self._plan) - weights.shape[-1]
        edited = edit(torch.nn.functional.pad(weights, (behind, 0)))
        return None if edited is None else edited[..., behind:]


def _by_sequence(seqs: np.ndarray) -> tuple[np.ndarray, dict[int, slice]]:
    """An order of the tokens in which those of a sequence stand together, and where in it they stand."""
    order = np.argsort(seqs, kind="stable")
    ordered = seqs[order]
    bounds = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(seqs)]
    return order, dict(zip(ordered[bounds[:-1]].tolist(), map(slice, bounds, bounds[1:]), strict=True))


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
        first = ordered.item(tokens.start)
        for pool in store.pools:
            if pool.window and np.count_nonzero(rows.cells(pool)[rows.first_at(first - pool.window + 1) :] == RELEASED):
                raise WindowLost(
                    f"position {first} of sequence {seq} needs sliding cells that were released. "
                    "Decode the sequence again from its start, or use keep_window=True"
                )
    for pool in store.pools:
        store.require_free(pool, len(seqs) + copies_needed(store, groups, pool))
    return ordered[order.argsort()]


def _require_continuation(seq: int, rows: Rows, positions: np.ndarray, may_repeat: bool) -> None:
    if positions[0] < 0:
        raise InvalidBatch(
            f"sequence {seq} is given the negative position {positions[0]}; its last is {rows.last_position}"
        )
    previous = np.append(rows.last_position if len(rows) else positions[0] - 1, positions[:-1])
    gaps = positions - previous
    if len(wrong := np.flatnonzero((gaps > 1) | (gaps < (0 if may_repeat else 1)))):
        last, given = previous[wrong[0]], positions[wrong[0]]
        expected = f"{last} or {last + 1}" if may_repeat else last + 1
        raise InvalidBatch(f"sequence {seq} ends at position {last}, so the next must be {expected}, not {given}")


def run_step(store: Store, seqs: np.ndarray, positions: np.ndarray, keep: np.ndarray, run: Callable[[Plan], _T]) -> _T:
    order, groups = _by_sequence(seqs)
    settle(store, groups)
    with store.changing():
        old, new = [store.get(seq) for seq in groups], store.blank_rows(len(seqs))
        new.table[POSITION], new.table[ORIGIN] = positions[order], store.new_origins(len(seqs))[order]
        counts = [tokens.stop - tokens.start for tokens in groups.values()]
        for pool in store.pools:
            new.cells(pool)[:] = pool.allocate_after([rows.last_cell(pool) for rows in old], counts)
            pool.rotated_to[new.cells(pool)] = new.positions
        grown = [rows.extended(new.table[:, tokens]) for rows, tokens in zip(old, groups.values(), strict=True)]
        result = run(_plan(store.pools, grown, counts, new, order.argsort(), keep))
        store.rows.update(zip(groups, grown, strict=True))
    return result


def _plan(
    pools: list[Pool], grown: list[Rows], counts: list[int], new: Rows, places: np.ndarray, keep: np.ndarray
) -> Plan:
    """new: the last `counts` rows of each sequence, joined. places: where in it each of the step's tokens is."""
    firsts = np.cumsum(counts) - counts
    spans = list(map(slice, firsts.tolist(), (firsts + counts).tolist()))

    def rows_below(positions: np.ndarray) -> np.ndarray:
        return np.concatenate([rows.first_at(positions[span]) for rows, span in zip(grown, spans, strict=True)])

    plan, ends = [], rows_below(new.positions + 1)
    for pool in pools:
        starts = rows_below(new.positions - pool.window + 1) if pool.window else np.zeros_like(ends)
        visible = [rows.cells(pool)[start:] for rows, start in zip(grown, starts[firsts].tolist(), strict=True)]
        offsets = np.repeat(np.cumsum([0, *map(len, visible[:-1])]) - starts[firsts], counts)
        lo, hi = (starts + offsets)[places], (ends + offsets)[places]
        arrays = (new.cells(pool)[places], np.concatenate(visible), lo, hi, lo[keep], hi[keep])
        plan.append(PoolPlan(*(torch.from_numpy(array.astype(np.int32)) for array in arrays)))
    return plan
