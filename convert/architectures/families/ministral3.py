"""Ministral 3's checkpoint formats: Llama's, with YaRN and an attention temperature that share one interval."""

from collections.abc import Mapping
from typing import Any

from ....errors import BadCheckpoint, UnsupportedModel
from ....model import Config
from ....model.families.ministral3 import Ministral3Config
from ....model.specs import Temperature
from ...checkpoint import Stored
from ...fields import Fields
from ...selection import Selection
from ..assumed import Assumed
from ..hf_keys import short
from ..llama import LlamaFiles
from . import yarn

_STRENGTH = "llama_4_scaling_beta"
_INTERVAL = "original_max_position_embeddings"
_GGUF_STRENGTH = "attention.temperature_scale"
_GGUF_INTERVAL = "rope.scaling.original_context_length"


class Ministral3Files(LlamaFiles):
    config_class = Ministral3Config
    hf_model_types = ("ministral3", "mistral3")
    hf_class = "Ministral3ForCausalLM"
    hf_defaults = LlamaFiles.hf_defaults | {"rms_norm_eps": 1e-5, "head_dim": 128, "num_key_value_heads": 8}
    hf_needs_whole_heads = False
    hf_outer_keys = ("tie_word_embeddings",)
    assumed = Assumed(rope_base=1e6)

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        kind = settings.get("model_type", str, "mistral")
        if kind not in ("ministral3", "mistral") or "sliding_window" in settings or settings.raw("is_causal") is False:
            raise UnsupportedModel(
                f"{settings.origin} is a {kind} other than Ministral 3's causal one without a window"
            )
        if kind == "ministral3" and not ("rope_parameters" in settings or "rope_scaling" in settings):
            raise BadCheckpoint(f"{settings.origin} lacks rope_parameters")
        rope = yarn.hf_rope(settings)
        scaling, plain = yarn.read_hf(settings)
        temperature = None
        if rope.raw(_STRENGTH):
            temperature = Temperature(rope.get(_STRENGTH, float), rope.get(_INTERVAL, int))
        return super().read_hf_config(plain) | {"yarn": scaling, "temperature": temperature}

    def write_hf_config(self, config: Any) -> dict[str, Any]:
        settings = super().write_hf_config(config)
        temperature = config.temperature or Temperature(0, config.context_length)
        rope = {
            "rope_theta": settings.pop("rope_theta"),
            _STRENGTH: short(temperature.strength),
            _INTERVAL: temperature.interval,
        }
        scaling = settings.pop("rope_scaling") or yarn.write_hf(config.yarn)
        return settings | {"rope_parameters": rope | scaling}

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        scaling, plain = yarn.read_gguf(keys, unit=1, usual_mscale=1)
        strength = keys.get(_GGUF_STRENGTH, float, 0.0)
        temperature = Temperature(strength, keys.get(_GGUF_INTERVAL, int)) if strength else None
        return super().read_gguf_config(plain, tensors) | {"yarn": scaling, "temperature": temperature}

    def write_gguf_config(self, config: Any) -> dict[str, Any]:
        keys = super().write_gguf_config(config)
        if config.temperature:
            keys[_GGUF_STRENGTH] = float(config.temperature.strength)
            keys[_GGUF_INTERVAL] = config.temperature.interval
        return keys | yarn.write_gguf(config.yarn, unit=1, usual_mscale=1)

    def for_gguf(self, config: Any, tensors: dict[str, Selection]) -> tuple[Config, dict[str, Selection]]:
        temperature = config.temperature
        if temperature is None:
            return config, tensors
        has_own_interval = config.yarn is not None and config.yarn.original_context != temperature.interval
        if temperature.offset or has_own_interval:
            raise UnsupportedModel("no file can express a temperature with an offset, or another interval than YaRN's")
        return config, tensors

    for_folder = for_gguf

    def llama_cpp_assumes(self, config: Any) -> list[str]:
        return super().llama_cpp_assumes(config) + yarn.llama_cpp_assumes(config.yarn, usual_mscale=1)
