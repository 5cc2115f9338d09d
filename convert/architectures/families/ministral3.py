"""Ministral 3's text model in files. They are Llama's, and the temperature's interval is YaRN's original context."""

from collections.abc import Mapping
from typing import Any

from ....errors import BadCheckpoint, UnsupportedModel
from ....model.families.ministral3 import Ministral3Config
from ....model.specs import Temperature
from ...checkpoint import Stored
from ...fields import Fields
from ..assumed import Assumed
from ..hf_keys import short
from ..llama import LlamaFiles
from . import yarn

_STRENGTH, _INTERVAL = "llama_4_scaling_beta", "original_max_position_embeddings"
_GGUF_STRENGTH, _GGUF_INTERVAL = "attention.temperature_scale", "rope.scaling.original_context_length"


class Ministral3Files(LlamaFiles):
    config_class = Ministral3Config
    hf_model_types, hf_class = ("ministral3", "mistral3"), "Ministral3ForCausalLM"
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
        rope, (stretched, plain) = yarn.hf_rope(settings), yarn.read_hf(settings)
        heat = Temperature(rope.get(_STRENGTH, float), rope.get(_INTERVAL, int)) if rope.raw(_STRENGTH) else None
        return super().read_hf_config(plain) | {"yarn": stretched, "temperature": heat}

    def write_hf_config(self, config: Any) -> dict[str, Any]:
        settings, heat = super().write_hf_config(config), config.temperature or Temperature(0, config.context_length)
        rope = {"rope_theta": settings.pop("rope_theta"), _STRENGTH: short(heat.strength), _INTERVAL: heat.interval}
        scaling = settings.pop("rope_scaling") or yarn.write_hf(config.yarn)
        return settings | {"rope_parameters": rope | scaling}

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        stretched, plain = yarn.read_gguf(keys, unit=1, usual_mscale=1)
        strength = keys.get(_GGUF_STRENGTH, float, 0.0)
        heat = Temperature(strength, keys.get(_GGUF_INTERVAL, int)) if strength else None
        return super().read_gguf_config(plain, tensors) | {"yarn": stretched, "temperature": heat}

    def write_gguf_config(self, config: Any) -> dict[str, Any]:
        heat = config.temperature
        keys = {_GGUF_STRENGTH: float(heat.strength), _GGUF_INTERVAL: heat.interval} if heat else {}
        return super().write_gguf_config(config) | keys | yarn.write_gguf(config.yarn, unit=1, usual_mscale=1)

    def for_gguf(self, config: Any, tensors: Any) -> Any:
        heat = config.temperature
        if heat and (heat.offset or (config.yarn and config.yarn.original_context != heat.interval)):
            raise UnsupportedModel("no file can express a temperature with an offset, or another interval than YaRN's")
        return config, tensors

    for_folder = for_gguf

    def llama_cpp_assumes(self, config: Any) -> list[str]:
        return super().llama_cpp_assumes(config) + yarn.llama_cpp_assumes(config.yarn, usual_mscale=1)
