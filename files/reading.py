"""Reading users' text files, with errors that name the cause."""

import io
import json
import os
from pathlib import Path

from ..errors import FileAccessError, InvalidArgument

_NOT_TEXT = {
    b"%PDF-": "a PDF. Take its text out first, as with pdftotext",
    b"PK\3\4": "a zip archive, or a document such as .docx or .xlsx. Unpack it, or export it as plain text",
    b"\xd0\xcf\x11\xe0": "a document such as .doc or .xls. Export it as plain text",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\x89PNG": "a PNG image, and not a text",
    b"\xff\xd8\xff": "a JPEG image, and not a text",
}


def user_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidArgument(f"{path!r} is not a path")
    return Path(os.path.expanduser(path))


def decode_text(data: bytes, name: str, first_line: int = 1) -> str:
    """UTF-8, UTF-16 or UTF-32, with every line ending turned into a newline."""
    refuse_binary(data, name)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        if error.encoding == "utf-8" and b"\0" in data:
            raise InvalidArgument(f"{name} has NUL bytes, so it is not text") from None
        line = data.count(b"\n", 0, error.start) + first_line
        raise InvalidArgument(f"{name} is not {error.encoding.upper()} text (line {line}); save it as UTF-8") from None
    if "\0" in text:
        raise InvalidArgument(f"{name} has NUL bytes, so it is not text")
    return text.lstrip("\ufeff")  # some programs add a BOM to a text that already has one


def refuse_binary(start: bytes, name: str) -> None:
    """Raises if these first bytes are those of a format that people often mistake for plain text."""
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InvalidArgument(f"{name} is {kind}")


def read_bytes(path: str | os.PathLike[str], count: int = -1) -> bytes:
    try:
        with user_path(path).open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: str | os.PathLike[str]) -> str:
    return decode_text(read_bytes(path), str(path))
