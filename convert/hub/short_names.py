"""Short names of models, and the models that Ollama has downloaded."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

_SHORT = re.compile(r"(?:gemma3n:)?(e[24]b)(?:(?::|-it-)(\w+))?|gemma3n(?::latest)?", re.I)
_OLLAMA_NAME = re.compile(r"(\w[\w.-]*):(\w[\w.-]*)|gemma3n")
_SYSTEM_STORE = Path("/usr/share/ollama/.ollama/models")  # where its installer for Linux puts it
_LIBRARY = "manifests/registry.ollama.ai/library"


def full_name(name: str) -> str:
    """On the hub, for "e2b", "e4b:Q8_0" or "gemma3n:e2b". As in Ollama, plain "gemma3n" is E4B. Others stay."""
    if not (short := _SHORT.fullmatch(name.strip())):
        return name
    quant = (short[2] or "Q4_K_M").upper().replace("FP16", "F16")
    return f"unsloth/gemma-3n-{(short[1] or 'e4b').upper()}-it-GGUF:{quant}"


def ollama_model(name: str) -> Path | None:
    """The GGUF behind a name such as "gemma3n:e2b", if Ollama has it on this machine."""
    if parts := _OLLAMA_NAME.fullmatch(name):
        for store in _stores():
            if blob := _blob(store, store / _LIBRARY / (parts[1] or name) / (parts[2] or "latest")):
                return blob
    return None


def ollama_models(family: str) -> dict[str, Path]:
    manifests = [each for store in _stores() for each in sorted(store.glob(f"{_LIBRARY}/{family}/*"))]
    names = [f"{manifest.parent.name}:{manifest.name}" for manifest in manifests]
    return {name: blob for name in names if (blob := ollama_model(name))}


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen)]
    return [store for store in (Path(os.path.expanduser("~/.ollama/models")), _SYSTEM_STORE) if os.path.isdir(store)]


def _blob(store: Path, manifest: Path) -> Path | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        for layer in json.loads(manifest.read_bytes())["layers"]:
            is_model = layer["mediaType"] == "application/vnd.ollama.image.model"
            if is_model and re.fullmatch(r"sha256:\w+", layer["digest"]):
                blob = store / "blobs" / layer["digest"].replace(":", "-")
                return blob if blob.is_file() else None
    return None
