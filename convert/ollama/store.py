"""Finds a model's manifest in Ollama's store. A manifest lists layers, and each layer is a file in blobs/."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import BadCheckpoint, Error, UnsupportedModel
from ..fields import Fields

_NAME = re.compile(r"(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?")
_DIGEST = re.compile(r"sha256[:-]\w+")
_SYSTEM_STORE = Path("/usr/share/ollama/.ollama/models")  # where its installer for Linux puts it
# In the order in which Ollama looks. Since version 0.40 it writes the first.
_LIBRARIES = ("manifests-v2/ollama.com/library", "manifests/registry.ollama.ai/library", "manifests/ollama.com/library")
_REQUIRED_LAYERS = ("model", "params")  # a missing layer of another kind is reported only when it is needed
_LAYER_TYPE = "application/vnd.ollama.image."


@dataclass(frozen=True)
class Manifest:
    name: str
    layers: dict[str, list[Path]]  # the blobs of each kind, such as "model" or "template"
    config: Fields


def has_model(name: str) -> bool:
    return _locate(name) is not None


def find_manifest(name: str) -> Manifest | None:
    """For a name such as "gemma3n:e2b", if Ollama has it on this machine."""
    place = _locate(name)
    return None if place is None else _read(name, *place)


def manifests(prefix: str) -> list[Manifest]:
    """The manifests of the fully downloaded GGUF models whose names start with `prefix`."""
    found = []
    for name, place in sorted(_places().items()):
        if name.startswith(prefix):
            with suppress(Error):
                found.append(_read(name, *place))
    return found


def _locate(name: str) -> tuple[Path, Path] | None:
    """Ollama's names ignore case."""
    parts = _NAME.fullmatch(name)
    if parts is None:
        return None
    wanted = f"{parts['model']}:{parts['tag'] or 'latest'}".lower()
    return next((place for known, place in _places().items() if known.lower() == wanted), None)


def _places() -> dict[str, tuple[Path, Path]]:
    """The store and the manifest's path, for each name."""
    places: dict[str, tuple[Path, Path]] = {}
    for store in _stores():
        for library in _LIBRARIES:
            with suppress(OSError):  # the system's store may be closed to this user
                for path in sorted(store.glob(f"{library}/*/*")):
                    places.setdefault(f"{path.parent.name}:{path.name}", (store, path))
    return places


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    if chosen:
        return [Path(chosen)]
    return [Path(os.path.expanduser("~/.ollama/models")), _SYSTEM_STORE]


def _read(name: str, store: Path, path: Path) -> Manifest:
    """A list of manifests has one for each of Ollama's runners. Only those that were pulled are on the disk."""
    top = Fields.from_json(path)
    candidates = [top] if "manifests" not in top else _pulled(store, top)
    incomplete = BadCheckpoint(f"Ollama's {name} lacks some of its files. Run `ollama pull {name}`")
    problem = incomplete
    for candidate in candidates:
        layers = _layers(store, candidate)
        if "tensor" in layers:
            problem = UnsupportedModel(
                f"Ollama has {name} only as safetensors for its MLX runner. Load a GGUF of it, or its folder on the hub"
            )
        elif "model" in layers and all(blob.is_file() for kind in _REQUIRED_LAYERS for blob in layers.get(kind, [])):
            config = Fields({}, path)
            if candidate.section("config").raw("digest"):
                config = Fields.from_json(_blob(store, candidate.section("config")), optional=True)
            return Manifest(name, layers, config)
    raise problem


def _pulled(store: Path, listing: Fields) -> list[Fields]:
    """A list holds each manifest itself, or the digest of the blob that does."""
    found = []
    for values in listing.items("manifests", dict):
        entry = Fields(values, listing.origin)
        if entry.raw("layers"):
            found.append(entry)
        elif _blob(store, entry).is_file():
            found.append(Fields.from_json(_blob(store, entry)))
    return found


def _layers(store: Path, manifest: Fields) -> dict[str, list[Path]]:
    layers: dict[str, list[Path]] = {}
    for values in manifest.items("layers", dict, []):
        layer = Fields(values, manifest.origin)
        media_type = layer.get("mediaType", str)
        if media_type.startswith(_LAYER_TYPE):  # the others are the store's own bookkeeping
            layers.setdefault(media_type.removeprefix(_LAYER_TYPE), []).append(_blob(store, layer))
    return layers


def _blob(store: Path, reference: Fields) -> Path:
    digest = reference.get("digest", str)
    if not _DIGEST.fullmatch(digest):
        raise BadCheckpoint(f"{reference.origin} is damaged: {digest!r:.80} is not a digest")
    return store / "blobs" / digest.replace(":", "-")
