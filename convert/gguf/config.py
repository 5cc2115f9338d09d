"""Reads and writes a model's `Config` as GGUF metadata, and lists the tensors that its GGUF needs."""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from ...errors import BadCheckpoint
from ...model import Config
from ..architectures import GGUFFormat, gguf_format_of
from ..checkpoint import Stored
from ..fields import Fields
from ..fitting import check_layer_count, stacked_shapes, tensor_shapes

# The prefix of our keys for config fields that have no GGUF key. Each holds the field's value as JSON.
EXTRA_SETTINGS = "gemma3n_only."


def own_keys(architecture: GGUFFormat, metadata: Fields) -> Fields:
    """The keys under the architecture's prefix, such as "llama."."""
    return Fields(metadata.values, metadata.origin, f"{architecture.name}.")


def prefixed(config: Config, keys: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{config.architecture}.{key}": value for key, value in keys.items()}


def read_config(architecture: GGUFFormat, metadata: Fields, tensors: Mapping[str, Stored]) -> Config:
    keys = own_keys(architecture, metadata)
    check_layer_count(keys.origin, keys.get("block_count", int), len(tensors))
    values = architecture.read_gguf_config(keys, tensors)
    extra = Fields(metadata.values, metadata.origin, EXTRA_SETTINGS)
    names = [field.name for field in fields(architecture.config_class) if field.name in extra]
    if not names:
        return architecture.make_config(keys.origin, values)
    try:
        extra_values = {name: json.loads(extra.get(name, str)) for name in names}
        return architecture.make_config(keys.origin, values | extra_values)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise BadCheckpoint(f"{keys.origin} has a damaged key among {EXTRA_SETTINGS}*: {error}") from None


def extra_settings(config: Config, names: list[str]) -> dict[str, str]:
    """Our keys for these config fields. A field that JSON cannot hold is left out."""
    plain = (bool, int, float, str, tuple, type(None))
    values = {field.name: getattr(config, field.name) for field in fields(config) if field.name in names}
    return {EXTRA_SETTINGS + name: json.dumps(value) for name, value in values.items() if isinstance(value, plain)}


def config_metadata(config: Config) -> dict[str, Any]:
    keys = gguf_format_of(config).write_gguf_config(config)
    return {"general.architecture": config.architecture} | prefixed(config, keys)


def gguf_layout(config: Config) -> dict[str, tuple[tuple[int, ...], list[str]]]:
    """Each tensor that a GGUF of this model needs: its shape, and the names of our tensors in it."""
    architecture = gguf_format_of(config)
    layout: dict[str, tuple[tuple[int, ...], list[str]]] = {}
    for name, shape in {**tensor_shapes(config), **stacked_shapes(config)}.items():
        stored = architecture.gguf_name(name)
        parts = [*layout[stored][1], name] if stored in layout else [name]
        if stored in architecture.gguf_stacks:
            shape = (len(parts), *shape)
        layout[stored] = (shape, parts)
    return layout


def widest_layout(config: Config) -> dict[str, tuple[tuple[int, ...], list[str]]]:
    """Every tensor that a file for this model may name."""
    return gguf_layout(replace(gguf_format_of(config).with_unused(config), tied_head=False))
