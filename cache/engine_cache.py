"""What an engine may ask of the cache, beyond its public operations. No row, pool or cell shows through."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager

import numpy as np

from .attend import PagedAttend
from .kinds.attend import PagedRecurrentAttend, PagedSeq2SeqAttend
from .kv_cache import KVCache
from .plan import CachePlan
from .rotation import copies_needed
from .rows import ORIGIN
from .state import State, export_state, import_state, saved_cell_count
from .step import admit, reading_plan, stepping
from .store import live_cells


class EngineCache(KVCache):
    # Room

    @property
    def used_cells(self) -> int:
        return self._store.pools[0].used

    @property
    def free_cells(self) -> int:
        return self._store.pools[0].free

    @property
    def windows(self) -> list[int]:
        """Of the pools whose cells can be released."""
        return [pool.window for pool in self._unrepaired_store.pools if pool.window]

    @property
    def window_cells(self) -> int:
        """The cells in use in the fullest of those pools."""
        return max((pool.used for pool in self._store.pools if pool.window), default=0)

    @property
    def rewind_slack(self) -> int:
        """How many positions behind the window should outlive a step, for rejected drafts and small rewinds."""
        return max(8, max(self.windows, default=0) // 8)

    def has_room(self, tokens: int, seqs: list[int]) -> bool:
        """Whether a step can add this many tokens to these sequences."""
        store = self._store
        return all(tokens + copies_needed(store, seqs, pool) <= pool.free for pool in store.pools)

    def cells_held(self, lengths: Mapping[int, int | None]) -> int:
        """By the first rows of these sequences, or by all for None. A shared cell counts once."""
        store = self._store
        held = [store.get(seq).select(slice(length)) for seq, length in lengths.items()]
        return len(np.unique(live_cells(held, store.pools[0])))

    # Sequences

    def length(self, seq: int) -> int:
        return len(self._store.get(seq))

    def serials(self, seq: int) -> np.ndarray:
        """For each row, the number that it got when it was decoded or loaded."""
        return self._store.get(seq).table[ORIGIN].copy()

    @property
    def next_serial(self) -> int:
        return self._store.next_origin

    def resumable_length(self, seq: int, length: int) -> int:
        """The longest prefix, up to `length`, whose last windows are still there. Positions must count from 0."""
        store = self._store
        longer = None
        while length != longer:  # stepping back for one window can lead into a hole of another
            longer = length
            for pool in store.pools:
                length = pool.resumable(store.get(seq), length, store.rows.values())
        return length

    @property
    def is_plain(self) -> bool:
        """Whether every row is just a token's keys and values."""
        return not any(pool.is_partial for pool in self._unrepaired_store.pools)

    @property
    def can_rewind(self) -> bool:
        return all(pool.can_rewind for pool in self._unrepaired_store.pools)

    # Steps

    def admit(self, seqs: np.ndarray, positions: np.ndarray | None, may_repeat: bool) -> np.ndarray:
        """Checks that a whole batch can be decoded, and changes nothing. Returns its positions."""
        return admit(self._store, seqs, positions, may_repeat)

    def step(
        self,
        seqs: np.ndarray,
        positions: np.ndarray,
        keep: np.ndarray,
        horizons: np.ndarray | None = None,
        is_source: bool = False,
    ) -> AbstractContextManager[CachePlan]:
        """Reserves cells for admitted tokens. The tokens join their sequences only if the block ends normally.

        horizons, is_source: see `Step`.
        """
        return stepping(self._store, seqs, positions, keep, positions if horizons is None else horizons, is_source)

    def reading_plan(self, seq: int) -> CachePlan:
        """For one query in the place of the sequence's next token. It writes nothing."""
        return reading_plan(self._store, seq)

    def attend(self, plan: CachePlan) -> PagedAttend:
        """The model's `attend`, within `step`."""
        store = self._unrepaired_store
        if self.is_plain:
            return PagedAttend(store, plan)
        return PagedSeq2SeqAttend(store, plan) if self.can_rewind else PagedRecurrentAttend(store, plan)

    def addresses(self) -> list[int]:
        """Of its memory, which moves when it grows."""
        layers = (layer for pool in self._unrepaired_store.pools for layer in pool.layers.values())
        return [tensor.data_ptr() for layer in layers for tensor in layer.tensors.values()]

    # Saved state

    def export(self, seqs: list[int]) -> State:
        return export_state(self._store, seqs)

    def restore(
        self, state: State, targets: Mapping[int, int], dropped: Iterable[int] = (), max_rows: int | None = None
    ) -> None:
        """Each saved sequence in `targets` replaces the sequence that it maps to; those in `dropped` are removed."""
        import_state(self._store, state, targets, dropped, max_rows)

    def has_room_for(self, state: State) -> bool:
        return saved_cell_count(state, self._store.pools[0]) <= self.free_cells
