"""Finds a whole earlier download in huggingface_hub's cache, without asking the hub."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from ...errors import BadCheckpoint, ModelNotFound
from ..hf.shards import INDEX, WEIGHTS, read_index, text_shards
from ..hf.tokenizer import TOKENIZER_FILES
from .choice import choose_gguf, is_folder_model, quant_rank
from .names import HubName

_COMMIT = re.compile(r"[0-9a-f]{7,40}")


def cached_model(name: HubName) -> Path | None:
    """The GGUF file or folder that the name gave last time, or else would choose among those downloaded.

    Of equals, it is the latest.
    """
    last_commit = last_path = None
    with suppress(OSError, ValueError):
        last_commit, _, last_path = note_path(name).read_text(encoding="utf-8").partition("/")
    preferences = {}
    for snapshot in _snapshots(name, last_commit):
        with suppress(ModelNotFound, BadCheckpoint):
            model = _whole_model(name, snapshot / name.folder)
            preferences[model] = last_path is None or model != snapshot / last_path, _preference(model)
    return min(preferences, key=preferences.__getitem__, default=None)


def remember(name: HubName, model: Path) -> None:
    """Notes what the name gave, which huggingface_hub does not. Its cache may be read-only."""
    with suppress(OSError, ValueError):
        place = model.relative_to(_root(name) / "snapshots").as_posix()
        note_path(name).parent.mkdir(exist_ok=True)
        note_path(name).write_text(place, encoding="utf-8")


def address(name: HubName, model: Path) -> str:
    """Of the folder of that name, at the commit that a downloaded model is from."""
    commit = model.relative_to(_root(name) / "snapshots").parts[0]
    return f"hf://{name.repo}/tree/{commit}/{name.folder}"


def _root(name: HubName) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{name.repo.replace('/', '--')}"


def own_folder(name: HubName) -> Path:
    """Within the repository's cache, so that deleting that deletes this too."""
    return _root(name) / ".gemma3n"


def note_path(name: HubName, about: str = "") -> Path:
    asked = f"{name.revision or 'main'}:{name.folder}:{name.quant}{about}"
    return own_folder(name) / hashlib.sha256(asked.encode()).hexdigest()[:16]


def _snapshots(name: HubName, last_commit: str | None) -> list[Path]:
    """Those that may be the revision's, latest first.

    The cache moves a branch to a new commit before it has any file of it, and does not record where the branch was. So
    a branch may have been at any snapshot that no other branch or tag is at, and at the one that we noted.
    """
    root, revision = _root(name), name.revision or "main"
    snapshots = sorted(root.glob("snapshots/*"), key=lambda path: path.stat().st_mtime, reverse=True)
    if _COMMIT.fullmatch(revision) and (pinned := [path for path in snapshots if path.name.startswith(revision)]):
        return pinned
    commits = {ref: ref.read_text().strip() for ref in root.glob("refs/**/*") if ref.is_file()}
    if (current := commits.get(root / "refs" / revision)) is None:
        return []
    of_others = set(commits.values()) - {last_commit}
    return [root / "snapshots" / current, *(path for path in snapshots if path.name not in of_others)]


def _whole_model(name: HubName, folder: Path) -> Path:
    """A file appears in a snapshot only once it is complete, and we fetch the weights last."""
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    if not is_folder_model(name, files):
        return folder / choose_gguf(name, files)[0]
    if WEIGHTS not in files:
        text_shards(name, files, read_index(folder / INDEX) if INDEX in files else {})  # raises if one is missing
    return folder


def _preference(model: Path) -> tuple[bool, int]:
    if model.is_file():
        return True, quant_rank(model.name)
    return False, not any((model / file).exists() for file in TOKENIZER_FILES)  # other programs fetch weights alone
