"""The files of a user's own subclass of a model, which `gemma3n.register` has made known.

No other program runs such a model. So its files hold the whole config as JSON, and each tensor as the model has it.
They only name the classes. Loading finds them among the registered ones, and imports nothing.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...errors import BadCheckpoint, InvalidArgument, UnsupportedModel
from ...model import Config
from ...model.specs import ExpertsSpec
from ..checkpoint import Checkpoint, Stored
from ..fields import Fields
from .base import Architecture
from .gguf_format import GGUFFormat
from .hf_format import HFFormat

PREFIX = "custom-"  # of such an architecture's name, which goes on with MODEL-CONFIG, the names of its two classes
_OWN_TENSOR = "own."  # in a GGUF, before the name of a tensor that the parent architecture has no name for
_SETTINGS = "gemma3n_only_config"
_NOT_KNOWN = ["that the model is of a class that it knows"]


def custom_architecture(parent: Architecture, model_class: type, config_class: type[Config]) -> Architecture:
    """It takes over the parent's tensor names, rules of quantizing, tokenizer and towers."""
    name = f"{PREFIX}{model_class.__name__}-{config_class.__name__}"
    # A checkpoint's config decides its architecture, so it gets a class with this name. The model's has the user's.
    named_config = type(config_class.__name__, (config_class,), {"architecture": name, "is_variant": True})
    members = {
        "config_class": named_config,
        "own_config_class": config_class,
        "model_class": staticmethod(lambda config: model_class(as_class(config, config_class))),
        "hf_model_types": (name,),
        "hf_class": model_class.__name__,
        "never_quantized": (*parent.never_quantized, _OWN_TENSOR),
    }
    return type(f"{model_class.__name__}Files", (_Custom, type(parent)), members)()


def as_class(config: Config, cls: type[Config]) -> Config:
    return cls(**{field.name: getattr(config, field.name) for field in fields(config) if field.init})


def require_storable(config: Config) -> None:
    for field in fields(config):
        value = getattr(config, field.name)
        try:
            is_kept = isinstance(value, ExpertsSpec) or _from_json(json.loads(json.dumps(value))) == value
        except (TypeError, ValueError):
            is_kept = False
        if not is_kept or isinstance(value, Mapping):
            raise InvalidArgument(
                f"the config's {field.name} is {value!r:.60}, "
                "but a file holds only numbers, text, None and tuples of them"
            )


class _Custom(Architecture):
    own_config_class: ClassVar[type[Config]]

    # The parent's adjustments for llama.cpp and transformers do not apply.
    hf_spelling = HFFormat.hf_spelling
    hf_layers_key = HFFormat.hf_layers_key
    hf_document = HFFormat.hf_document
    from_folder = HFFormat.from_folder
    for_folder = HFFormat.for_folder
    is_shifted = HFFormat.is_shifted
    query_weights = ()
    gguf_copies = GGUFFormat.gguf_copies
    gguf_stacks = ()
    from_gguf = GGUFFormat.from_gguf
    for_gguf = GGUFFormat.for_gguf
    gguf_row_order = GGUFFormat.gguf_row_order
    tensor_for_gguf = GGUFFormat.tensor_for_gguf
    padded = GGUFFormat.padded
    padding_keys = GGUFFormat.padding_keys
    unpadded = GGUFFormat.unpadded
    repaired = GGUFFormat.repaired

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        return self._config_fields(settings.origin, settings.get(_SETTINGS, dict))

    def write_hf_config(self, config: Config) -> dict[str, Any]:
        return {self.hf_layers_key: config.layers, _SETTINGS: json.loads(_as_json(config))}

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        try:
            stored = dict(json.loads(keys.get("config", str)))
        except (TypeError, ValueError, RecursionError) as error:
            raise BadCheckpoint(f"{keys.origin} has a damaged config: {error}") from None
        return self._config_fields(keys.origin, stored)

    def write_gguf_config(self, config: Config) -> dict[str, Any]:
        return {"block_count": config.layers, "config": _as_json(config)}

    def make_config(self, origin: object, values: Mapping[str, Any]) -> Config:
        try:
            return super().make_config(origin, values)
        except TypeError as error:
            raise BadCheckpoint(
                f"the config in {origin} does not fit {self.own_config_class.__name__}: {error}"
            ) from None

    def gguf_name(self, name: str) -> str:
        module = name.removesuffix(".weight").removesuffix(".bias")
        is_in_list = module.rpartition(".")[2].isdecimal()  # the parent would give all of a list one name
        try:
            return _OWN_TENSOR + name if is_in_list else super().gguf_name(name)
        except UnsupportedModel:
            return _OWN_TENSOR + name

    def as_stored(self, tensor: Tensor) -> Tensor:
        """The writers take vectors and matrices of floats. Integers become their bytes, which any float holds."""
        if not tensor.is_floating_point():
            return tensor.reshape(-1).view(torch.uint8).float()
        return tensor.flatten(1) if tensor.ndim > 2 else torch.atleast_1d(tensor)

    def is_unused(self, name: str, config: Config) -> bool:
        return False

    def with_unused(self, config: Config) -> Config:
        return config

    def completed(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint

    def llama_cpp_assumes(self, config: Config) -> list[str]:
        return _NOT_KNOWN

    def transformers_assumes(self, config: Config) -> list[str]:
        return _NOT_KNOWN

    def _config_fields(self, origin: object, stored: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: _from_json(value) for name, value in stored.items()}
        if isinstance(values.get("experts"), dict):
            experts = Fields(values["experts"], origin)
            count, used, width = (experts.get(name, int) for name in ("count", "used", "width"))
            values["experts"] = ExpertsSpec(count, used, width, experts.get("joined", bool))
        return values


def _as_json(config: Config) -> str:
    values = {field.name: getattr(config, field.name) for field in fields(config) if field.init}
    return json.dumps(values, default=lambda value: asdict(value) if is_dataclass(value) else None)  # type: ignore[arg-type]


def _from_json(value: Any) -> Any:
    """A config must be hashable, so lists become tuples."""
    return tuple(map(_from_json, value)) if isinstance(value, list) else value
