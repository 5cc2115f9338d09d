"""Llama's checkpoint formats. There are no keys for sliding layers, and GGUF interleaves RoPE's two halves."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...model import Config, Llama, LlamaConfig
from ..checkpoint import Stored
from ..fields import Fields
from .base import Architecture
from .gguf_keys import PATTERN, inserted

_NOT_IN_HF = re.compile("layer_types|sliding_window|rope_local_base_freq|query_pre_attn_scalar|final_logit_softcapping")
_70B_LAYERS = 80


class LlamaFiles(Architecture):
    config_class: ClassVar[Any] = LlamaConfig
    model_class: ClassVar[Any] = Llama
    hf_model_types: ClassVar[Any] = ("llama",)
    hf_class = "LlamaForCausalLM"
    hf_needs_whole_heads = True
    query_weights = ("self_attn.q_proj.weight", "self_attn.q_b_proj.weight")

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        return super().read_hf_config(settings.updated({"layer_types": None, "sliding_window_pattern": None}))

    def write_hf_config(self, config: LlamaConfig) -> dict[str, Any]:
        return {key: value for key, value in super().write_hf_config(config).items() if not _NOT_IN_HF.fullmatch(key)}

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        if not isinstance(keys.raw(PATTERN), list):
            keys = keys.updated({PATTERN: None})
        return super().read_gguf_config(keys, tensors)

    def write_gguf_config(self, config: LlamaConfig) -> dict[str, Any]:
        keys = {k: value for k, value in super().write_gguf_config(config).items() if not re.search("sliding|swa", k)}
        return inserted(keys, "attention.layer_norm_rms_epsilon", {"rope.dimension_count": config.head_dim})

    def gguf_row_order(self, name: str, rows: int, config: LlamaConfig) -> Tensor | None:
        if not name.endswith(("q_proj.weight", "k_proj.weight")):
            return None
        return torch.arange(rows).view(-1, 2, config.head_dim // 2).transpose(1, 2).flatten()

    def mixed_type(self, gguf_name: str, kind: str, config: LlamaConfig) -> str:
        is_70b = config.layers == _70B_LAYERS and config.heads > config.kv_heads
        if is_70b and kind in ("Q3_K", "Q4_K") and gguf_name.endswith("attn_v.weight"):
            return "Q5_K"  # as in llama.cpp: with grouped heads V is small, so more bits cost little
        return kind

    def llama_cpp_assumes(self, config: Any) -> list[str]:
        return super().llama_cpp_assumes(config) + assumes_no_logit_cap(config)


def assumes_no_logit_cap(config: Config) -> list[str]:
    return ["no logit cap"] if config.logit_cap else []
