"""A model's recipe for embeddings, in sentence-transformers' files and in GGUF."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..errors import BadCheckpoint, UnsupportedModel
from ..text.embedding import Recipe
from ..text.files import read_text
from .fields import Fields

OWN_KEY = "gemma3n_embedding"  # in config.json and in GGUF, for what the others' keys cannot say
_MODULES, _POOLING, _LIMITS, _PROMPTS = RECIPE_FILES = (
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
_GGUF_POOLINGS = {1: "mean", 2: "cls", 3: "last"}


def folder_recipe(folder: Path, settings: Fields, usual: Recipe) -> Recipe:
    if not (folder / _MODULES).exists():
        return _own(settings, settings.raw(OWN_KEY), usual)
    try:
        kinds = {module["type"].rpartition(".")[2] for module in json.loads(read_text(folder / _MODULES))}
    except (ValueError, TypeError, LookupError, AttributeError):
        raise BadCheckpoint(f"{folder / _MODULES} is not sentence-transformers' list of modules") from None
    if others := kinds - {"Transformer", "Pooling", "Normalize"}:
        raise UnsupportedModel(f"{folder} ends in a {min(others)} module, which is not supported")
    pooling = Fields.from_json(folder / _POOLING, optional=True)
    flags = [key.removeprefix("pooling_mode_") for key, is_set in pooling.values.items() if is_set is True]
    modes = pooling.items("pooling_mode", str, [_FLAGS.get(f, f) for f in flags if f != "include_prompt"])
    if modes[1:] or not set(modes) <= set(_FLAGS.values()) or pooling.raw("include_prompt") is False:
        raise UnsupportedModel(f"{pooling.origin} asks for a pooling other than the mean, cls or last of all tokens")
    about, limits = (Fields.from_json(folder / name, optional=True) for name in (_PROMPTS, _LIMITS))
    return Recipe(
        pooling=(*modes, usual.pooling)[0],
        normalize="Normalize" in kinds,
        prompts=_texts(about.section("prompts")) or usual.prompts,
        limit=_limit(limits, "max_seq_length"),
        usual_task=about.get("default_prompt_name", str, None),
        lowercases=limits.get("do_lower_case", bool, False),
    )


def gguf_recipe(keys: Fields, usual: Recipe) -> Recipe:
    """keys: the architecture's own. A pooled vector has length 1, as llama.cpp's has."""
    if pooling := _GGUF_POOLINGS.get(keys.get("pooling_type", int, 0)):
        usual = replace(usual, pooling=pooling, normalize=True)
    try:
        return _own(keys, json.loads(keys.get(OWN_KEY, str, "null")), usual)
    except json.JSONDecodeError:
        raise BadCheckpoint(f"{keys.origin}: {OWN_KEY} is not JSON") from None


def recipe_keys(recipe: Recipe) -> dict[str, Any]:
    number = next(number for number, pooling in _GGUF_POOLINGS.items() if pooling == recipe.pooling)
    return {"pooling_type": number, OWN_KEY: json.dumps(asdict(recipe))}


def _own(beside: Fields, value: Any, usual: Recipe) -> Recipe:
    if value is None:
        return usual
    own = Fields({OWN_KEY: value}, beside.origin).section(OWN_KEY)
    if (pooling := own.get("pooling", str)) not in _FLAGS.values():
        raise UnsupportedModel(f"{own.origin} asks for the pooling {pooling!r:.40}")
    return Recipe(
        pooling=pooling,
        normalize=own.get("normalize", bool),
        prompts=_texts(own.section("prompts")),
        limit=_limit(own, "limit"),
        usual_task=own.get("usual_task", str, None),
        lowercases=own.get("lowercases", bool, False),
    )


def _limit(fields: Fields, key: str) -> int | None:
    if (limit := fields.get(key, int, None)) is not None and limit < 3:
        raise BadCheckpoint(f"{fields.origin}: {key} is {limit}, which leaves no room for a text")
    return limit


def _texts(fields: Fields) -> dict[str, str]:
    return {name: fields.get(name, str, "") for name in fields.values}
