"""The records in a file: JSON Lines, CSV or TSV, Parquet, or plain text."""

import csv
import io
import os
import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

from ...errors import FileAccessError, InvalidArgument, MissingExtra
from ...files.json_lines import json_values
from ...files.reading import decode_text, user_path
from .file_names import JSON_SUFFIXES, OTHER_SUFFIXES, PACKED_SUFFIXES, TABLE_SUFFIXES, may_name_file
from .records import LAYOUTS, Record, field_name, find_layout, is_conversation, is_meaningful, record_of

_TITLE_LINES = 10  # how far down a table's header may stand


class _Header(NamedTuple):
    line: int  # counted from 0
    delimiter: str
    names: list[str]


def read_file(path: str | os.PathLike[str]) -> list[Record]:
    file = user_path(path)
    try:
        data = file.read_bytes()
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error.strerror}") from None
    if records := list(_records(data, str(path), file.suffix.lower())):
        return records
    raise InvalidArgument(f"{path} is empty")


def _records(data: bytes, name: str, suffix: str) -> Iterator[Record]:
    if suffix == ".parquet" or data[:4] == data[-4:] == b"PAR1":
        return _from_parquet(data, name)
    if suffix in PACKED_SUFFIXES:
        raise InvalidArgument(f"{name} is a {suffix} archive; unpack it first")
    if suffix in OTHER_SUFFIXES:
        raise InvalidArgument(f"{name}: {suffix} files are not read; save it as CSV, JSON Lines, Parquet or plain text")
    text = decode_text(data, name)
    if not text.strip():
        return iter([])
    if suffix in JSON_SUFFIXES or _looks_like_json(text):
        return _from_json(text, name)
    if suffix in TABLE_SUFFIXES:
        if header := _find_header(text, "\t,;|" if suffix == ".tsv" else ",;\t|"):
            return _from_table(text, name, header)
        raise InvalidArgument(f"{name} needs a header row: {LAYOUTS}, but it starts with {_first_line(text)!r:.100}")
    # Spreadsheets save tables as .txt, and a pipe has no suffix.
    if (header := _find_header(text, ",;\t|")) and not _may_be_prose(header):
        return _from_table(text, name, header)
    text = re.sub(r"\A\s*\n", "", text.rstrip())  # blank lines at the ends are an editor's
    return iter([Record(name, text + "\n", complete=False)])


def _may_be_prose(header: _Header) -> bool:
    """Prose can have a layout's word alone, further down or among phrases. It hardly has two of them as cells."""
    if len(find_layout(header.names) or ()) > 1:
        return False
    has_phrase = header.delimiter != "\t" and any(len(name.split()) > 1 for name in header.names)
    return bool(header.line) or len(header.names) == 1 or has_phrase


def _first_line(text: str) -> str:
    return text.lstrip().partition("\n")[0]


def _looks_like_json(text: str) -> bool:
    """By its start or by most of its lines, so that a bad first line is reported and not learnt as prose."""
    opening, lines = re.compile(r'[\s\[]*\{\s*"'), [line for line in text.split("\n") if line.strip()]
    return bool(opening.match(text)) or 2 * sum(bool(opening.match(line)) for line in lines) > len(lines)


def _from_json(text: str, name: str) -> Iterator[Record]:
    values = list(json_values(text, name))
    for line, value in values:
        is_array = isinstance(value, list) and value and not is_conversation(value)
        if is_array and all(map(may_name_file, value)):
            raise InvalidArgument(f"{name} lists file names, such as {value[0]!r:.80}. Pass the files themselves")
        # A whole data set in one array. But of several arrays of strings, each is a table's row.
        if is_array and (len(values) == 1 or not any(isinstance(item, str) for item in value)):
            for number, item in enumerate(value, 1):
                yield record_of(f"{name}, item {number} of the array that starts on line {line}", item)
        else:
            yield record_of(f"{name}, line {line}", value)


def _find_header(text: str, delimiters: str) -> _Header | None:
    """The first line that names the columns of a layout. The delimiter is the one with which it does."""
    lines = text.split("\n", _TITLE_LINES)[:_TITLE_LINES]
    for number, line in enumerate(lines):
        for delimiter in delimiters:
            names = _names(line, delimiter)
            if layout := find_layout(names):
                # Below another row, a lone "text" is more likely a value than a column's name.
                is_below_row = any(sum(map(bool, _names(above, delimiter))) > 1 for above in lines[:number])
                return None if is_below_row and len(layout) == 1 else _Header(number, delimiter, names)
    return None


def _names(line: str, delimiter: str) -> list[str]:
    try:
        return list(map(field_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))))
    except csv.Error:  # a line of prose, too long for a cell
        return []


def _from_table(text: str, name: str, header: _Header) -> Iterator[Record]:
    columns = header.names
    if repeated := [column for column in columns if columns.count(column) > 1 and is_meaningful(column)]:
        raise InvalidArgument(f"{name} has more than one column named {repeated[0]!r}")
    for line, cells in _rows(text, name, header):
        if not any(map(str.strip, cells)) or [field_name(cell.lstrip("\ufeff")) for cell in cells] == columns:
            continue  # an empty row, or the header again where files were joined
        if any(map(str.strip, cells[len(columns) :])):
            raise InvalidArgument(
                f"{name}, line {line}: there are {len(cells)} cells for {len(columns)} columns. "
                f"Put double quotes around a cell that holds {header.delimiter!r}"
            )
        yield record_of(f"{name}, line {line}", {column: cell or None for column, cell in zip_longest(columns, cells)})


def _rows(text: str, name: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))  # a cell can hold a whole document
    lines = io.StringIO(text)
    *_, heading = islice(lines, header.line + 1)
    spaced = f"{header.delimiter} " in heading  # typed by hand, with a space after each delimiter
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    line = first = header.line + 2
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise InvalidArgument(
            f'{name}, line {line}: a quoted cell does not end properly ({error}). Inside one, write " as ""'
        ) from None


def _from_parquet(data: bytes, name: str) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise MissingExtra(
            f'{name} is Parquet, which needs pyarrow. In the clone, run: pip install ".[parquet]"'
        ) from None
    try:
        rows = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read().to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InvalidArgument(f"{name} is cut short, damaged or not Parquet: {error}") from None
    for number, row in enumerate(rows, 1):
        yield record_of(f"{name}, row {number}", row)
