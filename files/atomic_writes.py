"""The hidden folder in which every output is written before it gets its name, and clearing those of killed writers.

A stage holds `lock`, the files being written in `new`, and those being replaced in `old`, which becomes `replaced` once
they are no longer needed. The system releases the lock when its process dies, which tells a dead stage from a live one.
"""

import glob
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import FileAccessError
from .locks import Busy, locked

_DISPOSABLE = {"new", "replaced"}
_ENTRIES = {"lock", "old", *_DISPOSABLE}


class Stage:
    def __init__(self, path: Path) -> None:
        self._path, self.new = path, path / "new"  # a folder, so that it also catches a library's temporary files

    def commit(self, folder: Path, names: Sequence[str], obsolete: Sequence[Path] = ()) -> None:
        """Moves these files of `new` into `folder`. The first name, which makes the others a whole, comes last.

        obsolete: files there that must never be seen beside the new ones. They all go, or after a failure none does.
        """
        usual_mode = self.new.stat().st_mode & 0o666  # some libraries make their files private
        for name in names:
            with (self.new / name).open("rb+") as file:
                os.fsync(file.fileno())
            (self.new / name).chmod((folder / name).stat().st_mode if (folder / name).exists() else usual_mode)
        arrivals = [(self.new / name, folder / name) for name in reversed(names)]
        if not folder.exists():
            self.new.rename(folder)
            return
        for _, target in arrivals:
            target.parent.mkdir(exist_ok=True)  # a name may be in a subfolder
        if not obsolete or len({*names, *(path.name for path in obsolete)}) == 1:
            for source, target in arrivals:
                source.replace(target)
        else:  # No system renames several files at once. In this order, old and new ones never pass for a whole.
            (old := self._path / "old").mkdir()
            departures = [(path, old / _flat_name(path, folder)) for path in obsolete]
            _move_all_or_none(departures + arrivals)
            old.rename(self._path / "replaced")


def _flat_name(path: Path, folder: Path) -> str:
    """So that 1_Pooling/config.json and config.json can be put aside together."""
    return "-".join(path.relative_to(folder).parts) if path.is_relative_to(folder) else path.name


def stage_path(target: Path, tag: str = "") -> Path:
    # Inside a folder that exists, because that may be a mount point.
    return (target if target.is_dir() else target.parent) / f".{target.name[:200]}{tag}.partial"


@contextmanager
def staged(target: Path, alone: bool = False) -> Iterator[Stage]:
    """An empty stage for a file or a folder. Writers that ask to be `alone` share its name, so one refuses the next."""
    path = stage_path(target, "" if alone else f".{os.urandom(4).hex()}")
    path.mkdir(exist_ok=True)
    with _held(path, target):
        for folder in {target.parent, path.parent}:
            _clear_dead_stages(folder, target)
        stage = Stage(path)
        stage.new.mkdir()
        yield stage


@contextmanager
def _held(stage: Path, target: Path) -> Iterator[None]:
    """Locks and empties a stage. It is removed afterwards, unless it has the only copy of old files."""
    try:
        with locked(stage / "lock"):
            if any(stage.glob("old/*")):
                raise FileAccessError(
                    f"an earlier conversion was killed while it replaced {target}. The files that it had moved "
                    f"aside are in {stage / 'old'}: move them back, or delete them"
                )
            _empty(stage)
            try:
                yield
            finally:
                _empty(stage)  # while it is locked, or the next writer's files could go too
    except Busy:
        raise FileAccessError(f"another process is writing {target}") from None
    finally:
        with suppress(OSError):
            stage.rmdir()


def _empty(stage: Path) -> None:
    for name in _DISPOSABLE:
        shutil.rmtree(stage / name, ignore_errors=True)
    with suppress(OSError):
        (stage / "old").rmdir()


def _clear_dead_stages(folder: Path, target: Path) -> None:
    """Whatever their targets were: nobody may ever write to those names again. A failure is no reason not to write."""
    for stage in list(folder.glob(".*.partial")):
        with suppress(OSError):  # it is live, is a file, or is another user's
            entries = {path.name for path in stage.iterdir()}
            # A writer that is only starting has not made `new` yet, and may not hold its lock yet.
            is_ours = "lock" in entries and entries & _DISPOSABLE and entries <= _ENTRIES and not stage.is_symlink()
            if is_ours and not any(stage.glob("old/*")):
                with _held(stage, folder):
                    pass  # leaving it removes it
    for leftover in list(folder.glob(f".{glob.escape(target.name[:200])}.{'[0-9a-f]' * 8}.partial")):
        with suppress(OSError):
            leftover.unlink()  # release 0.1.0 staged in a plain file; a folder refuses this


def _move_all_or_none(moves: list[tuple[Path, Path]]) -> None:
    started = []
    try:
        for source, target in moves:
            started.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(started):
            with suppress(OSError):
                target.rename(source)
        raise
