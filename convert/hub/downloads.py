"""The models on this machine that a name stands for, and removing those that came from the hub."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...errors import BadCheckpoint, InvalidArgument, ModelNotFound
from ...text.files import explaining_write
from ..architectures import hf_architecture
from ..fields import Fields
from ..hf.read import CONFIG
from ..hf.shards import has_weights
from .cache import own_folder
from .choice import ends_in, gguf_models, quant_of
from .names import HubName, parse_hub_name
from .short_names import full_name, ollama_model, ollama_models


class Download(NamedTuple):
    name: str  # that loads it
    kind: str
    size: int


def downloads() -> list[Download]:
    """huggingface_hub's cache also holds other programs' models. Folders that cannot be loaded here are left out."""
    from huggingface_hub import constants

    found = []
    for root in sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*")):
        repo = root.name.removeprefix("models--").replace("--", "/", 1)
        files = _snapshot_files(root)
        models = gguf_models(files)
        for stem, names in models.items():
            quant = quant_of(stem)
            label = quant if quant and sum(ends_in(other, quant) for other in models) == 1 else stem
            found.append(Download(f"{repo}:{label}", "GGUF", _size(path for name in names for path in files[name])))
        if has_weights(files) and CONFIG in files:
            with suppress(BadCheckpoint):
                hf_architecture(Fields.from_json(files[CONFIG][0]))
                plain = (path for name, paths in files.items() if not name.endswith(".gguf") for path in paths)
                found.append(Download(repo, "folder", _size(plain)))
        if towers := _size(own_folder(HubName(repo)).glob("*/**/*")):
            found.append(Download(repo, "towers", towers))
    return found + [Download(name, "Ollama", _size([blob])) for name, blob in ollama_models("gemma*").items()]


def remove_download(given: str) -> int:
    """One GGUF model, or else all of a repository. Returns the bytes freed."""
    if ollama_model(given):
        raise InvalidArgument(f"{given} is Ollama's. To remove it, run: ollama rm {given}")
    if (name := parse_hub_name(full_name(given))) is None or name.revision:
        raise InvalidArgument(f"{given} is not a name as `gemma3n list` shows them. Files of your own are not removed")
    root = own_folder(name).parent
    files = _snapshot_files(root)
    models, wanted = gguf_models(files), (name.quant or "").removesuffix(".gguf")
    stems = [wanted] if wanted in models else [stem for stem in models if ends_in(stem, wanted)]
    if not root.is_dir() or (name.quant and len(stems) != 1):
        problem = "names several downloads" if name.quant and stems else "has not been downloaded"
        raise ModelNotFound(f"{given} {problem}. See `gemma3n list`")
    with explaining_write(root):
        if not name.quant:
            size = _size(root.rglob("*"))
            shutil.rmtree(root)
            return size
        links = [path for file in models[stems[0]] for path in files.pop(file)]
        blobs = {path.resolve() for path in links} - {path.resolve() for paths in files.values() for path in paths}
        size = _size(blobs)
        for path in (*links, *(blob for blob in blobs if root.resolve() in blob.parents)):
            path.unlink(missing_ok=True)
        return size


def _snapshot_files(root: Path) -> dict[str, list[Path]]:
    """By their names in the repository, in every snapshot that has them."""
    files: dict[str, list[Path]] = {}
    for snapshot in root.glob("snapshots/*"):
        for path in filter(Path.is_file, snapshot.rglob("*")):
            files.setdefault(path.relative_to(snapshot).as_posix(), []).append(path)
    return files


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in {each.resolve() for each in paths if each.is_file()})
