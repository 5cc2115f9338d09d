"""Reading text as people really save it, and writing files that are never seen half done."""

import glob
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import Error, FileAccessError, InvalidArgument
from .locks import Busy, locked


def user_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidArgument(f"{path!r} is not a path")
    return Path(os.path.expanduser(path))


def decode_text(data: bytes, name: str, first_line: int = 1) -> str:
    """UTF-8, UTF-16 or UTF-32, with every line ending turned into a newline."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + first_line
        raise InvalidArgument(f"{name} is not {error.encoding.upper()} text (line {line}); save it as UTF-8") from None
    if "\0" in text:
        raise InvalidArgument(f"{name} has NUL bytes, so it is not text")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        data = user_path(path).read_bytes()
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error.strerror}") from None
    return decode_text(data, str(path))


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a temporary path to write. It takes the place of `path` once it is complete and on disk."""
    target = user_path(path).resolve()
    with explaining_write(path):
        _require_file(target)
        with _stage_beside(target) as stage:
            partial = stage / target.name
            partial.touch()
            mode = (target if target.exists() else partial).stat().st_mode
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.chmod(mode)
            partial.replace(target)


@contextmanager
def sole_writer(path: str | os.PathLike[str], rival: str) -> Iterator[None]:
    """Refuses others who ask for the same file, until the block ends. `rival` says who that would be."""
    target = user_path(path).resolve()
    with ExitStack() as held:
        with explaining_write(path):
            _require_file(target)
            try:
                held.enter_context(locked(target.with_name(f".{target.name[:200]}.lock")))
            except Busy:
                raise FileAccessError(f"another {rival} is writing {path}") from None
        yield


@contextmanager
def explaining_write(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise FileAccessError(f"cannot write {path}: {error.strerror or error}") from None


def _require_file(target: Path) -> None:
    if target.exists() and not target.is_file():
        raise OSError("it is a folder or a device")


@contextmanager
def _stage_beside(target: Path) -> Iterator[Path]:
    """A hidden folder, so that it also catches a library's own temporary files. Its lock tells that its owner lives."""
    prefix = f".{target.name[:200]}."
    _clear_abandoned(target.parent, prefix)
    stage = target.with_name(f"{prefix}{os.urandom(4).hex()}.partial")
    with locked(stage.with_suffix(".lock"), wait=True):
        try:
            stage.mkdir()
            yield stage
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def _clear_abandoned(folder: Path, prefix: str) -> None:
    """Removes the stages of writers that were killed. One that cannot be removed is no reason not to write."""
    for leftover in list(folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.*")):
        if leftover.suffix not in (".partial", ".lock"):
            continue
        stage = leftover.with_suffix(".partial")
        with suppress(Busy, OSError), locked(stage.with_suffix(".lock")):
            shutil.rmtree(stage, ignore_errors=True)
            stage.unlink(missing_ok=True)  # release 0.1.0 staged in a plain file
