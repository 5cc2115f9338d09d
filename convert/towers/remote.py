"""Downloads a tower from the Hugging Face hub. Only its own tensors are fetched, into the hub's cache."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from ...errors import DownloadFailed, ModelNotFound
from ..gguf.file import GGUFFile
from ..hf.read import CONFIG
from ..hf.shards import INDEX
from ..hub.cache import note_path
from ..hub.choice import is_folder_model
from ..hub.download import Listing, download, remote_files
from ..hub.layout import own_folder
from ..hub.names import HubName
from ..hub.ranges import Excerpt, RemoteFile, fetch_excerpts, gguf_excerpt, safetensors_excerpt
from .checkpoint import TowerCheckpoint
from .folder import PREPROCESSOR, PROCESSOR, has_section, own_names, read_tower, weight_files
from .projector import choose_projector, has_tower, own_tensors, read_projector

_log = logging.getLogger("gemma3n.hub")


def fetch_tower(name: HubName, kind: str, beside: str = "") -> TowerCheckpoint | None:
    """beside: the name of the model's GGUF, if that is in the same repository."""
    note = note_path(name, f"{kind} {beside}")
    earlier = _noted(note)
    try:
        paths = _fetch_latest(remote_files(name, patient=earlier is None), kind, beside)
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps(list(map(str, paths))), encoding="utf-8")
    except (DownloadFailed, ModelNotFound) as error:
        if earlier is None:
            raise
        paths = earlier
        if paths:
            _log.warning("Using the earlier download of the %s tower (%s)", kind, error)
    if not paths:
        return None
    if paths[0].is_dir():
        return read_tower(paths[0], paths[1:], kind)
    return read_projector(paths[0], kind)


def _noted(note: Path) -> list[Path] | None:
    """The paths of the last download, if they all still exist."""
    with suppress(OSError, ValueError):
        paths = list(map(Path, json.loads(note.read_text(encoding="utf-8"))))
        return paths if all(path.exists() for path in paths) else None
    return None


def _fetch_latest(listing: Listing, kind: str, beside: str) -> list[Path]:
    """The local paths: one projector, or a folder of settings followed by safetensors files, or none."""
    name = listing.name
    listed = list(listing.sizes)
    projector = _projector(name, listed, beside)
    files = [projector] if projector else []
    folder = None
    if is_folder_model(name, listed) and not (beside and projector):
        settings = [CONFIG, *(file for file in (INDEX, PROCESSOR, PREPROCESSOR) if file in listed)]
        folder = download(listing, settings).parent
        index = folder / INDEX if INDEX in listed else None
        files = weight_files(listed, index, kind) if has_section(folder, kind) else []
    paths = []
    excerpts = {}
    for file in files:
        if file not in listed:
            raise ModelNotFound(f"{name} lacks {file}, which holds a part of the {kind} tower")
        path = listing.local(file)
        if not path.exists():
            path = own_folder(name.repo) / listing.versions[file] / kind / name.folder / file
        if not path.exists():
            excerpts[path] = _excerpt(listing.remote(file), kind)
        paths.append(path)
    fetch_excerpts(f"the {kind} tower of {name}", excerpts)
    return [folder, *paths] if folder else paths


def _projector(name: HubName, files: list[str], beside: str) -> str | None:
    projectors = [file for file in files if "mmproj" in file.lower() and file.endswith(".gguf") and ".." not in file]
    named = [file for file in projectors if name.quant and name.quant.lower() in file.lower()]
    return choose_projector(beside, named or projectors)


def _excerpt(source: RemoteFile, kind: str) -> Excerpt:
    def tensors_of(file: GGUFFile) -> list[str]:
        return own_tensors(file, kind) if has_tower(file, kind) else []

    if source.file.endswith(".gguf"):
        return gguf_excerpt(source, tensors_of)
    return safetensors_excerpt(source, lambda names: own_names(names, kind))
