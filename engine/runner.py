"""Runs the model for one planned step: eagerly, or by replay where nobody could tell the difference."""

import os
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..cache import EngineCache, Plan
from ..kernels.cpu import extension
from ..kernels.devices import has_gpu_kernels
from ..kernels.staging import upload
from ..kernels.unpack import TORCH_UNPACKERS
from ..model import Decoder
from ..model.specs import Purpose
from ..model.watch import ModelWatch
from .batch import Inputs
from .replays import EncoderReplays, GpuReplays, Replays
from .step_inputs import StepInputs


class Runner:
    def __init__(self, model: Decoder, cache: EngineCache) -> None:
        self._model, self._cache, self._device = model, cache, model.device
        # A step must copy nothing from the host.
        model.frequencies.update({kind: each.to(self._device) for kind, each in model.frequencies.items()})
        self.watch = ModelWatch(model)
        self._forward = partial(_forward, model, cache)
        self._replays = {hidden: self._replays_for(hidden) for hidden in (False, True)}
        # Texts have many lengths. A GPU pads them to a few; on the CPU only a small encoder can record them all.
        if model.config.purpose is Purpose.GENERATE and not isinstance(self._replays[True], GpuReplays):
            self._replays[True] = None

    def replay_states(self) -> None:
        self._replays[True] = self._replays[True] or self._replays_for(hidden=True)

    def _replays_for(self, hidden: bool) -> Replays | None:
        return _replays_for(self._model, partial(self._forward, hidden=hidden)) if self._cache.is_plain else None

    def run(self, batch: Inputs, positions: np.ndarray, keep: np.ndarray, hidden: bool, plan: Plan) -> Tensor:
        """Logits [kept tokens, vocab], or the hidden states that they would be made from. The watch must be fresh."""
        step = StepInputs(torch.from_numpy(batch.tokens), torch.from_numpy(positions), torch.from_numpy(keep), plan)
        gradients = torch.is_grad_enabled()
        try:
            with torch.no_grad():
                result = self._run(step, self._embeddings(batch), hidden)
        finally:  # Ctrl-C can land inside torch's own switch, and would leave a notebook without gradients
            torch.set_grad_enabled(gradients)
        self.watch.require_intact_files()  # one may have been overwritten during the step
        return result

    def _run(self, step: StepInputs, embeddings: Tensor | None, hidden: bool) -> Tensor:
        device, replays = self._device, self._replays[hidden]
        plain = self.watch.is_replayable and not torch.is_autocast_enabled(device.type)
        if plain and device.type != "cpu":
            step = step._replace(table_rows=self._model.host_rows(step.tokens))
        if replays and plain and embeddings is None and len(step.tokens) <= replays.max_tokens:
            # A recording points into the weights and the pools, which move when they are replaced or grow.
            addresses = self._cache.addresses()
            self.watch.refresh_column_copies()
            # Its buffers must also serve calls outside inference mode. Leaving that turns gradients on.
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(), torch.no_grad():
                logits = replays.run(step, (self.watch.epoch, extension.active, *addresses))
            if logits is not None:
                return logits
        return self._forward(step.holding(upload(step.tensors(), device)), embeddings, hidden)

    def _embeddings(self, batch: Inputs) -> Tensor | None:
        """[1, tokens, hidden] on the device, unless the ids say it all."""
        if batch.embeddings is None or batch.is_embedded is None:
            return None if batch.embeddings is None else batch.embeddings.to(self._device)[None]
        given = {int(place): batch.embeddings[place] for place in np.flatnonzero(batch.is_embedded)}
        return self._model.embed(torch.from_numpy(batch.tokens)[None].to(self._device), [given])


def _forward(
    model: Decoder, cache: EngineCache, step: StepInputs, embeddings: Tensor | None = None, hidden: bool = False
) -> Tensor:
    return (model.hidden_states if hidden else model)(
        step.tokens[None],
        embeddings=embeddings,
        positions=step.positions,
        keep=None if len(step.keep) == len(step.tokens) else step.keep,
        attend=cache.attend(step.plan),
        table_rows=None if step.table_rows is None else step.table_rows[None],
    )[0]


def _replays_for(model: Decoder, forward: partial) -> Replays | None:
    device = model.device
    if os.environ.get("GEMMA3N_REPLAY") == "0":
        return None
    if device.type == "cuda" or has_gpu_kernels(device):
        packings = {getattr(module, "packing", None) for module in model.modules()}
        # Other packings are unpacked on the host, which a graph cannot wait for.
        return GpuReplays(forward, device) if packings <= {None, *TORCH_UNPACKERS} else None
    is_native = device.type == "cpu" and extension.active != extension.REFERENCE
    kind = Replays if model.config.purpose is Purpose.GENERATE else EncoderReplays
    return kind(forward, device) if is_native else None
