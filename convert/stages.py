"""The hidden folder in which a conversion works, and clearing those that killed conversions left.

A stage holds `lock`, the files being written in `new`, and those being replaced in `old`, which becomes `replaced` once
they are no longer needed. The system releases the lock when its process dies, which tells a dead stage from a live one.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import FileAccessError

_DISPOSABLE = {"new", "replaced"}
_ENTRIES = {"lock", "old", *_DISPOSABLE}


def stage_name(destination: Path) -> str:
    return f".{destination.name[:200]}.partial"


@contextmanager
def locked_stage(stage: Path, destination: Path) -> Iterator[Path]:
    """An empty stage for this process alone. It is removed afterwards, unless it has the only copy of old files."""
    from filelock import FileLock, Timeout

    stage.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(stage / "lock").acquire(blocking=False)
    except Timeout:
        raise FileAccessError(f"another process is writing {destination}") from None
    try:
        with lock:
            if _holds_old_files(stage):
                raise FileAccessError(
                    f"an earlier conversion was killed while it replaced {destination}. The files that it had moved "
                    f"aside are in {stage / 'old'}: move them back, or delete them"
                )
            for leftover in _DISPOSABLE:
                shutil.rmtree(stage / leftover, ignore_errors=True)
            try:
                yield stage
            finally:
                if not _holds_old_files(stage):  # while it is locked, or the next run's files could go with it
                    shutil.rmtree(stage, ignore_errors=True)
    finally:
        with suppress(OSError):
            stage.rmdir()  # Windows keeps the lock's file until it is released


def clear_dead_stages(folder: Path) -> None:
    """Whatever their destinations were: nobody may ever convert to those names again."""
    for stage in folder.glob(".*.partial"):
        with suppress(OSError):  # it is live, has old files, or is another user's
            entries = {path.name for path in stage.iterdir()}
            # A run that is only starting has not made `new` yet, and may not hold its lock yet.
            if "lock" in entries and entries & _DISPOSABLE and entries <= _ENTRIES and not stage.is_symlink():
                with locked_stage(stage, folder):
                    pass  # leaving it removes it


def _holds_old_files(stage: Path) -> bool:
    return any(stage.glob("old/*"))
