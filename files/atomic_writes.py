"""Atomic writes: each output is written in a hidden staging folder, and then renamed into place.

A staging folder, or stage, holds:
    lock       held by the writer. The system releases it when the writer dies, so an unlocked stage is abandoned
    new/       the files being written
    old/       the files being replaced, while they may still have to be put back
    replaced/  the same files, once the new ones are in place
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
        self._path = path
        self.new = path / "new"  # a folder, so that it also catches a library's temporary files

    def commit(self, folder: Path, names: Sequence[str], obsolete: Sequence[Path] = ()) -> None:
        """Moves the named files from `new` into `folder`.

        names: the first is the file by which a reader finds the others, so it is moved last.
        obsolete: files in `folder` that must never be seen beside the new ones. A failure leaves all of them in place.
        """
        default_mode = self.new.stat().st_mode & 0o666  # some libraries make their files private
        for name in names:
            source, target = self.new / name, folder / name
            with source.open("rb+") as file:
                os.fsync(file.fileno())
            source.chmod(target.stat().st_mode if target.exists() else default_mode)
        if not folder.exists():
            self.new.rename(folder)
            return
        moves_in = [(self.new / name, folder / name) for name in reversed(names)]
        for _, target in moves_in:
            target.parent.mkdir(exist_ok=True)  # a name may be in a subfolder
        is_single_file = len({*names, *(path.name for path in obsolete)}) == 1
        if not obsolete or is_single_file:
            for source, target in moves_in:
                source.replace(target)
            return
        # Several files cannot be renamed at once. The old ones leave first, so no reader sees a mix of old and new.
        old = self._path / "old"
        old.mkdir()
        moves_out = [(path, old / _flat_name(path, folder)) for path in obsolete]
        _move_all_or_none(moves_out + moves_in)
        old.rename(self._path / "replaced")


def _flat_name(path: Path, folder: Path) -> str:
    """The path as one file name, so that 1_Pooling/config.json and config.json can both go into `old`."""
    return "-".join(path.relative_to(folder).parts) if path.is_relative_to(folder) else path.name


def stage_path(target: Path, tag: str = "") -> Path:
    # An existing folder may be a mount point, and a rename cannot cross file systems. So its stage goes inside it.
    parent = target if target.is_dir() else target.parent
    return parent / f".{target.name[:200]}{tag}.partial"


@contextmanager
def staged(target: Path, alone: bool = False) -> Iterator[Stage]:
    """An empty stage for writing a file or a folder.

    alone: use a fixed name for the stage, so that a second such writer of the same target is refused.
    """
    tag = "" if alone else f".{os.urandom(4).hex()}"
    path = stage_path(target, tag)
    path.mkdir(exist_ok=True)
    with _locked_stage(path, target):
        for folder in {target.parent, path.parent}:
            _clear_dead_stages(folder, target)
        stage = Stage(path)
        stage.new.mkdir()
        yield stage


@contextmanager
def _locked_stage(stage: Path, target: Path) -> Iterator[None]:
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
    """Removes the stages that killed writers left in `folder`, as far as it can.

    That includes the stages of other targets, since those targets may never be written again.
    """
    for stage in list(folder.glob(".*.partial")):
        with suppress(OSError):  # it is in use, is a file, or is another user's
            if _is_removable(stage):
                with _locked_stage(stage, folder):
                    pass  # the end of the block removes it
    # Release 0.1.0 staged in a plain file.
    random_tag = "[0-9a-f]" * 8
    for leftover in list(folder.glob(f".{glob.escape(target.name[:200])}.{random_tag}.partial")):
        with suppress(OSError):  # it is a folder
            leftover.unlink()


def _is_removable(stage: Path) -> bool:
    """Whether this is one of our stages, and holds no old files that the user may need."""
    entries = {path.name for path in stage.iterdir()}
    if stage.is_symlink() or not entries <= _ENTRIES:
        return False
    # A writer that is only starting has not made `new` yet, and may not hold its lock yet.
    has_started = "lock" in entries and not entries.isdisjoint(_DISPOSABLE)
    return has_started and not any(stage.glob("old/*"))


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
