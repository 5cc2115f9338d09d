"""Remembers which state of the model computed each row of a cache, so that a file is labelled with the right one."""

from collections.abc import Hashable

import numpy as np

from ...cache import EngineCache
from ...errors import InvalidArgument
from ...model.watch import ModelWatch


class Provenance:
    def __init__(self, cache: EngineCache, watch: ModelWatch) -> None:
        self._cache = cache
        self._watch = watch
        self._epoch = watch.epoch
        # Rows have rising serial numbers. From each of these on, they are from the state beside it.
        self._first_serials: list[int] = []
        self._states: list[Hashable] = []

    def before_adding_rows(self, starts_sequence: bool) -> None:
        """Comparing the weights' values would slow a single token, so it waits for a new sequence or a known change."""
        watch = self._watch
        if not starts_sequence and watch.epoch == self._epoch:
            return
        watch.refresh_values()
        self._epoch = watch.epoch
        state = None if watch.has_hooks else watch.state
        if self._states[-1:] != [state]:
            self._first_serials.append(self._cache.next_serial)
            self._states.append(state)

    def require_present_model(self, seqs: list[int]) -> None:
        self._watch.refresh_values()
        for seq in seqs:
            periods = np.searchsorted(self._first_serials, self._cache.serials(seq), "right") - 1
            states = {self._states[period] for period in np.unique(periods)}
            if None in states:
                raise InvalidArgument(
                    f"sequence {seq} was computed under a hook, an edit or a patched method, which a file cannot name. "
                    "Decode it again without them, and then save it"
                )
            if states != {self._watch.state}:
                raise InvalidArgument(
                    f"the model, its hooks or its adapters have changed since sequence {seq} was computed, so the file "
                    "would name the wrong model. Decode the sequence again, and then save it"
                )
