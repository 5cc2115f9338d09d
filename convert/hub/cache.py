"""Finds a whole earlier download in huggingface_hub's cache, without asking the hub."""

import re
import sys
from contextlib import suppress
from pathlib import Path

from ...errors import BadCheckpoint, ModelNotFound
from ..fields import Fields
from ..hf.config import read_config
from ..hf.read import CONFIG
from ..hf.sentence_transformers import MODULES
from ..hf.shards import INDEX, WEIGHTS, read_index, text_shards
from ..hf.tokenizer import TOKENIZER_FILES
from .choice import choose_gguf, is_folder_model, quant_rank
from .layout import entries, own_folder, repo_folder, short_hash
from .names import HubName

_COMMIT = re.compile(r"[0-9a-f]{7,40}")


def cached_model(name: HubName) -> Path | None:
    """The GGUF file or folder that this name gave last time, or else the best one among those downloaded.

    A tie goes to the latest commit.
    """
    snapshots = repo_folder(name.repo) / "snapshots"
    last_place = _read_note(note_path(name))  # COMMIT/PATH
    loaded_commits = {last_place.partition("/")[0], *_read_note(_history_path(name)).split()}
    models = []
    for commit in _commits(name, loaded_commits):
        with suppress(ModelNotFound, BadCheckpoint):
            model = _whole_model(name, snapshots / commit / name.folder)
            if commit in loaded_commits or not _may_lack_pooling_config(name, commit, model):
                models.append(model)
    if snapshots / last_place in models:
        return snapshots / last_place
    return min(models, key=_preference, default=None)


def remember(name: HubName, model: Path) -> None:
    """Notes what the name gave, and where its branch was. The cache may be read-only."""
    revision = name.revision or "main"
    commit = _commit_of(name, model)
    with suppress(OSError):
        own_folder(name.repo).mkdir(exist_ok=True)
        place = model.relative_to(repo_folder(name.repo) / "snapshots")
        note_path(name).write_text(place.as_posix(), encoding="utf-8")
        if commit not in _read_note(_history_path(name)):
            with _history_path(name).open("a", encoding="utf-8") as history:
                history.write(f"{commit}\n")
        # huggingface_hub writes no ref for a download by commit. Other programs need one to find the files offline.
        ref = repo_folder(name.repo) / "refs" / revision
        earlier = _read_note(ref)
        if commit not in (revision, earlier):
            if earlier:
                with _earlier_refs_path(name.repo, revision).open("a", encoding="utf-8") as notes:
                    notes.write(f"{earlier}\n")
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit, encoding="utf-8")


def restore_refs(repo: str) -> None:
    """After a removal, moves a ref that we advanced back to a commit that still has files.

    Other programs find their downloads offline only through the ref.
    """
    root = repo_folder(repo)
    filled = {path.relative_to(root).parts[1] for paths in entries(repo).values() for path in paths}
    for ref in filter(Path.is_file, (root / "refs").rglob("*")):
        revision = ref.relative_to(root / "refs").as_posix()
        earlier = [commit for commit in _read_note(_earlier_refs_path(repo, revision)).split() if commit in filled]
        if earlier and _read_note(ref) not in filled:
            ref.write_text(earlier[-1], encoding="utf-8")


def address(name: HubName, model: Path) -> str:
    """The hf:// URL of the name's folder, at the commit of a downloaded model."""
    return f"hf://{name.repo}/tree/{_commit_of(name, model)}/{name.folder}"


def note_path(name: HubName, about: str = "") -> Path:
    asked = f"{name.revision or 'main'}:{name.folder}:{name.quant}{about}"
    return own_folder(name.repo) / short_hash(asked)


def _history_path(name: HubName) -> Path:
    """The commits that we have loaded as this revision. A ref holds only the latest."""
    return own_folder(name.repo) / f"{short_hash(name.revision or 'main')}.commits"


def _earlier_refs_path(repo: str, revision: str) -> Path:
    """The commits that the ref held before we moved it, oldest first."""
    return own_folder(repo) / f"{short_hash(revision)}.earlier"


def _read_note(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except (OSError, ValueError):
        return ""


def _commit_of(name: HubName, model: Path) -> str:
    return model.relative_to(repo_folder(name.repo) / "snapshots").parts[0]


def _commits(name: HubName, loaded_commits: set[str]) -> list[str]:
    """The downloaded commits that the revision is known to have been at, latest first."""
    root = repo_folder(name.repo)
    revision = name.revision or "main"
    snapshots = sorted(root.glob("snapshots/*"), key=lambda path: path.stat().st_mtime, reverse=True)
    downloaded = [snapshot.name for snapshot in snapshots]
    pinned = [commit for commit in downloaded if commit.startswith(revision)]
    if pinned and _COMMIT.fullmatch(revision):
        return pinned
    current = _read_note(root / "refs" / revision)
    known = [commit for commit in downloaded if commit == current or commit in loaded_commits]
    return sorted(known, key=lambda commit: commit != current)


def _whole_model(name: HubName, folder: Path) -> Path:
    """A file appears in a snapshot only once it is complete, and we fetch the weights last."""
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    if not is_folder_model(name, files):
        return folder / choose_gguf(name, files)[0]
    if WEIGHTS not in files:
        text_shards(name, files, read_index(folder / INDEX) if INDEX in files else {})  # raises if one is missing
    return folder


def _may_lack_pooling_config(name: HubName, commit: str, model: Path) -> bool:
    """transformers fetches an embedder without the files that say how to pool, and the vectors would be wrong."""
    known_absent = repo_folder(name.repo) / ".no_exist" / commit / name.folder / MODULES
    if model.is_file() or (model / MODULES).exists() or known_absent.exists():
        return False
    return read_config(Fields.from_json(model / CONFIG), tensor_count=sys.maxsize).is_embedder


def _preference(model: Path) -> tuple[bool, int]:
    """A sort key: folders with a tokenizer come first, then other folders, then GGUF files by their type."""
    if model.is_file():
        return True, quant_rank(model.name)
    return False, not any((model / file).exists() for file in TOKENIZER_FILES)  # other programs fetch weights alone
