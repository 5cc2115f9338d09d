"""What files say about the toy. `gemma3n.convert.register(ToyFiles())` makes them load."""

from collections.abc import Mapping
from typing import Any

from gemma3n.convert import Architecture, Fields, Stored

from .model import Toy, ToyConfig


class ToyFiles(Architecture):
    config_class, model_class = ToyConfig, Toy
    hf_model_types, hf_class = ("toy",), "ToyForCausalLM"
    gguf_modules = Architecture.gguf_modules | {"shared_norm": "attn_norm"}

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        return super().read_hf_config(settings) | {
            "windows": tuple(settings.items("windows", int)),
            "full_key_size": settings.get("global_head_dim", int),
        }

    def write_hf_config(self, config: ToyConfig) -> dict[str, Any]:
        own = {"windows": list(config.windows), "global_head_dim": config.full_key_size}
        return super().write_hf_config(config) | own

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        return super().read_gguf_config(keys, tensors) | {
            "windows": tuple(keys.items("attention.windows", int)),
            "full_key_size": keys.get("attention.key_length_full", int),
        }

    def write_gguf_config(self, config: ToyConfig) -> dict[str, Any]:
        own = {"attention.windows": list(config.windows), "attention.key_length_full": config.full_key_size}
        return super().write_gguf_config(config) | own

    def with_layers(self, config: ToyConfig, kept: list[int]) -> dict[str, Any]:
        return super().with_layers(config, kept) | {"windows": tuple(config.windows[layer] for layer in kept)}
