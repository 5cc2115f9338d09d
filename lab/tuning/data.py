"""Training data as a user gives it: files, a table, or a list of records."""

import io
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ...errors import InvalidArgument
from .data_files import read_file
from .file_names import may_name_file, surely_names_file
from .records import Record, record_of

Data = str | os.PathLike[str] | Iterable[Any]


def read_records(data: Data) -> list[Record]:
    if isinstance(data, str):
        return read_file(data)
    items = [data] if isinstance(data, os.PathLike) else _items(data)
    if not items:
        raise InvalidArgument("the data is empty")
    if _are_files(items):
        records = []
        for path in items:
            records += read_file(path.strip() if isinstance(path, str) else path)  # the lines of a listing end in "\n"
        return records
    return [item if isinstance(item, Record) else record_of(f"record {i}", item) for i, item in enumerate(items)]


def _items(data: Any) -> list[Any]:
    """The items of a list, or the rows of a table. Iterating over a table would give its columns, or their names."""
    if isinstance(data, Mapping):
        if data and all(hasattr(split, "column_names") for split in data.values()):
            raise InvalidArgument(f"the data has the splits {list(data)}; pass one, as in data[{next(iter(data))!r}]")
        raise InvalidArgument(f"the data must be a path or a list of records, not a dict of {list(data)!r:.80}")
    if isinstance(data, io.IOBase):
        raise InvalidArgument("the data is an open file; pass its path")
    if not hasattr(type(data), "columns"):
        if isinstance(data, Iterable) and not isinstance(data, bytes):
            return list(data)
        raise InvalidArgument(f"the data must be a path or a list of records, not {data!r:.80}")
    if hasattr(data, "to_pylist"):  # Arrow
        return data.to_pylist()
    if hasattr(data, "to_dicts"):  # Polars
        return data.to_dicts()
    if hasattr(data, "to_dict"):  # pandas
        return data.to_dict("records")
    raise InvalidArgument(f"cannot read the rows of this {type(data).__name__}; turn it into a pandas DataFrame")


def _are_files(items: list[Any]) -> bool:
    """Whether a list names files. Strings can also be the texts themselves."""
    others = [item for item in items if not may_name_file(item)]
    if not others:
        return True
    name = next(filter(surely_names_file, items), None)
    if name is not None:
        raise InvalidArgument(
            f"the data has the file name {str(name)!r:.80} beside {others[0]!r:.60}, which names no file. "
            'Give only files or only records; a text that looks like a file name goes in {"text": ...}'
        )
    return False
