"""Removes a download from huggingface_hub's cache. What other programs fetched goes only if the user agrees."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from ...errors import InvalidArgument, ModelNotFound
from ...files.writing import explaining_write
from ..ollama.store import has_model
from .cache import restore_refs
from .choice import gguf_models, matching
from .downloads import unfinished
from .layout import cache_folder, entries, own_folder, parts, repo_folder, tower_files
from .names import HubName, parse_hub_name
from .receipts import receipts
from .resume import while_idle
from .short_names import full_name

_HUB_FOLDERS = ("blobs", "snapshots", "refs", "trees", ".no_exist")


class Removal(NamedTuple):
    freed: int | None  # bytes, or None if nothing was removed
    kept: list[Path]  # files under that name, which we have no receipt for


def remove_download(given: str, confirm: Callable[[list[Path]], bool]) -> Removal:
    """Removes one GGUF model, or else all of a repository.

    confirm: is given the files that we have no receipt for, if there are any, and says whether to remove them too.
    """
    name = _checked_name(given)
    named = _model_files(given, name) if name.quant else _repo_files(name.repo)
    foreign = sorted(named - _own_files(name.repo))
    kept = foreign if foreign and not confirm(foreign) else []
    unwanted = named - set(kept)
    if kept and not unwanted:
        return Removal(None, kept)
    with explaining_write(repo_folder(name.repo)), ExitStack() as locks:
        for etag, paths in parts(name.repo).items():
            if unwanted.intersection(paths):
                locks.enter_context(while_idle(name.repo, etag))
        return Removal(_delete(name.repo, unwanted), kept)


def _checked_name(given: str) -> HubName:
    if has_model(given):
        raise InvalidArgument(f"{given} is Ollama's. To remove it, run: ollama rm {given}")
    name = parse_hub_name(full_name(given))
    if name is None or name.revision or (name.folder and not name.quant):
        raise InvalidArgument(f"{given} is not a name as `gemma3n list` shows them. Files of your own are not removed")
    if not repo_folder(name.repo).is_dir():
        raise ModelNotFound(f"{given} has not been downloaded. See `gemma3n list`")
    return name


def _model_files(given: str, name: HubName) -> set[Path]:
    """The entries and parts of one GGUF model."""
    whole = entries(name.repo)
    begun = unfinished(name.repo)
    models = gguf_models({*whole, *begun})
    stems = matching(f"{name.folder}{name.quant}", models)
    if len(stems) != 1:
        problem = "names several downloads" if stems else "has not been downloaded"
        raise ModelNotFound(f"{given} {problem}. See `gemma3n list`")
    return {path for file in models[stems[0]] for path in whole.get(file, []) + begun.get(file, [])}


def _repo_files(repo: str) -> set[Path]:
    """Its entries, its towers, and the parts and blobs that no entry links to."""
    linked = _all_entries(repo)
    unlinked = set(repo_folder(repo).glob("blobs/*")) - _blobs_of(repo, linked)
    return linked | unlinked | set(tower_files(repo))


def _own_files(repo: str) -> set[Path]:
    fetched = {receipt.entry for receipt in receipts(repo) if receipt.covers_entry()}
    begun = {part for paths in unfinished(repo).values() for part in paths}
    return fetched | begun | set(tower_files(repo))


def _all_entries(repo: str) -> set[Path]:
    return {path for paths in entries(repo).values() for path in paths}


def _blobs_of(repo: str, paths: set[Path]) -> set[Path]:
    """Follows one link only, because a blob may itself be a link into the shared store."""
    blobs = repo_folder(repo) / "blobs"
    targets = (path.parent / os.readlink(path) for path in paths if path.is_symlink())
    return {blobs / target.name for target in targets if target.parent.resolve() == blobs.resolve()}


def _delete(repo: str, unwanted: set[Path]) -> int:
    """Returns the bytes freed. A blob stays for as long as another entry, or another repository, links to it."""
    from huggingface_hub import DeleteCacheStrategy

    root = repo_folder(repo)
    sizes = {path.resolve(): path.stat().st_size for path in root.rglob("*") if path.is_file()}
    blobs = _blobs_of(repo, unwanted) | {path for path in unwanted if path.parent == root / "blobs"}
    blobs -= _blobs_of(repo, _all_entries(repo) - unwanted)
    none: frozenset[Path] = frozenset()
    DeleteCacheStrategy(  # which also frees the shared store, under that store's own locks
        expected_freed_size=0,
        files=frozenset(unwanted - blobs),
        blobs=frozenset(blobs),
        refs=none,
        repos=none,
        snapshots=none,
        cache_dir=cache_folder(),
    ).execute()
    for blob in blobs:
        blob.unlink(missing_ok=True)  # raises where huggingface_hub only logged that it could not delete it
    for receipt in receipts(repo):
        if not receipt.covers_entry() and receipt.etag not in parts(repo):
            receipt.discard()
    if _repo_files(repo):
        restore_refs(repo)
    else:
        _remove_bookkeeping(repo)
    return sum(size for path, size in sizes.items() if not path.exists())


def _remove_bookkeeping(repo: str) -> None:
    """For a repository without downloads. Its folder goes too, unless someone has put a file of their own there."""
    root = repo_folder(repo)
    for folder in [own_folder(repo), *(root / name for name in _HUB_FOLDERS)]:
        if folder.is_dir():
            shutil.rmtree(folder)
    if not any(root.iterdir()):
        root.rmdir()
