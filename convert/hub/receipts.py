"""Receipts for the files that we fetched. huggingface_hub's cache is shared, and does not record who fetched what."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from .layout import own_folder, repo_folder, short_hash


@dataclass(frozen=True)
class Receipt:
    """The record of one fetched file. It is written first, so that a killed download's leftovers are known as ours."""

    repo: str
    commit: str
    file: str  # its path in the repository
    etag: str  # the name of its blob
    modified: int | None = None  # the time of the snapshot's entry, in nanoseconds, once the download has ended

    @property
    def path(self) -> Path:
        return own_folder(self.repo) / f"{short_hash(f'{self.commit}/{self.file}')}.receipt"

    @property
    def entry(self) -> Path:
        return repo_folder(self.repo) / "snapshots" / self.commit / self.file

    @property
    def is_pending(self) -> bool:
        return self.modified is None

    def covers_entry(self) -> bool:
        """Whether the entry is still the one that we fetched. Another program may have fetched it again since."""
        return self.entry.exists() and self.entry.lstat().st_mtime_ns == self.modified

    def write(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(asdict(self)), encoding="utf-8")

    def complete(self) -> None:
        replace(self, modified=self.entry.lstat().st_mtime_ns).write()

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)


def receipts(repo: str) -> list[Receipt]:
    """Skips a damaged receipt. Its file then counts as another program's, so it is not removed without asking."""
    found = []
    for path in sorted(own_folder(repo).glob("*.receipt")):
        with suppress(OSError, ValueError, TypeError):
            found.append(Receipt(**json.loads(path.read_bytes()) | {"repo": repo}))
    return found
