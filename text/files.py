"""Reading text as people really save it, and writing files that are never seen half done."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import FileAccessError, InvalidArgument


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
    if target.exists() and not target.is_file():
        raise FileAccessError(f"cannot write {path}: it is a folder or a device")
    partial = target.with_name(f".{target.name[:200]}.{os.urandom(4).hex()}.partial")
    try:
        partial.touch()
        mode = (target if target.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(target)
    except OSError as error:
        raise FileAccessError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            partial.unlink()
