"""Stores and reads a `PoolingConfig`, the settings for embedding or ranking, in GGUF and in config.json."""

import json
from dataclasses import asdict, replace
from typing import Any

from ..errors import BadCheckpoint, UnsupportedModel
from ..text.embedding import ACTIVATIONS, PoolingConfig
from .checkpoint import Checkpoint
from .fields import Fields

OWN_KEY = "gemma3n_embedding"  # for what the formats' own keys cannot say
_GGUF_POOLINGS = {1: "mean", 2: "cls", 3: "last"}


def gguf_pooling_config(keys: Fields, usual: PoolingConfig) -> PoolingConfig:
    """keys: those under the architecture's prefix. Pooled vectors are normalized, as in llama.cpp."""
    pooling = _GGUF_POOLINGS.get(keys.get("pooling_type", int, 0))
    if pooling:
        usual = replace(usual, pooling=pooling, normalize=True)
    try:
        stored = json.loads(keys.get(OWN_KEY, str, "null"))
    except json.JSONDecodeError:
        raise BadCheckpoint(f"{keys.origin}: {OWN_KEY} is not JSON") from None
    return stored_pooling_config(Fields({OWN_KEY: stored}, keys.origin), usual)


def has_pooling_config(checkpoint: Checkpoint) -> bool:
    """Whether a conversion must store it. A chat model has none, but a decoder that was trained to embed does."""
    config = checkpoint.config
    tokenizer = checkpoint.tokenizer
    if config.is_causal_lm and tokenizer and tokenizer.adds_eos:
        return True
    return config.is_embedder or checkpoint.pooling_config != PoolingConfig()


def pooling_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """For GGUF, without the architecture's prefix."""
    if not has_pooling_config(checkpoint):
        return {}
    pooling_config = checkpoint.pooling_config
    own = {OWN_KEY: json.dumps(asdict(pooling_config))}
    if checkpoint.config.is_reranker:  # its architecture writes the pooling type
        return own
    number = next(number for number, pooling in _GGUF_POOLINGS.items() if pooling == pooling_config.pooling)
    return {"pooling_type": number} | own


def stored_pooling_config(settings: Fields, usual: PoolingConfig) -> PoolingConfig:
    if OWN_KEY not in settings:
        return usual
    own = settings.section(OWN_KEY)
    pooling_config = PoolingConfig(
        pooling=own.get("pooling", str),
        normalize=own.get("normalize", bool),
        prompts=prompt_texts(own.section("prompts")),
        limit=checked_limit(own, "limit"),
        usual_task=own.get("usual_task", str, None),
        lowercases=own.get("lowercases", bool, False),
        dimensions=own.get("dimensions", int, None),
        similarity=own.get("similarity", str, "cosine"),
        activation=own.get("activation", str, None),
    )
    if pooling_config.pooling not in _GGUF_POOLINGS.values():
        raise UnsupportedModel(f"{own.origin} asks for the pooling {pooling_config.pooling!r:.40}")
    if pooling_config.activation not in (None, *ACTIVATIONS):
        raise UnsupportedModel(f"{own.origin} asks for the activation {pooling_config.activation!r:.40}")
    if pooling_config.dimensions is not None and pooling_config.dimensions < 1:
        raise BadCheckpoint(f"{own.origin} asks for {pooling_config.dimensions} dimensions")
    return pooling_config


def checked_limit(fields: Fields, key: str) -> int | None:
    limit = fields.get(key, int, None)
    if limit is not None and limit < 3:
        raise BadCheckpoint(f"{fields.origin}: {key} is {limit}, which leaves no room for a text")
    return limit


def prompt_texts(fields: Fields) -> dict[str, str]:
    return {name: fields.get(name, str, "") for name in fields.values}
