"""Sequences as a flat dict of CPU tensors, and back: rows, each shared cell once, and no physical slots.

seqs, lengths      [sequences]    ids, and the number of rows of each
rows               [fields, rows] position, origin and a cell in each pool; cells index the tensors below
ids                [rows]         each row's token id. Files of earlier releases lack it
POOL.rotated_to    [cells]        the position that each key is rotated to. POOL is such as "full" or "sliding"
POOL.keys.LAYER    [cells, kv heads, size], and POOL.values.LAYER. As uint8, each head is blocks of Q8_0
POOL.state.LAYER   [cells, 1, size], in their place for a recurrent state

Sequences that a cache policy has worked on have the pools "queries" and "ledger" too. See policies/pools.py.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from ..errors import BadSavedState
from .pool import Pool
from .rows import FIRST_CELL, MAX_POSITION, ORIGIN, POSITION, RELEASED, TOKEN_ID, Rows
from .storage import as_stored, can_hold
from .store import Store, live_cells, widened

State = dict[str, Tensor]


def _renumber(cells: np.ndarray) -> np.ndarray:
    """Numbers the cells from 0, in place and in order of first use. Returns the old number of each."""
    live = cells != RELEASED
    distinct, first, inverse = np.unique(cells[live], return_index=True, return_inverse=True)
    order = np.argsort(first)
    cells[live] = np.argsort(order)[inverse]
    return distinct[order]


def export_state(store: Store, seqs: list[int]) -> State:
    sequences = [store.get(seq) for seq in seqs]
    table = np.concatenate([store.blank_rows().table, *(rows.table for rows in sequences)], axis=1)
    _renumber(table[ORIGIN])
    state = {"seqs": torch.tensor(seqs).long(), "lengths": torch.tensor([len(rows) for rows in sequences]).long()}
    pools = store.pools if _needs_policy_pools(store, Rows(table)) else store.model_pools
    for pool in pools:
        cells = _renumber(Rows(table).cells(pool))
        state[f"{pool.name}.rotated_to"] = torch.from_numpy(pool.written_at[cells])
        state |= pool.unmoved_tensors(cells)
    saved_table = np.delete(table[: FIRST_CELL + len(pools)], TOKEN_ID, axis=0)
    return state | {"rows": torch.from_numpy(saved_table), "ids": torch.from_numpy(table[TOKEN_ID].copy())}


def has_policy_pools(state: State) -> bool:
    return "ledger.rotated_to" in state


def _needs_policy_pools(store: Store, rows: Rows) -> bool:
    """Whether a policy has evicted or noted anything in these rows."""
    if store.policy_pools is None:
        return False
    return RELEASED in rows.cells(store.pools[0]) or any(len(rows.with_cell(pool)) for pool in store.policy_pools)


def _saved_pools(store: Store, state: State) -> list[Pool]:
    if not has_policy_pools(state):
        return store.model_pools
    _require(store.obstacle_to_policies is None and "ledger.lag.0" in state, "its ledger does not fit this model")
    store.enable_policies().ledger.may_have_empty_slots |= bool(state["ledger.lag.0"].isnan().any())
    return store.pools


def import_state(
    store: Store, state: State, targets: Mapping[int, int], dropped: Iterable[int] = (), max_rows: int | None = None
) -> None:
    pools = _saved_pools(store, state)
    saved = {seq: _cut(store, rows, max_rows) for seq, rows in _checked_sequences(store, pools, state).items()}
    table = np.concatenate([store.blank_rows().table, *(saved[seq] for seq in targets)], axis=1)
    origins = store.new_origins(len(_renumber(table[ORIGIN])))
    table[ORIGIN] = origins[table[ORIGIN]]
    needed = {pool: _renumber(Rows(table).cells(pool)) for pool in pools}
    removal = {seq: store.blank_rows() for seq in [*dropped, *targets.values()]}
    store.repair()
    for pool, cells in needed.items():
        held, claims = np.unique(live_cells(map(store.get, removal), pool), return_counts=True)
        store.require_free(pool, len(cells), freed_first=int((pool.references[held] == claims).sum()))

    with store.changing():
        if any(len(cells) > pool.free for pool, cells in needed.items()):
            store.replace(dict(removal.items()))
        fresh = {pool: pool.allocate(len(cells)) for pool, cells in needed.items()}
        for pool, cells in needed.items():
            for name, tensor in pool.tensors.items():
                tensor[pool.index(fresh[pool])] = as_stored(tensor, state[name][cells])
            pool.set_positions(fresh[pool], state[f"{pool.name}.rotated_to"].numpy()[cells])
            column = Rows(table).cells(pool)
            column[column != RELEASED] = fresh[pool][column[column != RELEASED]]
            _rotate_to_rows(pool, Rows(table))
        parts = np.split(table, np.cumsum([saved[seq].shape[1] for seq in targets], dtype=int), axis=1)
        loaded = {seq: Rows(part.copy(), moved=True) for seq, part in zip(targets.values(), parts, strict=False)}
        store.replace(dict((removal | loaded).items()))
        for pool in pools:
            pool.release(fresh[pool])


def _rotate_to_rows(pool: Pool, rows: Rows) -> None:
    """Rotates loaded keys to their rows' positions at once. Done lazily, each moved fork would need its own copy."""
    live = rows.select(rows.cells(pool) != RELEASED)
    claims, counts = np.unique(np.stack([live.cells(pool), live.positions]), axis=1, return_counts=True)
    # A cell that forks have at different positions goes to the one that most of them have.
    cells, positions = claims[:, np.argsort(-counts, kind="stable")]
    cells, first = np.unique(cells, return_index=True)
    is_stale = pool.rotated_to[cells] != positions[first]
    pool.rotate(cells[is_stale], positions[first][is_stale])


def _cut(store: Store, table: np.ndarray, length: int | None) -> np.ndarray:
    """The first `length` rows, or fewer where a recurrent state or a source could not go on from there."""
    rows = Rows(table)
    if length is not None and length < len(rows):
        length = min([length, *(pool.resumable(rows, length, ()) for pool in store.pools if pool.is_partial)])
    return table[:, :length]


def saved_sequence_ids(state: State) -> list[int]:
    return _integers(state, "seqs", 1).tolist()


def saved_cell_count(state: State, pool: Pool) -> int:
    return len(_integers(state, f"{pool.name}.rotated_to", 1))


def _require(condition: bool | np.bool_, problem: str) -> None:
    if not condition:
        raise BadSavedState(f"the saved cache is inconsistent: {problem}")


def _integers(state: State, name: str, rank: int) -> np.ndarray:
    _require(name in state and state[name].dtype == torch.int64 and state[name].ndim == rank, f"{name} is malformed")
    return state[name].numpy()


def _checked_sequences(store: Store, pools: list[Pool], state: State) -> dict[int, np.ndarray]:
    seqs = saved_sequence_ids(state)
    lengths = _integers(state, "lengths", 1)
    table = _integers(state, "rows", 2)
    _require(len(set(seqs)) == len(seqs) == len(lengths) and min(seqs, default=0) >= 0, "the sequence ids are wrong")
    fields = FIRST_CELL - 1 + len(pools)  # the ids are saved apart
    table = table[:fields]  # version 1 has a sliding field even without that pool
    _require((lengths >= 0).all() and table.shape == (fields, sum(lengths.tolist())), "the row counts are wrong")
    ids = _integers(state, "ids", 1) if "ids" in state else np.zeros(table.shape[1], np.int64)
    _require(len(ids) == table.shape[1] and (ids >= 0).all(), "the token ids are wrong")
    table = widened(Rows(np.insert(table, TOKEN_ID, ids, axis=0)), FIRST_CELL + len(store.pools)).table
    _require(
        (table[[POSITION, ORIGIN]] >= 0).all() and (table[POSITION] <= MAX_POSITION).all(), "a row is out of range"
    )
    for pool in pools:
        count = saved_cell_count(state, pool)
        cells = Rows(table).cells(pool)
        _require(((RELEASED if pool.is_sparse else 0) <= cells).all() and (cells < count).all(), "a cell is missing")
        for name, tensor in pool.tensors.items():
            fits = name in state and can_hold(tensor, state[name]) and len(state[name]) == count
            _require(fits, f"{name} is missing or misshapen")
    saved = dict(zip(seqs, np.split(table, np.cumsum(lengths), axis=1), strict=False))
    _require(all((np.diff(rows[POSITION]) >= 0).all() for rows in saved.values()), "rows are not sorted")
    are_whole = (pool.is_whole(Rows(rows)) for pool in store.pools for rows in saved.values() if rows.size)
    _require(all(are_whole), "a cell is missing")
    return saved
