"""Writing output files: when one may be overwritten, replacing one atomically, and one writer at a time."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..errors import Error, FileAccessError
from .atomic_writes import staged
from .locks import Busy, locked
from .reading import user_path

_sole_writers: set[tuple[int, int, Path]] = set()  # process, thread and file


def check_replaceable(
    paths: Iterable[Path], force: bool, objection: Callable[[Path], Exception | None] | None = None
) -> None:
    """Raises unless each path is free or may be overwritten. Only a file may be, and only with `force`.

    objection: returns an error for a file that even `force` must not replace, such as the output's own source.
    """
    existing = [path for path in paths if os.path.lexists(path)]
    for path in existing:
        with explaining_write(path):
            if not path.exists():  # a dangling link
                continue
            if not path.is_file():
                raise OSError("it is a folder or a device")
            refusal = objection(path) if objection else None
            if refusal:
                raise refusal
    if existing and not force:
        raise needs_force(f"{existing[0]} exists")


def needs_force(problem: str, what: str = "it") -> FileAccessError:
    return FileAccessError(f"{problem}. To replace {what}, pass --force (in Python, force=True)")


def require_folder_name(path: Path) -> None:
    """For an output that is a folder unless its name ends in .gguf."""
    with explaining_write(path):
        if path.exists() and not path.is_dir():
            raise OSError("it is not a folder, and does not end in .gguf")


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileAccessError(f"cannot make the folder {folder}: {error.strerror}") from None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a temporary path to write. It takes the place of `path` once it is complete and on disk."""
    check_replaceable([user_path(path)], force=True)
    target = user_path(path).resolve()
    with explaining_write(path), staged(target) as stage:
        yield stage.new / target.name
        stage.commit(target.parent, [target.name])


@contextmanager
def sole_writer(path: str | os.PathLike[str], rival: str) -> Iterator[None]:
    """Refuses other threads and processes that ask for the same file, until the block ends. `rival` names them."""
    check_replaceable([user_path(path)], force=True)
    target = user_path(path).resolve()
    claim = (os.getpid(), threading.get_ident(), target)
    with ExitStack() as held:
        if claim not in _sole_writers:  # the thread that holds the lock may enter again
            try:
                with explaining_write(path):
                    held.enter_context(locked(target.with_name(f".{target.name[:200]}.lock")))
            except Busy:
                raise FileAccessError(f"another {rival} is writing {path}") from None
            held.callback(_sole_writers.discard, claim)
            _sole_writers.add(claim)
        yield


@contextmanager
def explaining_write(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns an `OSError` into a `FileAccessError` that names the path."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise FileAccessError(f"cannot write {path}: {error.strerror or error}") from None
