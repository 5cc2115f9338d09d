"""Opening and writing the small GGUF files that go with a model: adapters and control vectors."""

from pathlib import Path
from typing import Any

from torch import Tensor

from ...errors import BadCheckpoint, FileAccessError, ModelNotFound
from ..diagnose import diagnose, first_bytes
from .file import MAGIC, GGUFFile
from .read import side_file_kind
from .write import PlannedTensor, write_gguf

ADAPTER, CONTROL_VECTOR = "a LoRA adapter", "a control vector"  # as `side_file_kind` names them


def open_side_file(path: Path, kind: str) -> GGUFFile:
    if not path.exists():
        raise ModelNotFound(f"{path} does not exist; it should be {kind} on this machine")
    if not path.is_file() or not first_bytes(path).startswith(MAGIC):
        raise (diagnose(path) if path.is_file() else None) or BadCheckpoint(f"{path} is not {kind} in GGUF form")
    file = GGUFFile(path)
    if (found := side_file_kind(file.fields)) != kind:
        raise BadCheckpoint(f"{path} is {found or 'a language model'}, not {kind}")
    return file


def check_replaceable(path: Path, kind: str, force: bool) -> None:
    """Even with `force`, a slip of the name must not put a small file in the place of a model."""
    if not path.exists():
        return
    if not path.is_file():
        raise FileAccessError(f"cannot write {path}: it is a folder or a device")
    if first_bytes(path).startswith(MAGIC) and side_file_kind(GGUFFile(path).fields) != kind:
        raise FileAccessError(f"cannot write over {path}, which is not {kind}. Choose another name")
    if not force:
        raise exists(path)


def exists(path: Path) -> FileAccessError:
    return FileAccessError(f"{path} exists. To replace it, pass --force (in Python, force=True)")


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileAccessError(f"cannot make the folder {folder}: {error.strerror}") from None


def write_side_file(path: Path, metadata: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    def planned(tensor: Tensor) -> PlannedTensor:
        return PlannedTensor(tuple(tensor.shape), "F32", lambda: [tensor.detach().float().cpu().numpy()])

    make_folder(path.parent)
    write_gguf(path, metadata, {name: planned(tensor) for name, tensor in tensors.items()})
