"""Typed access to a checkpoint's metadata, whether it came from JSON or from a GGUF header."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..errors import BadCheckpoint, InvalidArgument, UnsupportedModel
from ..files.reading import read_text
from .diagnose import diagnose

_T = TypeVar("_T")
_REQUIRED: Any = object()
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "an object"}


class Fields:
    """A getter without a default raises if the key is absent. A value of None counts as absent.

    origin: the file, for error messages. prefix: is put before every key.
    """

    def __init__(self, values: Mapping[str, Any], origin: object, prefix: str = "") -> None:
        self.values = values
        self.origin = origin
        self.prefix = prefix

    @classmethod
    def from_json(cls, path: Path, optional: bool = False) -> "Fields":
        if optional and not path.exists():
            return cls({}, path)
        try:
            values = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            problem = str(error) if isinstance(error, InvalidArgument) else f"{path} is not valid JSON: {error}"
            raise diagnose(path) or BadCheckpoint(problem) from None
        if not isinstance(values, dict):
            raise BadCheckpoint(f"{path} must hold a JSON object")
        return cls(values, path)

    def __contains__(self, key: str) -> bool:
        return self.raw(key) is not None

    def raw(self, key: str) -> Any:
        return self.values.get(self.prefix + key)

    def get(self, key: str, kind: type[_T], default: Any = _REQUIRED) -> _T:
        if key in self:
            return self._convert(key, self.raw(key), kind)
        if default is _REQUIRED:
            raise BadCheckpoint(f"{self.origin} lacks {self.prefix}{key}")
        return default

    def updated(self, changes: Mapping[str, Any]) -> "Fields":
        """A copy with other values. None stands for an absent key."""
        values = {**self.values, **{self.prefix + key: value for key, value in changes.items()}}
        return Fields(values, self.origin, self.prefix)

    def section(self, key: str) -> "Fields":
        return Fields(self.get(key, dict, {}), self.origin)

    def items(self, key: str, kind: type[_T], default: Any = _REQUIRED) -> list[_T]:
        """A list. A single value counts as a list of one."""
        values = self.raw(key)
        if isinstance(values, np.ndarray):  # metadata that is yet to be written
            values = values.tolist()
        if key not in self and default is not _REQUIRED:
            return default
        if not isinstance(values, list):
            return [self.get(key, kind)]
        if set(map(type, values)) <= {kind}:  # the fast path, for a vocabulary's long lists
            return values
        return [self._convert(key, value, kind) for value in values]

    def per_layer(self, key: str, kind: type[_T], layers: int, default: Any = _REQUIRED) -> tuple[_T, ...]:
        """One value for each layer, from a list or from a single value."""
        if key not in self and default is not _REQUIRED:
            return tuple(default)
        if not isinstance(self.raw(key), list):
            return (self.get(key, kind),) * layers
        values = self.items(key, kind)
        if len(values) != layers:
            raise BadCheckpoint(f"{self.origin}: {self.prefix}{key} has {len(values)} entries for {layers} layers")
        return tuple(values)

    def uniform(self, key: str, kind: type[_T], layers: int, default: Any = _REQUIRED) -> _T:
        """The value that all layers have, from a single value or from a list."""
        if not isinstance(self.raw(key), list):
            return self.get(key, kind, default)
        values = set(self.per_layer(key, kind, layers))
        if len(values) > 1:
            raise UnsupportedModel(f"{self.origin}: {self.prefix}{key} differs between layers, which is not supported")
        return values.pop()

    def _convert(self, key: str, value: Any, kind: type) -> Any:
        if type(value) is kind:
            return value
        is_integer = type(value) in (int, float) and abs(value) < 2**63 and value == int(value)
        if is_integer and kind in (int, float):
            return kind(value)
        if is_integer and kind is bool and value in (0, 1):
            return bool(value)
        raise BadCheckpoint(f"{self.origin}: {self.prefix}{key} must be {_NAMES[kind]}, not {value!r:.60}")
