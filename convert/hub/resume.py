"""Resumes a download that was killed. huggingface_hub would start again, and leave the part on the disk for ever."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...errors import FileAccessError
from .layout import lock_path, parts, repo_folder
from .ranges import NoRanges, RemoteFile, progress_bar
from .receipts import Receipt, receipts

_SHA256 = re.compile(r"[0-9a-f]{64}")  # the etag of a large file is the hash of its contents
_LOCK_PATIENCE = 0.2  # seconds


@contextmanager
def while_idle(repo: str, etag: str) -> Iterator[None]:
    """Keeps huggingface_hub from downloading the blob, and raises if it is doing that now."""
    from filelock import Timeout
    from huggingface_hub.utils import WeakFileLock

    lock = lock_path(repo, etag)
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        with WeakFileLock(lock, timeout=_LOCK_PATIENCE):
            yield
    except Timeout:
        raise DownloadUnderWay(f"a file of {repo} is being downloaded. Stop that, or wait for its end") from None


class DownloadUnderWay(FileAccessError):
    """Another process or thread holds the blob's lock."""


def resume(source: RemoteFile, etag: str) -> None:
    """Completes the longest part of this file into its blob, if there is one, and deletes its other parts."""
    repo = source.name.repo
    if etag not in parts(repo):
        return
    with suppress(DownloadUnderWay), while_idle(repo, etag):
        blob = repo_folder(repo) / "blobs" / etag
        found = parts(repo).get(etag, [])
        if found and _SHA256.fullmatch(etag) and not blob.exists():
            longest = max(found, key=lambda part: part.stat().st_size)
            with suppress(NoRanges):
                _append_rest(longest, source)
            if _sha256(longest) == etag:  # a part may have holes, as after a power cut
                longest.replace(blob)
        for part in found:
            part.unlink(missing_ok=True)


def drop_superseded(current: Receipt) -> None:
    """Deletes what we had fetched of other versions of this file before a download was killed."""
    for earlier in receipts(current.repo):
        if earlier.is_pending and earlier.file == current.file and earlier.etag != current.etag:
            with suppress(DownloadUnderWay), while_idle(earlier.repo, earlier.etag):
                for part in parts(earlier.repo).get(earlier.etag, []):
                    part.unlink(missing_ok=True)
                earlier.discard()


def _append_rest(part: Path, source: RemoteFile) -> None:
    rest = range(part.stat().st_size, source.size)
    with part.open("ab") as file, progress_bar(len(rest)) as advance:
        source.copy(rest, lambda data: advance(file.write(data)))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
