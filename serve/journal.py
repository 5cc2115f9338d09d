"""A batch job's output file. It holds results in the input's order, so it is its own record of progress."""

import json
import os
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..errors import InvalidArgument, NumericalError
from ..files.writing import explaining_write, sole_writer
from .records import VERSION, Line

_START = b'{"line": '
_SYNC_SECONDS = 1
_LONGEST_VALUE = 40  # characters of an option's JSON. Every line repeats it, so a longer one is stored as a checksum


class Journal:
    def __init__(self, path: Path, file: BinaryIO, options: Mapping[str, object]) -> None:
        """options: those of the whole job that decide its results. None stands for the default."""
        self._path = path
        self._file = file
        self._synced = time.monotonic()
        self._options = {name: _as_recorded(value) for name, value in options.items() if value is not None}
        self.without_options = 0  # results that do not record their options, which therefore cannot be compared
        self.results = self.errors = self.numerical_errors = 0
        self.first_error: str | None = None
        self.weights: dict[int, str | None] = {}  # by format version: a resumed file may have lines of both

    def resume(self, lines: Iterator[Line], model: str) -> None:
        """Takes from `lines` those that have their result, and removes a last result that a kill cut short."""
        self._file.seek(0)
        intact_bytes = 0
        for written in self._file:
            # After a crash, the file system may leave NUL bytes in place of the unwritten part.
            starts_like_result = _START.startswith(written[: len(_START)].rstrip(b"\0"))
            if starts_like_result and not written.endswith(b"\n"):
                self._file.truncate(intact_bytes)
                break
            self._check(written, next(lines, None), model)
            intact_bytes += len(written)
        self._file.seek(0, os.SEEK_END)

    def add(self, answer: str) -> None:
        result = json.loads(answer) | {"options": self._options}
        self._count(result)
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def check_weights(self, version: int, weights: str | None) -> None:
        if self.weights.setdefault(version, weights) != weights:
            raise self._refusal(
                "its results are from other weights or adapters, or another chat template or model setting"
            )

    def _count(self, result: dict) -> None:
        self.check_weights(result.get("version", 1), result.get("weights"))
        self.results += 1
        if "error" in result:
            self.errors += 1
        if result.get("error_type") == NumericalError.__name__:
            self.numerical_errors += 1
        self.first_error = self.first_error or result.get("error")

    def _check(self, written: bytes, line: Line | None, model: str) -> None:
        try:
            result = json.loads(written)
            origin = (result["line"], result["checksum"])
            author = result["model"]
        except (ValueError, TypeError, KeyError, RecursionError):
            if not self.results:  # someone's own file, perhaps the input: no advice to delete it
                raise InvalidArgument(
                    f"{self._path} exists, and is not a batch job's result. Name the input first, then a new output"
                ) from None
            raise self._refusal(f"its line {self.results + 1} is not a batch job's result") from None
        version = result.get("version", 1)
        if version not in (1, VERSION):
            raise InvalidArgument(f"{self._path} has format version {version}, newer than {VERSION}. Upgrade gemma3n")
        if line is None or origin != (line.number, line.checksum):
            raise self._refusal(f"its result for line {origin[0]} was made from another input")
        if author != model:
            raise self._refusal(f"its results are from the model {author}, not {model}")
        if not written.endswith(b"\n"):
            raise self._refusal("its last line has no end")
        self._check_options(result.get("options"))
        self._count(result)

    def _check_options(self, recorded: object) -> None:
        if not isinstance(recorded, dict):
            self.without_options += 1
            return
        changes = [
            f"{name} was {recorded.get(name, 'not set')} and is now {self._options.get(name, 'not set')}"
            for name in sorted(recorded.keys() | self._options.keys())
            if recorded.get(name) != self._options.get(name)
        ]
        if changes:
            raise self._refusal(f"its results were made with other options: {'; '.join(changes)}")

    def _refusal(self, reason: str) -> InvalidArgument:
        return InvalidArgument(f"cannot resume {self._path}: {reason}. Name another output file, or delete this one")


def _as_recorded(value: object) -> object:
    text = json.dumps(value, sort_keys=True)
    if len(text) > _LONGEST_VALUE or "Infinity" in text:  # which is not JSON
        return f"crc32:{zlib.crc32(text.encode()):08x}"
    return json.loads(text)


@contextmanager
def open_journal(path: Path, options: Mapping[str, object]) -> Iterator[Journal]:
    target = path.resolve()
    with sole_writer(path, "batch job"), explaining_write(path):
        is_new = not target.exists()
        try:
            with target.open("a+b") as file:
                journal = Journal(path, file, options)
                yield journal
                journal.sync()
        except BaseException:
            if is_new and target.exists() and not target.stat().st_size:
                target.unlink()
            raise
