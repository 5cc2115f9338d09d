"""Notices when a user changes the model, so that nothing recorded or cached from the old one is used."""

import hashlib
import json
from itertools import chain
from operator import is_

import torch
from torch import Tensor, nn

from ..model import Decoder
from ..model.weights import is_observed

_WATCHED = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_SAMPLED_RUNS, _RUN_LENGTH = 4, 64
# Saved caches carry a hash of these, so the list must never change.
_IDENTIFYING = ("architecture", "hidden_size", "heads", "kv_heads", "head_dim", "window", "sliding", "shared_kv_layers")
_IDENTIFYING_CONSTANTS = ("rope_base", "rope_base_sliding", "attention_scale")


class ModelWatch:
    def __init__(self, model: Decoder) -> None:
        self._model = model
        self.epoch = 0  # goes up with every change
        self._remember()

    def refresh(self) -> None:
        """Looks for new hooks, swapped modules or weights, in-place edits and changed attributes."""
        objects = self._objects_now()
        same = len(objects) == len(self._objects) and all(map(is_, objects, self._objects))
        if not same or self._versions_now() != self._versions:
            self.epoch += 1
            self._remember()

    def _remember(self) -> None:
        modules = list(self._model.modules())
        self.observed = any(map(is_observed, modules))  # if so, its Python must run for every token
        self._classes = list({type(module) for module in modules})
        self._dicts: list[dict] = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        self._dicts += [d for module in modules for d in (vars(module), *(vars(module)[name] for name in _WATCHED))]
        self._tensors: list[Tensor] = [*self._model.parameters(), *self._model.buffers()]
        self._objects, self._versions = self._objects_now(), self._versions_now()

    def _objects_now(self) -> list[object]:
        methods = (vars(cls) for cls in self._classes)
        return [*chain.from_iterable(map(dict.values, self._dicts)), *chain.from_iterable(m.values() for m in methods)]

    def _versions_now(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors), *[0 if t.is_inference() else t._version for t in self._tensors]]


def fingerprint(model: Decoder) -> str:
    """Identifies a model by its shape and by samples of every weight, whatever dtype it was loaded with."""
    config = model.config
    sizes = [getattr(config, name) for name in _IDENTIFYING]
    constants = [f"{getattr(config, name):.5g}" for name in _IDENTIFYING_CONSTANTS]
    digest = hashlib.sha256(json.dumps([sizes, constants]).encode())
    for _, weight in sorted(chain(model.named_parameters(), model.named_buffers()), key=lambda item: item[0]):
        flat = weight.detach().reshape(-1)
        stride = len(flat) // _SAMPLED_RUNS
        sample = flat.as_strided((_SAMPLED_RUNS, min(_RUN_LENGTH, stride)), (stride, 1)) if stride else flat
        digest.update(sample.to("cpu", torch.float32).numpy().tobytes())
    return digest.hexdigest()
