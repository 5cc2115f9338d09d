"""Training checkpoints: the file from which an interrupted run resumes."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...engine.saving.container import VERSION, Container, Fields, Tensors, tensor_bytes
from ...engine.saving.fingerprint import fingerprint, fingerprint_v1
from ...model import Backbone


def _checksum_v1(tensors: Tensors, _: Fields) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensor_bytes(tensors[name]), zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"


_ADVICE = "To start afresh, delete it or pass --force (in Python, force=True)"
_CHECKPOINT = Container("gemma3n-training", "training checkpoint", _checksum_v1, _ADVICE)


def model_identity(model: Backbone) -> dict[str, str]:
    """The part of a run's description that names the model, for a checkpoint of either version."""
    return {"model": fingerprint(model), "model_v1": fingerprint_v1(model)}


def write_checkpoint(path: Path, run: Mapping[str, Any], tensors: Tensors) -> None:
    """run: everything that decides the result."""
    _CHECKPOINT.write(path, tensors, {"run": json.dumps(_as_stored(run, VERSION))})


def read_checkpoint(path: Path, run: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors, if the file belongs to this run. Another run's file is refused, or ignored if it took no step."""
    version, fields, tensors = _CHECKPOINT.read(path)
    saved = _CHECKPOINT.json_field(path, fields, "run")
    changed = [key for key, value in _as_stored(run, version).items() if saved.get(key) != value]
    if changed:
        if "losses" in tensors and not len(tensors["losses"]):
            return {}
        raise _CHECKPOINT.refusal(f"{path} is from an unfinished run that differs in: {', '.join(changed)}")
    return tensors


def _as_stored(run: Mapping[str, Any], version: int) -> dict[str, Any]:
    """With only the fingerprint that a file of this version carries."""
    stored = dict(run)
    v1_fingerprint = stored.pop("model_v1", None)
    if v1_fingerprint and version == 1:
        stored["model"] = v1_fingerprint
    return stored
