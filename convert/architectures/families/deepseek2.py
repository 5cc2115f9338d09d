"""DeepSeek-V2 in files. A folder has a tensor for each expert, and one for both halves of the latent's expansion."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ....errors import BadCheckpoint, UnsupportedModel
from ....model import Config
from ....model.families.deepseek2 import DeepSeek2, DeepSeek2Config
from ....model.specs import ExpertsSpec
from ...checkpoint import Stored
from ...fields import Fields
from ...selection import Selection
from .. import experts
from ..base import Architecture
from ..hf_keys import short
from ..llama import LlamaFiles, assumes_no_logit_cap
from ..name_map import NameMap
from . import yarn

# Each field's key in config.json, and in GGUF.
_SIZES = {
    "latent_size": ("kv_lora_rank", "attention.kv_lora_rank"),
    "rotated_size": ("qk_rope_head_dim", "rope.dimension_count"),
    "dense_layers": ("first_k_dense_replace", "leading_dense_block_count"),
    "shared_experts": ("n_shared_experts", "expert_shared_count"),
    "query_rank": ("q_lora_rank", "attention.q_lora_rank"),
}
_USUAL = {"scoring_func": "softmax", "norm_topk_prob": False, "moe_layer_freq": 1}
_ONE_EXPERT = re.compile(r"(layers\.\d+\.experts)\.(\d+)\.(\w+\.weight)")
_LITE_LAYERS = (26, 27)


class DeepSeek2Files(LlamaFiles):
    config_class, model_class = DeepSeek2Config, DeepSeek2
    hf_model_types, hf_class = ("deepseek_v2",), "DeepseekV2ForCausalLM"
    hf_spelling = NameMap({"router": "mlp.gate", "experts": "mlp.experts", "shared_experts": "mlp.shared_experts"})
    gguf_modules = {
        **Architecture.gguf_modules,
        **experts.GGUF_MODULES,
        **{f"self_attn.{each}_proj": f"attn_{each}" for each in ("q_a", "q_b", "k_b", "v_b")},
        **{f"self_attn.{each}_layernorm": f"attn_{each}_norm" for each in ("q_a", "kv_a")},
        **{f"shared_experts.{each}_proj": f"ffn_{each}_shexp" for each in ("gate", "up", "down")},
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    }
    always_float32 = experts.ROUTER
    unadaptable = (*Architecture.unadaptable, "kv_b_proj")
    llama_cpp_never_adapts = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "lm_head")

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        method = settings.get("topk_method", str, "greedy")
        odd = [key for key, usual in _USUAL.items() if key in settings and settings.raw(key) != usual]
        if odd := odd + ["topk_method"] * (method not in ("greedy", "group_limited_greedy")):
            raise UnsupportedModel(
                f"{settings.origin} sets {odd[0]} to {settings.raw(odd[0])!r}, which is not supported"
            )
        sizes = {field: settings.get(key, int, 0) for field, (key, _) in _SIZES.items()}
        size, (stretched, plain) = settings.get("qk_nope_head_dim", int) + sizes["rotated_size"], yarn.read_hf(settings)
        mixture = (
            settings.get(key, int) for key in ("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size")
        )
        return (
            super().read_hf_config(plain.updated({"head_dim": size, "num_key_value_heads": 1}))
            | sizes
            | {
                "value_size": settings.get("v_head_dim", int),
                "yarn": stretched,
                "experts": ExpertsSpec(*mixture),  # type: ignore[arg-type]
                "expert_scale": settings.get("routed_scaling_factor", float, 1.0),
                "groups": (1, 1)
                if method == "greedy"
                else (settings.get("n_group", int), settings.get("topk_group", int)),
            }
        )

    def write_hf_config(self, config: Any) -> dict[str, Any]:
        settings, (groups, used) = super().write_hf_config(config), config.groups
        rope = {"rope_theta": settings.pop("rope_theta")} | (settings.pop("rope_scaling") or yarn.write_hf(config.yarn))
        return (
            settings
            | {key: getattr(config, field) for field, (key, _) in _SIZES.items()}
            | {
                "q_lora_rank": config.query_rank or None,
                "head_dim": config.rotated_size,
                "num_key_value_heads": config.heads,
                "qk_nope_head_dim": config.head_dim - config.rotated_size,
                "v_head_dim": config.value_size,
                "rope_parameters": rope,
                "n_routed_experts": config.experts.count,
                "num_experts_per_tok": config.experts.used,
                "moe_intermediate_size": config.experts.width,
                "routed_scaling_factor": short(config.expert_scale),
                "topk_method": "greedy" if groups == used else "group_limited_greedy",
                "n_group": groups,
                "topk_group": used,
            }
        )

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        is_later = keys.get("expert_gating_func", int, 1) > 1 or keys.get("expert_weights_norm", bool, False)
        if is_later or "attention.temperature_scale" in keys or any("exp_probs_b" in name for name in tensors):
            raise UnsupportedModel(f"{keys.origin} is a DeepSeek-V3 or a relative, and only DeepSeek-V2 is supported")
        (size, value_size), (stretched, plain) = _head_sizes(keys), yarn.read_gguf(keys, unit=0.1, usual_mscale=None)
        plain_keys = dict.fromkeys(("expert_count", "rope.dimension_count")) | {"attention.key_length": size}
        rows = {"blk.0.attn_q.weight": Stored(torch.empty(size, 0))}  # which the keys of all architectures go by
        groups = keys.get("expert_group_count", int, 1) or 1, keys.get("expert_group_used_count", int, 1) or 1
        return super().read_gguf_config(plain.updated(plain_keys), rows | dict(tensors)) | {
            **{field: keys.get(key, int, 0) for field, (_, key) in _SIZES.items()},
            "kv_heads": 1,
            "value_size": value_size,
            "yarn": stretched,
            "experts": experts.read_gguf(keys, tensors, keys.get("expert_feed_forward_length", int)),
            "expert_scale": keys.get("expert_weights_scale", float, 1.0),
            "groups": groups,
        }

    def write_gguf_config(self, config: Any) -> dict[str, Any]:
        return super().write_gguf_config(config) | {
            **{key: getattr(config, field) for field, (_, key) in _SIZES.items()},
            **experts.gguf_keys(config.experts),
            **yarn.write_gguf(config.yarn, unit=0.1, usual_mscale=None),
            "attention.key_length": config.latent_size + config.rotated_size,
            "attention.value_length": config.latent_size,
            "attention.key_length_mla": config.head_dim,
            "attention.value_length_mla": config.value_size,
            "expert_feed_forward_length": config.experts.width,
            "expert_weights_scale": float(config.expert_scale),
            "expert_group_count": config.groups[0],
            "expert_group_used_count": config.groups[1],
        }

    def from_folder(self, tensors: dict[str, Stored], config: Any) -> dict[str, Stored]:
        """The experts are copied into one tensor, so they do not stay mapped."""
        ours, stacks = dict[str, Stored](), dict[str, dict[int, Stored]]()
        for name, tensor in tensors.items():
            if expert := _ONE_EXPERT.fullmatch(name):
                stacks.setdefault(f"{expert[1]}.{expert[3]}", {})[int(expert[2])] = tensor
            elif name.endswith("kv_b_proj.weight"):
                halves = _halves(name, tensor, config.head_dim - config.rotated_size, config.value_size)
                ours |= {name.replace("kv_b", half): each for half, each in zip(("k_b", "v_b"), halves, strict=True)}
            else:
                ours[name] = tensor
        for name, stack in stacks.items():
            if sorted(stack) != list(range(config.experts.count)) or len({t.shape for t in stack.values()}) > 1:
                raise BadCheckpoint(f"the folder lacks an expert's part of {name}, or has one of another shape")
            ours[name] = Stored(torch.cat([stack[expert].data for expert in sorted(stack)]))
            stack[0].release()
        return ours

    def from_gguf(self, tensors: dict[str, Stored], keys: Fields) -> dict[str, Stored]:
        """Older files have the expansion whole."""
        ours = {name: tensor for name, tensor in tensors.items() if "attn_kv_b" not in name}
        for name in tensors.keys() - ours.keys():
            size, value_size = _head_sizes(keys)
            halves = _halves(name, tensors[name], size - keys.get("rope.dimension_count", int), value_size)
            ours = {name.replace("kv_b", half): each for half, each in zip(("k_b", "v_b"), halves, strict=True)} | ours
        return ours

    def for_folder(self, config: Any, tensors: dict[str, Selection]) -> tuple[Config, dict[str, Selection]]:
        (config, apart), theirs = experts.regrouped(config, tensors, joined=False), {}
        for name, tensor in apart.items():
            if ".experts." in name:
                for expert, rows in enumerate(torch.arange(tensor.shape[0]).view(config.experts.count, -1)):
                    theirs[name.replace(".experts.", f".experts.{expert}.")] = tensor.with_rows(rows)
            elif "k_b_proj" in name:
                halves = (apart[each].whole() for each in (name, name.replace("k_b", "v_b")))
                k, v = ((x.dequantize() if x.packing else x.data).unflatten(0, (config.heads, -1)) for x in halves)
                theirs[name.replace("k_b", "kv_b")] = Selection(name, Stored(torch.cat([k.mT, v], 1).flatten(0, 1)))
            elif "v_b_proj" not in name:
                theirs[name] = tensor
        return config, theirs

    def gguf_row_order(self, name: str, rows: int, config: Any) -> None:
        return None

    def with_layers(self, config: Any, kept: list[int]) -> dict[str, Any]:
        return super().with_layers(config, kept) | {"dense_layers": sum(i < config.dense_layers for i in kept)}

    def llama_cpp_assumes(self, config: Any) -> list[str]:
        is_lite = config.layers in _LITE_LAYERS
        has_mscale = config.yarn is None or config.yarn.mscale_all_dim > 0
        scale = self.assumed_scale(vars(config))
        held = {
            "that a token may choose among all experts": config.groups[0] == config.groups[1],
            "that a model of 26 or 27 layers has no query rank": not (is_lite and config.query_rank),
            "that the latent's norm has the epsilon of the others": math.isclose(config.norm_eps, 1e-6, rel_tol=1e-6),
            f"an attention scale of {scale:.4g}": math.isclose(config.attention_scale, scale, rel_tol=1e-6),
            "that YaRN has an mscale_all_dim": has_mscale,
        }
        broken = [text for text, holds in held.items() if not holds]
        return broken + assumes_no_logit_cap(config) + yarn.llama_cpp_assumes(config.yarn, None)


def _head_sizes(keys: Fields) -> tuple[int, int]:
    """Of a head's key and value. Newer files have the cache's under the usual keys."""
    key, value = (
        keys.get(f"attention.{each}_length_mla", int, 0) or keys.get(f"attention.{each}_length", int)
        for each in ("key", "value")
    )
    return key, value


def _halves(name: str, tensor: Stored, plain_size: int, value_size: int) -> tuple[Stored, Stored]:
    """[heads * (plain + value), latent] -> [heads * latent, plain] and [heads * value, latent]"""
    if len(tensor.shape) != 2 or min(plain_size, value_size) < 1 or tensor.shape[0] % (plain_size + value_size):
        raise BadCheckpoint(f"tensor {name} has shape {list(tensor.shape)}, which is not that of whole heads")
    k, v = tensor.data.unflatten(0, (-1, plain_size + value_size)).split([plain_size, value_size], 1)
    keys = Stored(k, tensor.packing).dequantize() if tensor.packing else k
    return Stored(keys.mT.flatten(0, 1)), replace(tensor, data=v.flatten(0, 1).contiguous(), file=None)
