"""Notices when a user changes the model, so that nothing recorded or cached from the old one is used."""

import warnings
import weakref
from itertools import chain
from operator import attrgetter

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..model import Block, Decoder
from ..model.base import is_observed, is_ours, is_predictable, own_classes

_SAMPLED_RUNS, _RUN_LENGTH = 4, 64
_warned: weakref.WeakSet[Decoder] = weakref.WeakSet()


class ModelWatch:
    """Attributes and hooks announce their changes. Only what cannot is compared at each step."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self.epoch = 0  # goes up with every change
        self._identity: tuple = ()
        self._look()

    def refresh(self) -> None:
        # Nothing announces that a hook was removed.
        if self.observed or _announcements() != self._announcements or self._contents() != self._known_contents:
            self._look()

    def _look(self) -> None:
        self._announcements, named = _announcements(), dict(self._model.named_modules())
        modules = list(named.values())
        if strangers := [path for path, module in named.items() if not is_predictable(module)]:
            _warn_once(self._model, strangers[0])
        self.observed = bool(strangers) or any(map(is_observed, modules))  # if so, its Python must run for every token

        classes = dict.fromkeys(chain.from_iterable(map(own_classes, modules)))
        unannounced = [*classes, *(m for m in modules if not isinstance(m, Block | torch.nn.ModuleList))]
        # Our own modules would not use a member that they were not built with.
        members = [
            each
            for module in modules
            for each in (module._modules, module._parameters, module._buffers)
            if each or not is_ours(type(module))
        ]
        self._views = [each.values() for each in (*map(vars, unannounced), *members, self._model.frequencies)]
        attributes = (value for module in modules for value in vars(module).values() if isinstance(value, Tensor))
        self._tensors = [*self._model.parameters(), *self._model.buffers(), *self._model.frequencies.values()]
        self._tensors += attributes
        self._versioned = [tensor for tensor in self._tensors if not tensor.is_inference()]
        held, self._known_contents = list(chain.from_iterable(self._views)), self._contents()

        identity = self.observed, [getattr(module, "_changed", None) for module in modules], self._known_contents
        self.epoch += identity != self._identity  # or another model made the announcement
        self._identity, self._held = identity, held  # held, so that no other object can take one of their ids

    def _contents(self) -> list[int]:
        """Submodules, methods, and the place and the version of each weight."""
        versions = map(attrgetter("_version"), self._versioned)
        return [*map(id, chain.from_iterable(self._views)), *map(Tensor.data_ptr, self._tensors), *versions]


def _announcements() -> tuple[object, int]:
    return Block.latest_change, RemovableHandle.next_id  # torch numbers every hook that it registers


def _warn_once(model: Decoder, path: str) -> None:
    if model not in _warned:
        _warned.add(model)
        module = model.get_submodule(path)
        advice = (
            "Call lm.model.eval()"
            if type(module) is torch.nn.Dropout
            else "If its result depends only on its inputs and weights, derive it from gemma3n.model.Block"
        )
        warnings.warn(
            f"{path or 'the model'} is a {type(module).__name__}, which may not give the same result each time, so "
            f"steps are not replayed and prefixes are not reused. {advice}",
            RuntimeWarning,
            stacklevel=2,
        )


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
