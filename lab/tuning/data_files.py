"""Training records from a file: JSON Lines, CSV or TSV, Parquet, or plain text."""

import os
import re
from collections.abc import Iterable, Iterator

from ...errors import InvalidArgument, MissingExtra
from ...files.json_lines import json_values
from ...files.reading import decode_text, read_bytes, user_path
from .csv_files import find_table, is_prose, table_records
from .file_names import JSON_SUFFIXES, OTHER_SUFFIXES, PACKED_SUFFIXES, TABLE_SUFFIXES, may_name_file
from .records import LAYOUTS, Record, is_conversation, record_of

_PARQUET_MAGIC = b"PAR1"  # at both ends of the file
_JSON_OBJECT_START = re.compile(r'[\s\[]*\{\s*"')


def read_file(path: str | os.PathLike[str]) -> list[Record]:
    records = list(_records(read_bytes(path), str(path), user_path(path).suffix.lower()))
    if not records:
        raise InvalidArgument(f"{path} is empty")
    return records


def _records(data: bytes, name: str, suffix: str) -> Iterable[Record]:
    """The suffix names the format. Failing that, the contents do: a pipe has no suffix, and Excel saves TSV as .txt."""
    if suffix == ".parquet" or (data.startswith(_PARQUET_MAGIC) and data.endswith(_PARQUET_MAGIC)):
        return _from_parquet(data, name)
    if suffix in PACKED_SUFFIXES:
        raise InvalidArgument(f"{name} is a {suffix} archive; unpack it first")
    if suffix in OTHER_SUFFIXES:
        raise InvalidArgument(f"{name}: {suffix} files are not read; save it as CSV, JSON Lines, Parquet or plain text")
    text = decode_text(data, name)
    if not text.strip():
        return []
    if suffix in JSON_SUFFIXES or _looks_like_json(text):
        return _from_json(text, name)

    table = find_table(text, is_tsv=suffix == ".tsv")
    if suffix in TABLE_SUFFIXES:
        if table is None:
            first_line = text.lstrip().partition("\n")[0]
            raise InvalidArgument(f"{name} needs a header row: {LAYOUTS}, but it starts with {first_line!r:.100}")
        return table_records(table, name)
    if table is not None and not is_prose(table):
        return table_records(table, name)

    text = re.sub(r"\A\s*\n", "", text.rstrip())  # blank lines at the ends come from the editor, not the author
    return [Record(name, text + "\n", complete=False)]


def _looks_like_json(text: str) -> bool:
    """By its start or by most of its lines, so that a bad first line is reported and not learnt as prose."""
    if _JSON_OBJECT_START.match(text):
        return True
    lines = [line for line in text.split("\n") if line.strip()]
    objects = [line for line in lines if _JSON_OBJECT_START.match(line)]
    return 2 * len(objects) > len(lines)


def _from_json(text: str, name: str) -> Iterator[Record]:
    values = list(json_values(text, name))
    for line, value in values:
        is_array = isinstance(value, list) and value and not is_conversation(value)
        if is_array and all(map(may_name_file, value)):
            raise InvalidArgument(f"{name} lists file names, such as {value[0]!r:.80}. Pass the files themselves")
        # An array holds a whole data set. But several arrays of strings are a table's rows, which `record_of` refuses.
        if is_array and (len(values) == 1 or not any(isinstance(item, str) for item in value)):
            for number, item in enumerate(value, 1):
                yield record_of(f"{name}, item {number} of the array that starts on line {line}", item)
        else:
            yield record_of(f"{name}, line {line}", value)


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
