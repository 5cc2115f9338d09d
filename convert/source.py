"""Opens a checkpoint from a path, a Hugging Face name or an Ollama name."""

import os
from dataclasses import replace
from pathlib import Path

from ..errors import BadCheckpoint, FileAccessError, InvalidArgument, ModelNotFound
from ..files.reading import user_path
from .checkpoint import Checkpoint
from .diagnose import diagnose
from .gguf.file import GGUFFile, is_gguf
from .gguf.read import SHARD_NAME, read_gguf, side_file_kind
from .hf.card import folder_provenance
from .hf.read import CONFIG, read_folder
from .hf.shards import INDEX, WEIGHTS
from .hub.cache import address
from .hub.download import fetch
from .hub.names import parse_hub_name
from .hub.short_names import full_name
from .ollama.read import read_ollama
from .ollama.store import find_manifest

_AN_ADAPTER = "a LoRA adapter, not a language model. Pass the model that it adapts, with --lora or convert's --base"


def open_checkpoint(source: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Opens and checks a GGUF file, a Hugging Face folder or a model on the hub. No weight is copied.

    revision: a branch, a tag or a commit of the model on the hub.
    """
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InvalidArgument(f'the model must be a path, "owner/repo[:QUANT]" or "demo", not {source!r}')
    path = user_path(source)
    is_local = os.path.exists(path)
    repository = ""
    name = None
    if not is_local and isinstance(source, str):
        name = parse_hub_name(full_name(source))
        manifest = find_manifest(source) if revision is None else None
        if manifest:
            repository = name.repo if name else ""  # if Ollama pulled it from the hub, its towers are there
            return replace(read_ollama(manifest), repository=repository)
    if name:
        path = fetch(name.at(revision))
        repository = address(name, path)
    elif revision is not None:
        raise InvalidArgument(f"only a model on Hugging Face has revisions, and {source} is not the name of one")
    elif not is_local:
        raise ModelNotFound(f'{source} does not exist. A model is a path, "owner/repo[:QUANT]", "e2b", "e4b" or "demo"')
    try:
        checkpoint = _open_folder(path) if path.is_dir() else _open_file(path)
    except PermissionError as error:
        raise FileAccessError(f"cannot read {error.filename}: {error.strerror}") from None
    if name is None:
        return checkpoint
    provenance = checkpoint.provenance
    if checkpoint.format == "GGUF":  # its repository may say more than the file does
        provenance = provenance.completed(folder_provenance(path.parent))
    return replace(checkpoint, repository=repository, provenance=provenance.from_repository(name.repo))


def _looks_like_gguf(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == ".gguf" or is_gguf(path))


def _open_file(path: Path) -> Checkpoint:
    if not path.is_file():
        raise BadCheckpoint(f"{path} is a pipe or a device; a model must be a file that can be mapped")
    if _looks_like_gguf(path):
        return read_gguf(path)
    if path.name.startswith(("adapter_", "adapters.")):
        raise BadCheckpoint(f"{path} belongs to {_AN_ADAPTER}")
    if (path.parent / CONFIG).exists():
        if path.suffix == ".safetensors" and path.name != WEIGHTS and not path.name.startswith("model-"):
            raise BadCheckpoint(f"{path} is not its folder's model, which is {WEIGHTS} or the shards in {INDEX}")
        return read_folder(path.parent)
    if path.suffix == ".safetensors":
        raise diagnose(path) or ModelNotFound(f"{path} needs the model's {CONFIG} and tokenizer beside it")
    return read_gguf(path)  # raises an error that says what the file is


def _open_folder(folder: Path) -> Checkpoint:
    has_config = (folder / CONFIG).exists()
    if has_config and ((folder / WEIGHTS).exists() or (folder / INDEX).exists()):
        return read_folder(folder)
    ggufs = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and _looks_like_gguf(path)]
    one_shard_each = {SHARD_NAME.sub(r"\1-of-\3", path.name): path for path in reversed(ggufs)}
    candidates = sorted(one_shard_each.values())
    models = candidates if len(candidates) == 1 else [path for path in candidates if _may_be_model(path)]
    if len(models) == 1:
        return read_gguf(models[0])
    if models:
        raise InvalidArgument(f"{folder} holds several models. Name one: {', '.join(path.name for path in models)}")
    if has_config:
        return read_folder(folder)
    if (folder / "adapter_config.json").exists():
        raise BadCheckpoint(f"{folder} is {_AN_ADAPTER}")
    raise ModelNotFound(f"{folder} holds no model: it has no {CONFIG} and no language model in GGUF")


def _may_be_model(path: Path) -> bool:
    try:
        return side_file_kind(GGUFFile(path).fields) is None
    except BadCheckpoint:
        return True  # it may be the wanted model, truncated, and the user should hear of that
