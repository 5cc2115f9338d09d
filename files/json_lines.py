"""Reading JSON Lines: of any size and so that one bad line spoils no other, or all at once."""

import io
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from ..errors import FileAccessError, InvalidArgument
from .reading import refuse_binary, user_path

MAX_LINE = 1 << 24  # characters
_SPACE = re.compile(r"[\s\ufeff]+")  # joining files leaves their BOMs inside
# NaN is how Python writes an empty cell. Infinity is a value, which whoever reads it must take or refuse.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


def numbered_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, in any encoding that `decode_text` takes. `parse_json_line` finds the faults."""
    try:
        file = user_path(path).open("rb")
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error.strerror}") from None
    return _lines(file, str(path))


def _lines(file: io.BufferedReader, name: str) -> Iterator[tuple[int, str]]:
    with file:
        start = file.peek(8)
        refuse_binary(start, name)
        encoding, number = json.detect_encoding(start[:4]), 0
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
    except UnicodeEncodeError:
        raise InvalidArgument("the line is not UTF-8 text; save the file as UTF-8") from None
    value, end = _value_at(line, _after_space(line, 0))
    if end < len(line):
        raise InvalidArgument(f"not valid JSON: Extra data at column {end + 1}")
    return value


def json_values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each value with the line on which it starts, where one may also span several lines. The first fault ends it."""
    line, start, end = 1, 0, _after_space(text, 0)
    while end < len(text):
        line, start = line + text.count("\n", start, end), end
        try:
            value, end = _value_at(text, start, line)
        except InvalidArgument as error:
            raise InvalidArgument(f"{name}, line {line}: this is {error}") from None
        yield line, value


def _value_at(text: str, start: int, line: int = 1) -> tuple[Any, int]:
    """The value, and where the next one starts."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        later = f" (noticed on line {error.lineno})" * (error.lineno != line)
        raise InvalidArgument(
            f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}{later}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"not valid JSON: {error}") from None
    return value, _after_space(text, end)


def _after_space(text: str, start: int) -> int:
    return space.end() if (space := _SPACE.match(text, start)) else start


def whole_numbers(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON does not tell 3.0 from 3, and pandas writes the first for a column with empty cells."""
    return {key: int(v) if isinstance(v, float) and v.is_integer() else v for key, v in fields.items()}
