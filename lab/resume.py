"""The file from which a killed training run goes on: safetensors, with a format version and a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import BadSavedState, FileAccessError
from ..text.files import replacing

FORMAT, VERSION = "gemma3n-training", 1
_ADVICE = "To start afresh, delete it or pass --force (in Python, force=True)"


def write_checkpoint(path: Path, run: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """run: everything that decides the result."""
    from safetensors.torch import save

    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"format": FORMAT, "version": str(VERSION), "run": json.dumps(run), "checksum": _checksum(tensors)}
    with replacing(path) as partial:
        partial.write_bytes(save(tensors, metadata))


def read_checkpoint(path: Path, run: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors, if the file is whole and belongs to this very run. Nothing for another that took no step."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        saved = dict(json.loads(metadata.get("run", "{}")))
    except (SafetensorError, ValueError, TypeError):
        raise BadSavedState(f"{path} is cut short, or is not a training checkpoint. {_ADVICE}") from None
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error.strerror or error}") from None
    if metadata.get("format") != FORMAT:
        raise BadSavedState(f"{path} is not a training checkpoint. {_ADVICE}")
    if (version := metadata.get("version")) != str(VERSION):
        raise BadSavedState(f"{path} has format version {version}, newer than {VERSION}. Upgrade gemma3n")
    if metadata.get("checksum") != _checksum(tensors):
        raise BadSavedState(f"{path} is damaged: its checksum does not match. {_ADVICE}")
    if changed := [key for key in run if saved.get(key) != run[key]]:
        if "losses" in tensors and not len(tensors["losses"]):
            return {}
        raise BadSavedState(f"{path} is from an unfinished run that differs in: {', '.join(changed)}. {_ADVICE}")
    return tensors


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(name.encode() + tensors[name].numpy().tobytes(), crc)
    return f"{crc:08x}"
