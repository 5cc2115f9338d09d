"""The one file form of saved state: safetensors, with the name of a format, its version, text fields and a checksum."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import BadSavedState, FileAccessError
from ...files.writing import replacing

VERSION = 2  # unless a file needs a newer one
Tensors = Mapping[str, Tensor]
Fields = Mapping[str, str]


class Contents(NamedTuple):
    version: int
    fields: dict[str, str]
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class Container:
    format: str
    noun: str  # what messages call such a file
    checksum_v1: Callable[[Tensors, Fields], str]  # in version 1, each format had its own
    advice: str = ""  # follows the message about a file that is of no use
    newest_version: int = VERSION

    def write(self, path: Path, tensors: Tensors, fields: Fields, version: int = VERSION) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        fields = {"format": self.format, "version": str(version), **fields}
        with replacing(path) as partial:
            try:
                save_file(tensors, partial, fields | {"checksum": _checksum(tensors, fields)})
            except SafetensorError as error:
                raise OSError(str(error)) from None

    def read(self, path: Path) -> Contents:
        """Refuses a file that is damaged, or of another format."""
        with self._opened(path) as file:
            fields = dict(file.metadata() or {})
            version = self._version(path, fields)
            # Copies, which outlast a change of the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        stated = fields.pop("checksum", None)
        actual = self.checksum_v1(tensors, fields) if version == 1 else _checksum(tensors, fields)
        if stated != actual:
            raise self.refusal(f"{path} is damaged: its checksum does not match")
        return Contents(version, fields, tensors)

    def peek(self, path: Path) -> dict[str, str]:
        """The fields of any safetensors file, unchecked."""
        with self._opened(path) as file:
            return file.metadata() or {}

    def json_field(self, path: Path, fields: Fields, name: str) -> dict[str, Any]:
        try:
            value = json.loads(fields.get(name, ""))
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise self.refusal(f"{path} is damaged: its field {name!r} is not a JSON object")
        return value

    def refusal(self, problem: str) -> BadSavedState:
        return BadSavedState(f"{problem}. {self.advice}" if self.advice else problem)

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        from safetensors import SafetensorError, safe_open

        try:
            path.open("rb").close()  # safetensors would not say why a file cannot be opened
            with safe_open(path, "pt") as file:
                yield file
        except SafetensorError as error:
            raise self.refusal(f"{path} is cut short, or is not a {self.noun} ({error})") from None
        except OSError as error:
            raise FileAccessError(f"cannot read {path}: {error.strerror or error}") from None

    def _version(self, path: Path, fields: Fields) -> int:
        if fields.get("format") != self.format:
            raise self.refusal(f"{path} is not a {self.noun}")
        version = fields.get("version")
        newest = self.newest_version
        if version not in [str(known) for known in range(1, newest + 1)]:
            raise BadSavedState(f"{path} has format version {version}, newer than {newest}. Upgrade gemma3n")
        return int(str(version))


def tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def _checksum(tensors: Tensors, fields: Fields) -> str:
    """CRC-32 of the fields, and of each tensor's name, type, shape and bytes."""
    layout = {name: [str(tensor.dtype), list(tensor.shape)] for name, tensor in tensors.items()}
    crc = zlib.crc32(json.dumps([dict(fields), layout], sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensor_bytes(tensors[name]), crc)
    return f"{crc:08x}"
