"""Opening and writing the small GGUF files that go with a model: adapters and control vectors."""

from pathlib import Path
from typing import Any

from torch import Tensor

from ...errors import BadCheckpoint, FileAccessError, ModelNotFound
from ...files.writing import check_replaceable
from ..diagnose import diagnose
from ..output import OutputTensor
from .file import GGUFFile, is_gguf
from .read import side_file_kind
from .write import write_gguf

# As `side_file_kind` names them.
ADAPTER = "a LoRA adapter"
CONTROL_VECTOR = "a control vector"


def open_side_file(path: Path, kind: str) -> GGUFFile:
    if not path.exists():
        raise ModelNotFound(f"{path} does not exist; it should be {kind} on this machine")
    if not path.is_file() or not is_gguf(path):
        diagnosis = diagnose(path) if path.is_file() else None
        raise diagnosis or BadCheckpoint(f"{path} is not {kind} in GGUF form")
    file = GGUFFile(path)
    found = side_file_kind(file.fields)
    if found != kind:
        raise BadCheckpoint(f"{path} is {found or 'a language model'}, not {kind}")
    return file


def check_side_file(path: Path, kind: str, force: bool) -> None:
    """Raises unless a file of this kind may be written there. Even `force` replaces no other kind of GGUF."""

    def is_another_kind(path: Path) -> FileAccessError | None:
        if is_gguf(path) and side_file_kind(GGUFFile(path).fields) != kind:
            return FileAccessError(f"cannot write over {path}, which is not {kind}. Choose another name")
        return None

    check_replaceable([path], force, is_another_kind)


def write_side_file(path: Path, metadata: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    write_gguf(path, metadata, {name: OutputTensor.float32(name, tensor) for name, tensor in tensors.items()})
