"""Reading JSON Lines: line by line, where a bad line spoils no other, or a whole text at once."""

import io
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from ..errors import FileAccessError, InvalidArgument
from .reading import refuse_binary, user_path

MAX_LINE = 1 << 24  # characters
_SPACE = re.compile(r"[\s\ufeff]+")  # concatenating files leaves their BOMs between the values
# Python writes an empty cell as NaN, so that means null. Infinity stays a number, for the caller to accept or refuse.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


def numbered_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    """The non-blank lines with their numbers, decoded as by `decode_text`. `parse_json_line` reports a bad line."""
    try:
        file = user_path(path).open("rb")
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error.strerror}") from None
    return _lines(file, str(path))


def _lines(file: io.BufferedReader, name: str) -> Iterator[tuple[int, str]]:
    with file:
        start = file.peek(8)
        refuse_binary(start, name)
        encoding = json.detect_encoding(start[:4])
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        number = 0
        try:
            while line := _next_line(text):
                number += 1
                line = line.lstrip("\ufeff").removesuffix("\n")
                if line.strip():
                    yield number, line
        except UnicodeDecodeError:
            raise InvalidArgument(f"{name} is not {encoding.upper()} text after line {number}") from None


def _next_line(text: io.TextIOWrapper) -> str:
    """The next line, cut one character past MAX_LINE. The rest of a longer line is skipped."""
    line = text.readline(MAX_LINE + 1)
    rest = line
    while rest and not rest.endswith("\n"):
        rest = text.readline(MAX_LINE)
    return line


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
    """Each value, with the number of the line where it starts. A value may span lines. The first bad one raises."""
    line = 1
    previous_start = 0
    start = _after_space(text, 0)
    while start < len(text):
        line += text.count("\n", previous_start, start)
        previous_start = start
        try:
            value, start = _value_at(text, start, line)
        except InvalidArgument as error:
            raise InvalidArgument(f"{name}, line {line}: this is {error}") from None
        yield line, value


def _value_at(text: str, start: int, line: int = 1) -> tuple[Any, int]:
    """The value, and where the next one starts."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        if error.lineno != line:
            problem += f" (noticed on line {error.lineno})"
        raise InvalidArgument(problem) from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"not valid JSON: {error}") from None
    return value, _after_space(text, end)


def _after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def whole_numbers(fields: dict[str, Any]) -> dict[str, Any]:
    """Turns floats such as 3.0 into ints. pandas writes integers that way in a column with empty cells."""
    return {key: int(v) if isinstance(v, float) and v.is_integer() else v for key, v in fields.items()}
