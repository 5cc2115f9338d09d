"""The layout of huggingface_hub's cache.

models--OWNER--NAME/
    refs/BRANCH                   the commit that the branch was last seen at
    snapshots/COMMIT/FILE         an entry: a link to its blob, or the file itself where there are no links
    blobs/ETAG                    a blob: the file, or a link into the store that all repositories share
    blobs/ETAG.RANDOM.incomplete  a part: a download that is under way, or that was killed
    .gemma3n/                     our notes and receipts, and folders with the towers that we fetched
"""

import hashlib
from pathlib import Path


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def cached_repos() -> list[str]:
    folders = sorted(cache_folder().glob("models--*--*"))
    return [folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders]


def repo_folder(repo: str) -> Path:
    return cache_folder() / f"models--{repo.replace('/', '--')}"


def own_folder(repo: str) -> Path:
    """Within the repository's folder, so that deleting that deletes this too."""
    return repo_folder(repo) / ".gemma3n"


def entries(repo: str) -> dict[str, list[Path]]:
    """The downloaded files by their paths in the repository, in every snapshot that has them."""
    found: dict[str, list[Path]] = {}
    for snapshot in repo_folder(repo).glob("snapshots/*"):
        for path in filter(Path.is_file, snapshot.rglob("*")):
            found.setdefault(path.relative_to(snapshot).as_posix(), []).append(path)
    return found


def parts(repo: str) -> dict[str, list[Path]]:
    """The unfinished downloads, by the etag of their file."""
    found: dict[str, list[Path]] = {}
    for path in sorted(repo_folder(repo).glob("blobs/*.incomplete")):
        etag = path.name.partition(".")[0]
        found.setdefault(etag, []).append(path)
    return found


def tower_files(repo: str) -> list[Path]:
    return [path for path in own_folder(repo).glob("*/**/*") if path.is_file()]


def lock_path(repo: str, etag: str) -> Path:
    """huggingface_hub holds this lock while it downloads the blob."""
    return cache_folder() / ".locks" / repo_folder(repo).name / f"{etag}.lock"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
