"""Notices when a user changes a model, so that nothing recorded or cached from the old one is used."""

import warnings
import weakref
from collections.abc import Hashable

import xxhash
from torch import nn

from ..kernels.memory import require_intact, values_digest
from .base import forward_hooks, is_observed, is_patched, is_predictable, promised_classes
from .inventory import Inventory

_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class ModelWatch:
    """`refresh` sees every change but one: an edit of values that torch does not count, which `refresh_values` sees."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.epoch = 0  # goes up with every change
        self.has_hooks = False  # or patched methods; either may change the results, and no fingerprint shows them
        self.is_replayable = True  # whether skipping the model's Python, for a replay or a prefix, changes nothing
        self._digest: Hashable = None  # of the weights' values, as `refresh_values` last saw them
        self._inventory = self._take_inventory()

    def refresh(self) -> None:
        """Cheap enough for every step."""
        if not self._inventory.is_current():
            inventory = self._take_inventory()
            if inventory.description != self._inventory.description:
                self.epoch += 1
            self._inventory = inventory
        self.require_intact_files()

    def refresh_values(self) -> None:
        """Also compares the weights' values. It reads those that are not mapped from a file, which is slower."""
        self.refresh()
        if self.has_hooks:  # nothing is reused meanwhile, and the hooks' end is a change
            return
        digest = self._read_values()
        if self._digest not in (None, digest):
            self.epoch += 1
        self._digest = digest

    @property
    def state(self) -> Hashable:
        """Unlike the epoch, it returns to an earlier value when a change is undone."""
        return hash(frozenset(self._inventory.description.items())), self._digest

    def refresh_column_copies(self) -> None:
        """Before a replay, which skips the Python that would check them."""
        for copy in self._inventory.column_copies:
            copy.refresh()

    def require_intact_files(self) -> None:
        require_intact(self._inventory.tensors)

    def _read_values(self) -> Hashable:
        tensors = self._inventory.tensors
        layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
        arrays = [xxhash.xxh3_128_digest(array.tobytes()) for array in self._inventory.arrays]
        return values_digest(tensors), hash(tuple(layouts)), tuple(arrays)

    def _take_inventory(self) -> Inventory:
        modules = dict(self._model.named_modules())
        inventory = Inventory(modules)
        unpredictable = {path: module for path, module in modules.items() if not is_predictable(module)}
        if unpredictable:
            promised = promised_classes(self._model)
            unpredictable = {path: module for path, module in unpredictable.items() if type(module) not in promised}
        observed = [module for module in modules.values() if is_observed(module)]
        self.has_hooks = any(any(forward_hooks(module)) or is_patched(module) for module in observed)
        self.is_replayable = not (unpredictable or observed or inventory.opaque)
        if unpredictable:
            self._warn_once(_about_module(*next(iter(unpredictable.items()))))
        elif inventory.opaque and not observed:
            self._warn_once(_about_attribute(*next(iter(inventory.opaque.items()))))
        return inventory

    def _warn_once(self, message: str) -> None:
        if self._model not in _warned:
            _warned.add(self._model)
            warnings.warn(message, RuntimeWarning, stacklevel=2)


_CONSEQUENCE = "so steps are not replayed and prefixes are not reused"


def _about_module(path: str, module: nn.Module) -> str:
    cls = type(module)
    problem = f"{path or 'the model'} is a {cls.__name__}, which may not give the same result each time, {_CONSEQUENCE}"
    if cls is nn.Dropout:
        return f"{problem}. Call lm.model.eval()"
    if not path:
        return f"{problem}. If its result depends only on its inputs and weights, call gemma3n.register({cls.__name__})"
    if cls.__module__.startswith("torch."):
        example = f"class My{cls.__name__}({cls.__name__}, Block)"
    else:
        bases = [base.__name__ for base in cls.__bases__ if base is not nn.Module]
        example = f"class {cls.__name__}({', '.join([*bases, 'Block'])})"
    return (
        f"{problem}. If its result depends only on its inputs, weights and attributes, say so by making "
        f"gemma3n.model.Block a direct base: {example}"
    )


def _about_attribute(path: str, value: object) -> str:
    return (
        f"{path.lstrip('.')} holds a {type(value).__name__}, whose changes cannot be seen, {_CONSEQUENCE}. "
        "Keep settings in numbers, tensors, lists or dicts, and modules in an nn.ModuleList"
    )
