"""The file that holds saved sequences: safetensors, with a format version, the model's fingerprint and a checksum."""

import json
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..cache.state import State
from ..errors import BadSavedState, FileAccessError, InvalidArgument
from ..model import Decoder
from ..text.files import replacing, user_path
from .watch import fingerprint

FORMAT, VERSION = "gemma3n-cache", 1
FilePath = str | os.PathLike[str]


def write_state(path: FilePath, model: Decoder, state: State, notes: Mapping[str, Any] | None = None) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        written_notes = json.dumps(dict(notes or {}))
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"the notes must be a dict that JSON can hold: {error}") from None
    _refuse_weights(user_path(path))
    state = {name: tensor.contiguous() for name, tensor in state.items()}
    metadata = {"format": FORMAT, "version": str(VERSION), "model": fingerprint(model), "notes": written_notes}
    with replacing(path) as partial:
        try:
            save_file(state, partial, metadata | {"checksum": _checksum(state, metadata["notes"])})
        except SafetensorError as error:
            raise OSError(str(error)) from None


def _refuse_weights(path: Path) -> None:
    """A slip of the name must not replace a model or an adapter."""
    from safetensors import SafetensorError, safe_open

    with suppress(OSError, SafetensorError):
        if path.is_file():
            with path.open("rb") as file:
                is_weights = file.read(4) == b"GGUF"
            if is_weights or (safe_open(path, "pt").metadata() or {}).get("format") != FORMAT:
                raise InvalidArgument(f"{path} holds weights, and a saved cache will not replace it")


def read_state(path: FilePath, model: Decoder) -> tuple[State, dict[str, Any]]:
    """The tensors and the notes, once the file is known to be whole and to be this model's."""
    from safetensors import SafetensorError, safe_open

    path = user_path(path)
    try:
        path.open("rb").close()  # for the system's own word on what is wrong
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_header(path, metadata, model)
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise BadSavedState(f"{path} is cut short, or is not a saved cache ({error})") from None
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error.strerror or error}") from None
    if metadata.get("checksum") != _checksum(state, metadata.get("notes", "")):
        raise BadSavedState(f"{path} is damaged: its checksum does not match")
    return state, json.loads(metadata["notes"])


def _check_header(path: Path, metadata: dict[str, str], model: Decoder) -> None:
    if metadata.get("format") != FORMAT:
        raise BadSavedState(f"{path} is not a saved cache")
    if metadata.get("version") != str(VERSION):
        raise BadSavedState(
            f"{path} has format version {metadata.get('version')}, newer than {VERSION}. Upgrade gemma3n"
        )
    if metadata.get("model") != fingerprint(model):
        raise BadSavedState(f"{path} was saved with another model, or with other weights, adapters or control vectors")


def _checksum(state: State, notes: str) -> str:
    crc = zlib.crc32(notes.encode())
    for name in sorted(state):
        if state[name].numel():
            crc = zlib.crc32(state[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
