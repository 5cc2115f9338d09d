"""A list of everything that a model's results depend on, which can be checked against the model at every step."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from enum import Enum
from functools import partial
from numbers import Number
from operator import getitem, is_
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..kernels import ColumnCopy
from ..kernels.torch_internals import MEMBER_TABLES, backward_hook_tables, version_counters
from .base import forward_hooks, is_ours, own_classes
from .config import Config

_BOOKKEEPING = set(vars(nn.Module())) - MEMBER_TABLES - {"training"} | {"_attention_hooks"}
_PLAIN_VALUES = (Number, str, bytes, type(None))
_IMMUTABLE = (type, ModuleType, BuiltinFunctionType, Enum, PurePath, range, slice, frozenset, np.generic, Config)
_IMMUTABLE_IN_TORCH = (torch.dtype, torch.device)
_MAX_DEPTH = 6  # of containers within one attribute


class Inventory:
    """The model's attributes, members, hooks and methods, and what the lists, dicts and objects among them hold."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        """modules: all of the model's, by path."""
        self._tensors_by_id: dict[int, Tensor] = {}
        self.arrays: list[np.ndarray] = []
        self.column_copies: list[ColumnCopy] = []
        self.opaque: dict[str, object] = {}  # by path: values that could change without a sign
        self.description: dict[Hashable, Hashable] = {}  # equal for two inventories of a model in one state

        self._all_modules = set(modules.values())
        self._containers: list[Any] = []
        # An entry is a container, a key, and the value that it has there.
        self._owners: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._next_hook = RemovableHandle.next_id  # torch numbers every hook that it registers

        for path, module in modules.items():
            self._add_module(path, module)
        for cls in {cls for module in self._all_modules for cls in own_classes(module)}:
            self._add_class(cls)
        self.tensors = [self._tensors_by_id[key] for key in sorted(self._tensors_by_id)]
        self._lengths = list(map(len, self._containers))
        self._classes = list(map(type, self._all_modules))
        self._versioned = [tensor for tensor in self.tensors if not tensor.is_inference()]
        self._tensor_states = self._read_tensor_states()
        self.description["tensors"] = self._tensor_states

    def is_current(self) -> bool:
        """Whether the model still holds these very objects. It runs at every step, so its loops are left to `map`."""
        if RemovableHandle.next_id != self._next_hook or list(map(len, self._containers)) != self._lengths:
            return False
        try:
            has_same_values = all(map(is_, map(getitem, self._owners, self._keys), self._values))
        except KeyError:
            return False
        has_same_classes = list(map(type, self._all_modules)) == self._classes
        return has_same_values and has_same_classes and self._read_tensor_states() == self._tensor_states

    def _read_tensor_states(self) -> tuple[tuple[int, ...], ...]:
        """The address and the version of each."""
        return tuple(map(Tensor.data_ptr, self.tensors)), version_counters(self._versioned)

    def _add_module(self, path: str, module: nn.Module) -> None:
        attributes = vars(module)
        names = attributes.keys() - _BOOKKEEPING
        if is_ours(type(module)):
            # Without gradients our modules ignore their mode, and they use no member that they were not built with.
            names -= {"training", *(table for table in MEMBER_TABLES if not attributes[table])}
        elif type(module) is nn.ModuleList:
            names -= {"training"}
        self._add_container(attributes, names, path, depth=0)
        cls: type = type(module)
        self.description[id(module), "class"] = cls
        for hooks in filter(None, forward_hooks(module) + backward_hook_tables(module)):
            self._containers.append(hooks)
            self.description[id(hooks), "hooks"] = tuple(hooks)

    def _add_class(self, cls: type) -> None:
        members = vars(cls)
        self._containers.append(members)
        for name, member in members.items():
            if name == "_as_written" or (name.startswith("__") and name != "__call__"):
                continue
            self._add_entry(members, name, cls)
            is_method = hasattr(member, "__get__")
            if not is_method:
                self._add_value(member, f"{cls.__name__}.{name}", depth=0)

    def _add_container(self, container: Any, keys: Iterable[Any], path: str, depth: int) -> None:
        self._containers.append(container)
        for key in keys:
            self._add_entry(container, key, id(container))
            self._add_value(container[key], f"{path}.{key}", depth + 1)

    def _add_entry(self, container: Any, key: Any, owner: Hashable) -> None:
        value = container[key]
        self._owners.append(container)
        self._keys.append(key)
        self._values.append(value)
        is_plain = isinstance(value, _PLAIN_VALUES)
        self.description[owner, key] = repr(value) if is_plain else id(value)

    def _add_value(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, Tensor):
            self._tensors_by_id[id(value)] = value
        elif isinstance(value, _PLAIN_VALUES + _IMMUTABLE + _IMMUTABLE_IN_TORCH):
            pass
        elif isinstance(value, nn.Module):
            if value not in self._all_modules:  # as in a plain list, where torch does not look
                self.opaque[path] = value
        elif isinstance(value, ColumnCopy):
            self.column_copies.append(value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.arrays.append(value)
        elif depth > _MAX_DEPTH:
            self.opaque[path] = value
        elif isinstance(value, dict):
            self._add_container(value, list(value), path, depth)
        elif isinstance(value, list | tuple | deque):
            self._add_container(value, range(len(value)), path, depth)
        elif isinstance(value, partial):
            for part in (value.func, value.args, value.keywords):
                self._add_value(part, path, depth + 1)
        elif isinstance(value, FunctionType) and not value.__closure__:
            pass
        elif hasattr(value, "__dict__") and not hasattr(value, "__get__") and not hasattr(value, "__self__"):
            self._add_container(vars(value), list(vars(value)), path, depth)
        else:
            self.opaque[path] = value
