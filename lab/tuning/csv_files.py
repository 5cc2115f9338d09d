"""Training records from CSV and TSV. The `csv` module parses them, in the dialect that the header row is written in."""

import csv
import io
from collections.abc import Iterator
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from ...errors import InvalidArgument
from .records import Record, field_name, find_layout, is_meaningful, record_of

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 10  # a title, or Excel's "sep=;", may stand above the header


class Table(NamedTuple):
    columns: list[str]
    delimiter: str
    skips_spaces: bool  # whether a space follows each delimiter, as in a table that was typed by hand
    body: str  # the text below the header
    first_line: int  # of the body, counted from 1


def find_table(text: str, is_tsv: bool = False) -> Table | None:
    """The header is the first line that names the fields of a record layout. That also settles the delimiter."""
    lines = text.split("\n", _MAX_HEADER_LINE)
    delimiters = "\t" + _DELIMITERS if is_tsv else _DELIMITERS
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        for delimiter in delimiters:
            columns = _column_names(line, delimiter)
            layout = find_layout(columns)
            if layout is None:
                continue
            if len(layout) == 1 and any(_is_row(above, delimiter) for above in lines[:index]):
                return None  # below another row, a lone "text" is a value and not a column's name
            body = "\n".join(lines[index + 1 :])
            return Table(columns, delimiter, f"{delimiter} " in line, body, first_line=index + 2)
    return None


def is_prose(table: Table) -> bool:
    """For a file whose name does not tell. A sentence can list "text", but then the lines below it are not rows."""
    if len(find_layout(table.columns) or ()) > 1:
        return False
    if len(table.columns) == 1:
        return True
    has_phrases = table.delimiter != "\t" and any(len(column.split()) > 1 for column in table.columns)
    has_title = table.first_line > 2
    if not has_phrases and not has_title:
        return False  # so that a table with bad rows is reported
    widths = [len(cells) for cells in _reader(table, strict=False) if cells]
    return 2 * widths.count(len(table.columns)) <= len(widths)


def table_records(table: Table, name: str) -> Iterator[Record]:
    columns = table.columns
    for column in columns:
        if columns.count(column) > 1 and is_meaningful(column):
            raise InvalidArgument(f"{name} has more than one column named {column!r}")
    for line, cells in _numbered_rows(table, name):
        if _are_blank(cells):
            continue
        if [field_name(cell.lstrip("\ufeff")) for cell in cells] == columns:
            continue  # the header again, where files were joined
        if not _are_blank(cells[len(columns) :]):
            raise InvalidArgument(
                f"{name}, line {line}: there are {len(cells)} cells for {len(columns)} columns. "
                f"Put double quotes around a cell that holds {table.delimiter!r}"
            )
        yield record_of(f"{name}, line {line}", {column: cell or None for column, cell in zip_longest(columns, cells)})


def _numbered_rows(table: Table, name: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line on which it starts."""
    reader = _reader(table, strict=True)
    line = table.first_line
    try:
        for cells in reader:
            yield line, cells
            line = table.first_line + reader.line_num
    except csv.Error as error:
        raise InvalidArgument(
            f'{name}, line {line}: a quoted cell does not end properly ({error}). Inside one, write " as ""'
        ) from None


def _reader(table: Table, strict: bool) -> "Reader":
    longest_cell = min(len(table.body), 2**31 - 1)  # a cell can hold a whole document
    csv.field_size_limit(max(csv.field_size_limit(), longest_cell))
    lines = io.StringIO(table.body)
    return csv.reader(lines, delimiter=table.delimiter, skipinitialspace=table.skips_spaces, strict=strict)


def _column_names(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a line of prose, too long for a cell
        return []
    return [field_name(cell) for cell in cells]


def _is_row(line: str, delimiter: str) -> bool:
    """A title fills only one cell."""
    filled = [cell for cell in _column_names(line, delimiter) if cell]
    return len(filled) > 1


def _are_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)
