"""The attention that a policy is shown, computed from the queries that the cache has kept."""

import numpy as np
import torch
from torch import Tensor

from ...errors import InvalidArgument
from ...kernels.ops.attention import cell_values
from ..replacing import NewCells, replace_cells
from ..rotation import settle_one
from ..rows import RELEASED, Rows
from ..store import Store
from .policy import CachedLayer, CachePolicy
from .pools import Ledger

# Queries join the totals in blocks of this many, so that the sums do not depend on how a prompt was cut into steps.
_BLOCK = 256


class Observation:
    """One sequence's full pool, with its kept queries. The sequence's keys must be rotated to their positions."""

    def __init__(self, store: Store, seq: int) -> None:
        self._store = store
        self._queries, ledger_pool = store.enable_policies()
        self.pool = store.pools[0]
        rows = store.get(seq)
        self.places = rows.with_cell(self.pool)
        self.rows = rows.select(self.places)
        self.ledger = ledger_pool.read(self.rows)
        self._observed = rows.select(rows.with_cell(self._queries))
        self._cells = self.pool.index(self.rows.cells(self.pool))

        # [rows, layers, kv heads]
        self.is_empty = self.ledger.lag.isnan()
        self.positions = torch.from_numpy(self.rows.positions)[:, None, None] - self.ledger.lag.nan_to_num().long()

    def view(self, nth: int, policy: CachePolicy, totals: Tensor) -> CachedLayer:
        """Of the pool's nth layer. totals: as `total_attention` gives them."""
        layers = list(self.pool.layers)
        window = policy.attention_window

        def load(name: str) -> Tensor:
            if name == "keys":
                return self._keys(nth)
            if name == "values":
                return self.pool.layers[layers[nth]].values(self._cells)
            if window and not len(self._observed) and not totals.any():
                raise InvalidArgument(
                    f"{type(policy).__name__} must make room, but no token has been decoded under it, so it knows no "
                    "attention. Decode the sequence with the policy, or leave room for the prompt"
                )
            if name == "attention" and window not in (0, "all"):
                return self._weights(nth, self._observed.select(slice(-int(window), None)), len(self.rows))
            if name == "total_attention" and window == "all":
                return totals[:, nth].to(self.pool.device, copy=True)
            needed = "a number of queries" if name == "attention" else '"all"'
            raise InvalidArgument(
                f"to read layer.{name}, {type(policy).__name__} must set attention_window to {needed}"
            )

        positions = self.positions[:, nth].clamp_min(0).masked_fill(self.is_empty[:, nth], -1).to(self.pool.device)
        return CachedLayer(layers[nth], nth / max(1, len(layers) - 1), positions, load)

    def total_attention(self, queries: int | None = None) -> Tensor:
        """[rows, layers, kv heads]: the ledger's attention, and that of the first so many kept queries, or of all."""
        totals = self.ledger.attention.clone()
        for start in range(0, len(self._observed) if queries is None else queries, _BLOCK):
            block = self._observed.select(slice(start, start + _BLOCK))
            # A row's tokens may lie before it, so later rows can be skipped only if they have no lag.
            is_seen = (self.positions <= block.last_position).flatten(1).any(1).numpy()
            count = int(np.flatnonzero(is_seen).max(initial=-1)) + 1
            for nth in range(len(self.pool.layers)):
                totals[:count, nth] += self._weights(nth, block, count).sum((0, 1, 2)).cpu()
        return totals

    def _keys(self, nth: int, count: int | None = None) -> Tensor:
        storage = list(self.pool.layers.values())[nth]
        return cell_values(storage.tensors["keys"][self._cells[:count]])

    def _weights(self, nth: int, asking: Rows, count: int) -> Tensor:
        """What those rows' queries give the first `count` rows: [readers, query heads, queries, rows, kv heads]"""
        device = self.pool.device
        source = list(self.pool.layers)[nth]
        readers = [storage for layer, storage in self._queries.layers.items() if self._store.sources[layer] == source]
        cells = self._queries.index(asking.cells(self._queries))
        queries = torch.stack(
            [storage.tensors["keys"][cells] for storage in readers]
        )  # [readers, queries, heads, size]
        queries = queries.unflatten(2, (self.pool.spec.kv_heads, -1)).permute(2, 0, 3, 1, 4)
        keys = self._keys(nth, count).permute(1, 2, 0)  # [kv heads, size, rows]
        scores = (queries.flatten(1, 3) @ keys).unflatten(1, queries.shape[1:4])

        key_positions = self.positions[:count, nth].T[:, None]  # [kv heads, 1, rows]
        is_later = key_positions > torch.from_numpy(asking.positions)[:, None]
        is_hidden = (is_later | self.is_empty[:count, nth].T[:, None]).to(device)
        weights = scores.masked_fill_(is_hidden[:, None, None], -torch.inf).softmax(-1)
        is_blind = is_hidden.all(-1, keepdim=True)  # a query whose own and earlier tokens have all gone
        if is_blind.any():
            weights.masked_fill_(is_blind[:, None, None], 0)
        return weights.movedim(0, -1)


def drop_spent_queries(store: Store, seq: int, policy: CachePolicy) -> None:
    """Frees the queries behind the policy's window. If it wants the total attention, theirs is added to that first."""
    queries, ledger_pool = store.enable_policies()
    places = store.get(seq).with_cell(queries)
    if policy.attention_window != "all":
        spent = places[: max(0, len(places) - policy.attention_window)]
        if len(spent):
            cells = store.get(seq).cells(queries)
            released = cells[spent]
            with store.changing():
                cells[spent] = RELEASED
                queries.release(released)
        return

    spent = places[: len(places) // _BLOCK * _BLOCK]
    if len(spent):
        settle_one(store, seq)
        observation = Observation(store, seq)
        ledger = Ledger(observation.ledger.lag, observation.total_attention(len(spent)))
        rows = store.get(seq).copy()
        rows.cells(queries)[spent] = RELEASED
        replace_cells(store, seq, rows, {ledger_pool: NewCells(observation.places, ledger_pool.contents(ledger))})
