"""Runs the model for one planned step: eagerly, or by replaying a recording of an earlier step of the same shape."""

import os
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..cache.step import Access, PagedAttend, Plan
from ..cache.store import Store
from ..kernels import extension
from ..kernels.buffers import allocate
from ..kernels.replay import Recording
from ..model import Decoder
from .watch import ModelWatch

_MAX_REPLAYED_TOKENS = 32  # larger steps hide their Python
_MAX_RECORDINGS = 6


@dataclass
class _Recorded:
    inputs: list[np.ndarray]  # the memory of the tensors that it reads
    recording: Recording


class Runner:
    def __init__(self, model: Decoder, store: Store) -> None:
        self._model, self._store = model, store
        self.watch = ModelWatch(model)
        self._replays = os.environ.get("GEMMA3N_REPLAY") != "0"
        self._recorded: dict[tuple, _Recorded | None] = {}  # None: seen once. Least recently used first.
        self._recorded_under: tuple = ()

    @torch.no_grad()
    def run(
        self, tokens: np.ndarray, embeddings: Tensor | None, positions: np.ndarray, keep: np.ndarray, plan: Plan
    ) -> Tensor:
        """Logits [kept tokens, vocab]"""
        device = self._store.pools[0].device
        inputs = [torch.from_numpy(array).to(device) for array in (tokens, positions, keep)]
        inputs += [tensor for access in plan for tensor in access]
        if embeddings is not None:
            return self._forward(inputs, embeddings.to(device)[None])
        small = len(tokens) <= _MAX_REPLAYED_TOKENS and device.type == "cpu"
        if small and self._replays and extension.active != extension.REFERENCE and not self._is_observed():
            return self._replay(inputs, plan)
        return self._forward(inputs)

    def _is_observed(self) -> bool:
        self.watch.refresh()
        return self.watch.observed or torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu")

    def _forward(self, inputs: list[Tensor], embeddings: Tensor | None = None) -> Tensor:
        tokens, positions, keep, *rest = inputs
        fields = len(Access._fields)
        attend = PagedAttend(self._store, [Access(*rest[i : i + fields]) for i in range(0, len(rest), fields)])
        kept = None if len(keep) == len(tokens) else keep
        return self._model(tokens[None], embeddings=embeddings, positions=positions, keep=kept, attend=attend)[0]

    def _replay(self, inputs: list[Tensor], plan: Plan) -> Tensor:
        # A recording points into the weights and the pools, which move when they are replaced or grow.
        conditions = (self.watch.epoch, extension.active, *(t.data_ptr() for p in self._store.pools for t in p.tensors))
        if conditions != self._recorded_under:
            self._recorded, self._recorded_under = {}, conditions
        room = max(1024, 1 << max(len(access.slots) for access in plan).bit_length())
        key = (len(inputs[0]), len(inputs[2]), room)
        seen = key in self._recorded
        recorded = self._recorded[key] = self._recorded.pop(key, None)
        if len(self._recorded) > _MAX_RECORDINGS:
            del self._recorded[next(iter(self._recorded))]
        if not seen or (recorded and not recorded.recording.replayable):
            return self._forward(inputs)
        if recorded:
            _fill(recorded.inputs, inputs)
            return _copy(recorded.recording.replay())
        static = [t.new_empty(room if any(t is access.slots for access in plan) else len(t)) for t in inputs]
        buffers = [tensor.numpy() for tensor in static]
        _fill(buffers, inputs)
        recording = Recording(lambda: self._forward(static))
        self._recorded[key] = _Recorded(buffers, recording)
        return _copy(recording.result)


def _copy(result: Tensor) -> Tensor:
    """The next replay overwrites the result. Recycled memory saves the page faults of a plain clone."""
    return allocate(*result.shape).copy_(result)


def _fill(buffers: list[np.ndarray], inputs: list[Tensor]) -> None:
    """Slot lists are shorter than their buffers. The rest is never attended to, but must name a written cell."""
    for buffer, tensor in zip(buffers, inputs, strict=True):
        values = tensor.numpy()
        buffer[: len(values)] = values
        if len(values) < len(buffer):
            buffer[len(values) :] = values[0]
