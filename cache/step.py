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


def group_by_sequence(seqs: np.ndarray) -> dict[int, np.ndarray]:
    """The indices of each sequence's tokens."""
    groups: dict[int, list[int]] = {}
    for index, seq in enumerate(seqs.tolist()):
        groups.setdefault(seq, []).append(index)
    return {seq: np.array(indices) for seq, indices in groups.items()}


def admit(store: Store, seqs: np.ndarray, positions: np.ndarray | None, may_repeat: bool) -> np.ndarray:
    store.repair()
    groups = group_by_sequence(seqs)
    checked = np.empty(len(seqs), np.int64)
    for seq, tokens in groups.items():
        rows = store.get(seq)
        if positions is None:
            checked[tokens] = np.arange(len(tokens)) + (rows.last_position + 1)
        else:
            checked[tokens] = positions[tokens]
            _require_continuation(seq, rows, checked[tokens], may_repeat)
        if checked[tokens[-1]] > MAX_POSITION:
            raise InvalidBatch(f"sequence {seq} would pass the largest position, {MAX_POSITION}")
        first = int(checked[tokens[0]])
        windows = (rows.cells(pool)[rows.span(first - pool.window + 1, -1)] for pool in store.pools if pool.window)
        if any(RELEASED in cells for cells in windows):
            raise WindowLost(
                f"position {first} of sequence {seq} needs sliding cells that were released. "
                "Decode the sequence again from its start, or use keep_window=True"
            )
    for pool in store.pools:
        store.require_free(pool, len(seqs) + copies_needed(store, groups, pool))
    return checked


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
    groups = group_by_sequence(seqs)
    settle(store, groups)
    with store.changing():
        new = store.blank_rows(len(seqs))
        new.table[POSITION], new.table[ORIGIN] = positions, store.new_origins(len(seqs))
        grown = {}
        for seq, tokens in groups.items():
            rows = store.get(seq)
            for pool in store.pools:
                new.cells(pool)[tokens] = pool.allocate(len(tokens), int(rows.cells(pool)[-1]) if len(rows) else -1)
            grown[seq] = rows.extended(new.table[:, tokens])
        for pool in store.pools:
            pool.rotated_to[new.cells(pool)] = positions
        result = run([_plan_pool(pool, groups, grown, new, keep) for pool in store.pools])
        store.rows.update(grown.items())
    return result


def _plan_pool(
    pool: Pool, groups: dict[int, np.ndarray], grown: dict[int, Rows], new: Rows, keep: np.ndarray
) -> PoolPlan:
    lo, hi = np.zeros((2, len(new)), np.int64)
    visible, offset = [], 0
    for seq, tokens in groups.items():
        rows, positions = grown[seq], new.positions[tokens]
        starts = rows.positions.searchsorted(positions - pool.window + 1) if pool.window else positions * 0
        visible.append(rows.cells(pool)[starts[0] :])
        lo[tokens] = starts + (offset - starts[0])
        hi[tokens] = rows.positions.searchsorted(positions, "right") + (offset - starts[0])
        offset += len(visible[-1])
    arrays = (new.cells(pool), np.concatenate(visible), lo, hi, lo[keep], hi[keep])
    return PoolPlan(*(torch.from_numpy(array.astype(np.int32)) for array in arrays))
