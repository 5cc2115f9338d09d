"""Granite MoE's checkpoint formats: Llama's, with four scale factors. Only a folder joins the experts' gate and up."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ....errors import UnsupportedModel
from ....model import Config
from ....model.families.granite import Granite, GraniteConfig
from ....model.specs import ExpertsSpec
from ...checkpoint import Stored
from ...fields import Fields
from ...selection import Selection
from .. import experts
from ..hf_keys import short
from ..llama import LlamaFiles, assumes_no_logit_cap
from ..name_map import NameMap

# Each factor's key in config.json, and in GGUF.
_FACTORS = {
    "embedding_scale": ("embedding_multiplier", "embedding_scale"),
    "residual_scale": ("residual_multiplier", "residual_scale"),
    "logit_divisor": ("logits_scaling", "logit_scale"),
    "attention_scale": ("attention_multiplier", "attention.scale"),
}


class GraniteFiles(LlamaFiles):
    config_class = GraniteConfig
    model_class = Granite
    hf_model_types = ("granitemoe",)
    hf_class = "GraniteMoeForCausalLM"
    hf_needs_whole_heads = False
    hf_spelling = NameMap(
        {
            "router": "block_sparse_moe.router.layer",
            "experts.gate_up_proj": "block_sparse_moe.input_linear",
            "experts.down_proj": "block_sparse_moe.output_linear",
        }
    )
    gguf_modules = LlamaFiles.gguf_modules | experts.GGUF_MODULES
    always_float32 = experts.ROUTER

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        count = settings.get("num_local_experts", int)
        used = settings.get("num_experts_per_tok", int)
        spec = ExpertsSpec(count, used, settings.get("intermediate_size", int), joined=True)
        factors = {field: settings.get(key, float, 1.0) for field, (key, _) in _FACTORS.items()}
        return super().read_hf_config(settings) | factors | {"experts": spec}

    def write_hf_config(self, config: Any) -> dict[str, Any]:
        settings = {"num_local_experts": config.experts.count, "num_experts_per_tok": config.experts.used}
        factors = {key: short(getattr(config, field)) for field, (key, _) in _FACTORS.items()}
        return super().write_hf_config(config) | settings | factors

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        if keys.get("expert_shared_feed_forward_length", int, 0):
            raise UnsupportedModel(f"{keys.origin} is a Granite with shared experts, which is not supported")
        factors = {field: keys.get(key, float) for field, (_, key) in _FACTORS.items() if key in keys}
        spec = experts.read_gguf(keys, tensors, keys.get("feed_forward_length", int))
        return super().read_gguf_config(keys.updated({"expert_count": None}), tensors) | factors | {"experts": spec}

    def write_gguf_config(self, config: Any) -> dict[str, Any]:
        factors = {key: float(getattr(config, field)) for field, (_, key) in _FACTORS.items()}
        return super().write_gguf_config(config) | experts.gguf_keys(config.experts) | factors

    def for_folder(self, config: Any, tensors: dict[str, Selection]) -> tuple[Config, dict[str, Selection]]:
        return experts.regrouped(_with_experts_width(config), tensors, joined=True)

    def for_gguf(self, config: Any, tensors: dict[str, Selection]) -> tuple[Config, dict[str, Selection]]:
        return experts.regrouped(_with_experts_width(config), tensors, joined=False)

    def llama_cpp_assumes(self, config: Any) -> list[str]:
        return assumes_no_logit_cap(config)


def _with_experts_width(config: GraniteConfig) -> GraniteConfig:
    """The model has no dense FFN, and files state the experts' width as the FFN's."""
    return replace(config, ffn_widths=(config.experts.width,) * config.layers)
