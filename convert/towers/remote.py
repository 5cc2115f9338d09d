"""A tower from the Hugging Face hub. Only its own tensors are fetched, and they are kept in the hub's cache."""

import json
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...errors import DownloadFailed, ModelNotFound
from ..gguf.file import GGUFFile
from ..hf.read import CONFIG
from ..hf.shards import INDEX
from ..hub.cache import note_path, own_folder
from ..hub.choice import is_folder_model
from ..hub.download import download, remote_files
from ..hub.names import HubName
from ..hub.ranges import Excerpt, RemoteFile, fetch_excerpts, gguf_excerpt, safetensors_excerpt
from .folder import PREPROCESSOR, PROCESSOR, has_section, own_names, read_tower, weight_files
from .projector import choose_projector, has_sense, own_tensors, read_projector
from .tower import Tower


def fetch_tower(name: HubName, kind: str, beside: str = "") -> Tower | None:
    """beside: the name of the model's GGUF, if that is in the same repository."""
    note = note_path(name, f"{kind} {beside}")
    try:
        paths = _fetch_latest(name, kind, beside)
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps(list(map(str, paths))), encoding="utf-8")
    except (DownloadFailed, ModelNotFound) as error:
        if (earlier := _noted(note)) is None:
            raise
        if paths := earlier:
            print(f"Using the earlier download of the {kind} tower ({error})", file=sys.stderr)
    if not paths:
        return None
    return read_tower(paths[0], paths[1:], kind) if paths[0].is_dir() else read_projector(paths[0], kind)


def _noted(note: Path) -> list[Path] | None:
    with suppress(OSError, ValueError):
        paths = list(map(Path, json.loads(note.read_text(encoding="utf-8"))))
        return paths if all(path.exists() for path in paths) else None
    return None


def _fetch_latest(name: HubName, kind: str, beside: str) -> list[Path]:
    """A projector; or a folder of settings and then safetensors files; or nothing."""
    from huggingface_hub import try_to_load_from_cache

    commit, sizes, versions = remote_files(name)
    pinned, folder, wanted = replace(name, revision=commit), None, _projector(name, list(sizes), beside)
    files = [wanted] if wanted else []
    if is_folder_model(name, sizes) and not (beside and wanted):
        settings = [CONFIG, *(file for file in (INDEX, PROCESSOR, PREPROCESSOR) if file in sizes)]
        folder = download(pinned, settings, sizes).parent
        files = weight_files(list(sizes), folder / INDEX if INDEX in sizes else None, kind)
        files = files if has_section(folder, kind) else []
    paths, excerpts = [], {}
    for file in files:
        if file not in sizes:
            raise ModelNotFound(f"{name} lacks {file}, which holds a part of the {kind} tower")
        whole = try_to_load_from_cache(name.repo, name.folder + file, revision=commit)
        paths.append(
            Path(whole) if isinstance(whole, str) else own_folder(name) / versions[file] / kind / name.folder / file
        )
        if not paths[-1].exists():
            excerpts[paths[-1]] = _excerpt(RemoteFile(pinned, file, sizes[file]), kind)
    fetch_excerpts(f"the {kind} tower of {name}", excerpts)
    return [folder, *paths] if folder else paths


def _projector(name: HubName, files: list[str], beside: str) -> str | None:
    projectors = [file for file in files if "mmproj" in file.lower() and file.endswith(".gguf") and ".." not in file]
    named = [file for file in projectors if name.quant and name.quant.lower() in file.lower()]
    return choose_projector(beside, named or projectors)


def _excerpt(source: RemoteFile, kind: str) -> Excerpt:
    def tensors_of(file: GGUFFile) -> list[str]:
        return own_tensors(file, kind) if has_sense(file, kind) else []

    if source.file.endswith(".gguf"):
        return gguf_excerpt(source, tensors_of)
    return safetensors_excerpt(source, lambda names: own_names(names, kind))
