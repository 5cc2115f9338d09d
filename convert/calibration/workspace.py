"""The hidden folder in which a calibration keeps its finished parts, so that it can resume."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from ...errors import FileAccessError
from ...files.locks import Busy, locked
from ...files.writing import explaining_write
from ..checkpoint import Stored
from ..output import OutputTensor

_BYTES_AT_ONCE = 1 << 22
_log = logging.getLogger("gemma3n.convert")


@dataclass(frozen=True, eq=False, kw_only=True)
class FinishedTensor(OutputTensor):
    """Its bytes are in a file of the workspace."""

    path: Path

    def steps(self, name: str) -> Iterator[Callable[[], Stored]]:
        return (partial(self._read, start) for start in range(0, self.size, _BYTES_AT_ONCE))

    def _read(self, start: int) -> Stored:
        count = min(_BYTES_AT_ONCE, self.size - start)
        data = np.fromfile(self.path, np.uint8, count, offset=start)
        if len(data) < count:
            raise FileAccessError(f"{self.path} is cut short. Delete it, and convert again")
        return Stored(torch.from_numpy(data), self.type)


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.scratch = folder / "scratch"  # for what is quickly made again
        self._kept = folder / "kept"
        self._results = self._kept

    def resume(self, key: str) -> None:
        """Keeps what was computed under this key, which stands for the model and the text, and drops the rest."""
        self._results = self._kept / key
        if self._results.exists():
            _log.info("Resuming the calibration in %s", self._kept.parent)
        else:
            shutil.rmtree(self._kept, ignore_errors=True)
            with explaining_write(self._results):
                self._results.mkdir(parents=True)

    def path(self, name: str) -> Path:
        return self._results / name

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        """The file gets its name once it is complete."""
        unfinished = self.scratch / name
        with explaining_write(self.path(name)):
            with unfinished.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self.path(name))

    def tensors(self, name: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """As they were kept, or else computed now."""
        from safetensors.torch import load, save

        if not self.path(name).exists():
            data = save(compute())
            with self.writing(name) as file:
                file.write(data)
        return load(self.path(name).read_bytes())


@contextmanager
def workspace_for(destination: Path) -> Iterator[Workspace]:
    """It is removed after success. After an error or an interrupt, its finished parts stay."""
    folder = destination.with_name(f".{destination.name[:200]}.calibration")
    workspace = Workspace(folder)
    try:
        with ExitStack() as stack:
            with explaining_write(destination):
                workspace.scratch.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(folder / "lock"))
            stack.callback(shutil.rmtree, workspace.scratch, ignore_errors=True)
            yield workspace
            shutil.rmtree(folder / "kept", ignore_errors=True)
    except Busy:
        raise FileAccessError(f"another process is calibrating {destination}") from None
    finally:
        with suppress(OSError):  # it is not empty
            folder.rmdir()
