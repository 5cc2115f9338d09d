"""A cache, and the means to decode into it."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..cache import EngineCache, Layout, Plan, PoolSpec, saved_sequence_ids, sequence_id
from ..errors import InvalidArgument, InvalidBatch
from ..errors.checks import whole
from ..kernels.devices import explaining_memory, tokens_per_pass
from ..model import Config, Decoder
from ..model.specs import AttentionSpec
from .batch import Batch, Inputs, Integers, micro_batches, micro_batches_apart, validate
from .runner import Runner
from .saving.provenance import Provenance
from .saving.saved import FilePath, read_state, write_state
from .scheduling.unbroken import has_runs, horizons_and_sources

_MEMORY_ADVICE = "Lower the capacity, the number of sequences, micro_batch, or the number of tokens that need logits"


def cache_layout(model: Decoder) -> Layout:
    """A pool for each kind of attention."""
    specs, kinds = model.config.attention_specs, model.config.attention_kinds
    # What looks both ways is never continued, so each of its layers can write over the last one's keys and values.
    sources = [(kinds[spec.kind] if spec.direction == "both ways" else spec).kv_source for spec in specs]
    pools = [
        PoolSpec(
            name=kind,
            layers=tuple(i for i, each in enumerate(specs) if (each.kind, sources[i]) == (kind, i)),
            kv_heads=spec.kv_heads,
            key_size=spec.key_size,
            value_size=spec.value_size,
            window=spec.window,
            frequencies=partial(_present_frequencies, model, kind),
            reach=_reach(spec),
            memory=spec.memory,
        )
        for kind, spec in kinds.items()
    ]
    return Layout(tuple(pools), tuple(sources))


def _cache_needs(config: Config) -> list[tuple]:
    return [(spec.kind, spec.kv_source, spec.common_to_kind) for spec in config.attention_specs]


def _reach(spec: AttentionSpec) -> int:
    if spec.direction == "both ways" and spec.window:
        return spec.window - 1
    return 0 if spec.direction == "causal" else sys.maxsize // 2


def _present_frequencies(model: Decoder, kind: str) -> Tensor:
    return model.frequencies[kind]


def rewind_slack(cache: EngineCache) -> int:
    """How many positions behind the window outlive a step, for rejected drafts and small rewinds."""
    return max(8, max(cache.windows, default=0) // 8)


class Context:
    def __init__(
        self,
        model: Decoder,
        capacity: int,
        cache_dtype: torch.dtype,
        keep_window: bool = True,
        micro_batch: int | None = None,
    ) -> None:
        self.device, self.config = model.device, model.config
        if micro_batch is None:
            micro_batch = tokens_per_pass(self.device)
        self._model, self._keep_window, self.micro_batch = model, keep_window, whole("micro_batch", micro_batch, 1)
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
        return self.decode_checked(batch)

    def notice_changes(self) -> None:
        """Before decoding. Refuses a model whose new config needs another cache."""
        self.watch.refresh()
        config = self._model.config
        if config is self.config:
            return
        if _cache_needs(config) != _cache_needs(self.config):
            raise InvalidArgument(
                "the model's config has changed its layers or their attention since this cache was made. "
                "Make a new context, or start the request again"
            )
        self.config = config

    def decode_checked(self, batch: Inputs, hidden: bool = False) -> Tensor:
        """For the engine: a row for each wanted token: its logits, or else its final hidden state.

        The caller has called `notice_changes`.
        """
        placed = self.cache.admit(batch.seqs, batch.positions, may_repeat=batch.embeddings is not None)
        horizons, is_source, size = placed, np.zeros(len(placed), bool), self.micro_batch
        if has_runs(self.config):
            horizons, is_source = horizons_and_sources(self.config, batch.tokens, batch.seqs, placed, self.cache.seqs())
        groups = [is_source, ~is_source] if is_source.any() else []
        if self.is_edited:  # an edit gets one sequence's new tokens, all at once
            size = len(placed)
            sequences = [batch.seqs == seq for seq in dict.fromkeys(batch.seqs.tolist())]
            groups = [own & group for group in groups or [~is_source] for own in sequences]
        with self._explaining_memory(len(placed)):
            parts = (partial(micro_batches_apart, groups) if groups else micro_batches)(batch.seqs, horizons, size)
            rows = []
            for part in parts:
                inputs = batch.select(part)
                keep = np.flatnonzero(inputs.wanted)
                forward = partial(self._runner.run, inputs, placed[part], keep, hidden)
                rows.append(
                    self.cache.step(inputs.seqs, placed[part], keep, forward, horizons[part], is_source[part][0])
                )
                for stepped in () if self._keep_window else set(inputs.seqs.tolist()):
                    self.cache.release_window(stepped, rewind_slack(self.cache))
            joined = rows[0] if len(rows) == 1 else torch.cat(rows)
            if not groups:
                return joined
            order = np.concatenate([np.arange(len(placed))[part][batch.wanted[part]] for part in parts])
            return joined[torch.from_numpy(order.argsort())]

    def decode_with_states(self, batch: Inputs) -> tuple[Tensor, Tensor]:
        """For the engine: the logits, and the hidden states that they are made from."""
        self._runner.replay_states()
        states = self.decode_checked(batch, hidden=True)
        with torch.no_grad():
            return self._model.logits(states), states

    def decode_next(self, seqs: np.ndarray, tokens: Callable[[], list[int]]) -> Tensor:
        """For the engine: logits after one more token of each sequence. `tokens` may wait, so it is called last."""
        placed, keep = self.cache.admit(seqs, None, may_repeat=False), np.arange(len(seqs))

        def forward(plan: Plan) -> Tensor:
            inputs = Inputs(np.array(tokens(), np.int64), seqs, None, None, keep >= 0)
            return self._runner.run(inputs, placed, keep, False, plan)

        with self._explaining_memory(len(seqs)):
            return self.cache.step(seqs, placed, keep, forward)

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
            self.cache.restore(state, dict(zip(saved, saved, strict=True)), dropped=self.cache.seqs())
        elif len(saved) == 1 or seq in saved:
            self.cache.restore(state, {saved[0] if len(saved) == 1 else seq: sequence_id(seq)})
        else:
            raise InvalidArgument(f"{path} holds the sequences {saved}, and none is {seq}")
