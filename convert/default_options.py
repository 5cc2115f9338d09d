"""A model's default options for which GGUF and generation_config.json have no key that other programs read.

They come from Ollama's parameters. A conversion stores them as one JSON object, under a key of our own.
"""

import json
from typing import Any

from ..errors import BadCheckpoint
from .fields import Fields

FOLDER_KEY = "gemma3n_options"  # in generation_config.json
GGUF_KEY = f"general.sampling.{FOLDER_KEY}"
_NUMBERS = {"max_tokens": int, "seed": int, "presence_penalty": float, "frequency_penalty": float}


def folder_options(generation: Fields) -> dict[str, Any]:
    return _options(generation.section(FOLDER_KEY))


def gguf_options(metadata: Fields) -> dict[str, Any]:
    try:
        stored = json.loads(metadata.get(GGUF_KEY, str, "{}"))
    except (ValueError, RecursionError):
        raise BadCheckpoint(f"{metadata.origin}: {GGUF_KEY} is not JSON") from None
    return _options(Fields({GGUF_KEY: stored}, metadata.origin).section(GGUF_KEY))


def _options(stored: Fields) -> dict[str, Any]:
    options: dict[str, Any] = {name: stored.get(name, kind) for name, kind in _NUMBERS.items() if name in stored}
    if "stop" in stored:
        options["stop"] = stored.items("stop", str)
    return options
