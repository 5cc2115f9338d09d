"""A cache, and the means to decode into it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..cache import EngineCache, saved_sequence_ids, sequence_id
from ..errors import InvalidArgument, InvalidBatch
from ..errors.checks import check_int
from ..kernels.devices import explaining_memory, tokens_per_pass
from ..model import Backbone
from .batch import Batch, Inputs, Integers, validate
from .cache_layout import cache_layout, have_same_layout
from .micro_batches import in_batch_order, locate_segments, micro_batches
from .runner import Runner
from .saving.provenance import Provenance
from .saving.saved import FilePath, read_state, write_state

_MEMORY_ADVICE = "Lower the capacity, the number of sequences, micro_batch, or the number of tokens that need logits"


class Context:
    def __init__(
        self,
        model: Backbone,
        capacity: int,
        cache_dtype: torch.dtype,
        keep_window: bool = True,
        micro_batch: int | None = None,
    ) -> None:
        self.device = model.device
        self.config = model.config
        if micro_batch is None:
            micro_batch = tokens_per_pass(self.device)
        self.micro_batch = check_int("micro_batch", micro_batch, 1)
        self._model = model
        self._keep_window = keep_window
        self.cache = EngineCache(cache_layout(model), capacity, cache_dtype, self.device)
        self._runner = Runner(model, self.cache)
        self.watch = self._runner.watch
        self._provenance = Provenance(self.cache, self.watch)

    def __repr__(self) -> str:
        return f"Context({self.cache!r})"

    @property
    def is_edited(self) -> bool:
        """Whether an `lm.edit` block is open."""
        return self._model.active_edits > 0

    def decode(
        self,
        tokens: Integers | Batch,
        seq: int = 0,
        logits: Literal["last", "all", "none"] = "last",
        positions: Integers | None = None,
    ) -> Tensor:
        """Appends tokens to a sequence, or a `Batch` to several. Returns float32 logits [wanted tokens, vocab].

        `InvalidBatch`, `CacheFull` and `WindowLost` leave the cache unchanged. After any other failure, Ctrl-C
        included, the finished micro-batches stay, and `cache.seq_pos_max` tells how far it got.
        """
        if logits not in ("last", "all", "none"):
            raise InvalidBatch(f'logits must be "last", "all" or "none", not {logits!r}')
        if not isinstance(tokens, Batch):
            tokens = Batch(tokens, seq, positions=positions)
        elif seq != 0 or positions is not None:
            raise InvalidBatch("a Batch names its own sequences and positions")
        batch = validate(tokens, self._model.config)
        if logits != "last":
            batch = replace(batch, wanted=np.full(len(batch.tokens), logits == "all"))
        self.notice_changes()
        self._provenance.before_adding_rows(starts_sequence=not all(map(self.cache.length, set(batch.seqs.tolist()))))
        return self.decode_validated(batch)

    def notice_changes(self) -> None:
        """Before decoding. Refuses a model whose new config needs another cache."""
        self.watch.refresh()
        config = self._model.config
        if config is self.config:
            return
        if not have_same_layout(config, self.config):
            raise InvalidArgument(
                "the model's config has changed its layers or their attention since this cache was made. "
                "Make a new context, or start the request again"
            )
        self.config = config

    def decode_validated(self, batch: Inputs, hidden: bool = False) -> Tensor:
        """For the engine, after `notice_changes`. Returns each wanted token's logits, or its final hidden state."""
        positions = self.cache.admit(batch.seqs, batch.positions, may_repeat=batch.embeddings is not None)
        horizons, is_source = locate_segments(self.config.segments, batch, positions, self.cache)
        # An edit gets one sequence's new tokens, all at once.
        size = len(positions) if self.is_edited else self.micro_batch
        parts = micro_batches(batch.seqs, horizons, is_source, size, keeps_sequences_apart=self.is_edited)
        with self._explaining_memory(len(positions)):
            outputs = []
            for part in parts:
                inputs = batch.select(part)
                keep = np.flatnonzero(inputs.wanted)
                with self.cache.step(inputs.seqs, positions[part], keep, horizons[part], is_source[part[0]]) as plan:
                    outputs.append(self._runner.run(inputs, positions[part], keep, hidden, plan))
                if not self._keep_window:
                    for seq in set(inputs.seqs.tolist()):
                        self.cache.release_window(seq, self.cache.rewind_slack)
            return in_batch_order(outputs, parts, batch.wanted)

    def decode_with_states(self, batch: Inputs) -> tuple[Tensor, Tensor]:
        """For the engine: the logits, and the hidden states that they are made from."""
        self._runner.replay_states()
        states = self.decode_validated(batch, hidden=True)
        with torch.no_grad():
            return self._model.logits(states), states

    def decode_next(self, seqs: np.ndarray, tokens: Callable[[], list[int]]) -> Tensor:
        """For the engine: logits after one more token of each sequence. `tokens` may wait, so it is called last."""
        positions = self.cache.admit(seqs, None, may_repeat=False)
        keep = np.arange(len(seqs))
        with self._explaining_memory(len(seqs)), self.cache.step(seqs, positions, keep) as plan:
            inputs = Inputs(np.array(tokens(), np.int64), seqs, None, None, wanted=np.ones(len(seqs), bool))
            return self._runner.run(inputs, positions, keep, False, plan)

    def _explaining_memory(self, tokens: int) -> AbstractContextManager[None]:
        task = f"decoding {tokens} tokens after {self.cache.used_cells} cached ones"
        return explaining_memory(self.device, task, _MEMORY_ADVICE)

    def save(self, path: FilePath, seq: int | None = None) -> None:
        """Writes every sequence, or one. An existing file is replaced only by a complete one."""
        if seq is not None and self.cache.seq_pos_max(seq) < 0:
            raise InvalidArgument(f"sequence {seq} is empty; the cache holds {self.cache.seqs()}")
        seqs = self.cache.seqs() if seq is None else [sequence_id(seq)]
        self._provenance.require_present_model(seqs)
        write_state(path, self._model, self.cache.export(seqs))

    def load(self, path: FilePath, seq: int | None = None) -> None:
        """Replaces every sequence with the file's.

        With `seq`, replaces only that one: with the file's single sequence, or with its sequence of that id.
        """
        state, _ = read_state(path, self._model)
        saved = saved_sequence_ids(state)
        self._provenance.before_adding_rows(starts_sequence=True)
        if seq is None:
            self.cache.restore(state, {each: each for each in saved}, dropped=self.cache.seqs())
        elif len(saved) == 1:
            self.cache.restore(state, {saved[0]: sequence_id(seq)})
        elif seq in saved:
            self.cache.restore(state, {seq: seq})
        else:
            raise InvalidArgument(f"{path} holds the sequences {saved}, and none is {seq}")
