"""Notices when a user changes the model, so that nothing recorded or cached from the old one is used."""

from itertools import chain
from operator import attrgetter, getitem, is_
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..model import Decoder
from ..model.weights import is_observed, own_classes

_SAMPLED_RUNS, _RUN_LENGTH = 4, 64


class ModelWatch:
    def __init__(self, model: Decoder) -> None:
        self._model = model
        self.epoch = 0  # goes up with every change
        self.undisturbed = False  # set while the caller's code has had no turn since the last look
        self._hooks_made = RemovableHandle.next_id
        self._remember()

    def refresh(self) -> None:
        """Looks for new hooks, swapped modules or weights, in-place edits and changed attributes."""
        if self.undisturbed and not self.observed and self._hooks_made == RemovableHandle.next_id:
            return
        try:
            same = all(map(is_, map(getitem, self._owners, self._keys), self._values))
        except KeyError:
            same = False
        if self.observed or self._hooks_made != RemovableHandle.next_id:  # torch numbers every hook that it registers
            self._hooks_made = RemovableHandle.next_id
            same = same and self.observed == self._observed()
        if not same or self._counters_now() != self._counters:
            self.epoch += 1
            self._remember()

    def _remember(self) -> None:
        self._modules = list(self._model.modules())
        self.observed = self._observed()  # if so, its Python must run for every token
        # Every step checks these lists, so they leave out torch's many private attributes.
        classes = set(chain.from_iterable(map(own_classes, self._modules)))
        attributes: list[Any] = [*map(vars, self._modules), *map(vars, classes), self._model.frequencies]
        self._dicts = attributes + [d for m in self._modules for d in (m._modules, m._parameters, m._buffers) if d]
        watched = [(d, key) for d in self._dicts for key in d if not str(key).startswith("_") and key != "training"]
        self._owners, self._keys = zip(*watched, strict=True)
        self._values = [d[key] for d, key in watched]
        self._tensors = [*self._model.parameters(), *self._model.buffers(), *self._model.frequencies.values()]
        self._versioned = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._counters = self._counters_now()

    def _observed(self) -> bool:
        return any(map(is_observed, self._modules))

    def _counters_now(self) -> list[int]:
        versions = map(attrgetter("_version"), self._versioned)
        return [*map(len, self._dicts), *map(Tensor.data_ptr, self._tensors), *versions]


def weight_samples(model: Decoder) -> bytes:
    """A few values of every weight: a cheap way to see most edits through `.data`, which no counter records.

    `fingerprint_v1` hashes these very bytes.
    """
    samples = []
    for name, weight in sorted(chain(model.named_parameters(), model.named_buffers()), key=lambda item: item[0]):
        flat = weight.detach().reshape(-1)
        # A control vector is small, and may differ from another in a single value.
        stride = 0 if name.endswith(".steer.direction") else len(flat) // _SAMPLED_RUNS
        sample = flat.as_strided((_SAMPLED_RUNS, min(_RUN_LENGTH, stride)), (stride, 1)) if stride else flat
        samples.append(sample.float().reshape(-1))
    return torch.cat([sample.to(model.device) for sample in samples]).cpu().numpy().tobytes()  # one wait
