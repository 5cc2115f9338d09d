"""Reading JSON Lines of any size, so that one bad line spoils no other."""

import io
import json
import os
from collections.abc import Iterator
from typing import Any

from ..errors import FileAccessError, InvalidArgument
from .files import user_path

MAX_LINE = 1 << 24  # characters


def numbered_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, in any encoding that `decode_text` takes. `parse_json_line` finds the faults."""
    try:
        file = user_path(path).open("rb")
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error.strerror}") from None
    return _lines(file, str(path))


def _lines(file: io.BufferedReader, name: str) -> Iterator[tuple[int, str]]:
    with file:
        encoding, number = json.detect_encoding(file.peek(4)[:4]), 0
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        try:
            while line := text.readline(MAX_LINE + 1):
                number, rest = number + 1, line
                while rest and not rest.endswith("\n"):  # what lies past the limit
                    rest = text.readline(MAX_LINE)
                if (line := line.lstrip("\ufeff").removesuffix("\n")).strip():
                    yield number, line
        except UnicodeDecodeError:
            raise InvalidArgument(f"{name} is not {encoding.upper()} text after line {number}") from None


def parse_json_line(line: str) -> Any:
    if len(line) > MAX_LINE:
        raise InvalidArgument(f"the line is longer than {MAX_LINE} characters")
    try:
        line.encode()
        return json.loads(line, parse_constant=_constant)
    except UnicodeEncodeError:
        raise InvalidArgument("the line is not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"not valid JSON: {error.msg} at column {error.colno}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"not valid JSON: {error}") from None


def _constant(name: str) -> float | None:
    """NaN is how Python writes an empty cell. Infinity is a value, which whoever reads it must take or refuse."""
    return None if name == "NaN" else float(name)


def whole_numbers(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON does not tell 3.0 from 3, and pandas writes the first for a column with empty cells."""
    return {key: int(v) if isinstance(v, float) and v.is_integer() else v for key, v in fields.items()}
