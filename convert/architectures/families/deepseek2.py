"""DeepSeek-V2's checkpoint formats. A folder has a tensor for each expert, and joins k_b and v_b as kv_b_proj."""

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
    config_class = DeepSeek2Config
    model_class = DeepSeek2
    hf_model_types = ("deepseek_v2",)
    hf_class = "DeepseekV2ForCausalLM"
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
        unsupported = [key for key, usual in _USUAL.items() if key in settings and settings.raw(key) != usual]
        if method not in ("greedy", "group_limited_greedy"):
            unsupported.append("topk_method")
        if unsupported:
            key = unsupported[0]
            raise UnsupportedModel(f"{settings.origin} sets {key} to {settings.raw(key)!r}, which is not supported")
        sizes = {field: settings.get(key, int, 0) for field, (key, _) in _SIZES.items()}
        head_dim = settings.get("qk_nope_head_dim", int) + sizes["rotated_size"]
        scaling, without_yarn = yarn.read_hf(settings)
        values = super().read_hf_config(without_yarn.updated({"head_dim": head_dim, "num_key_value_heads": 1}))
        values |= sizes
        values["value_size"] = settings.get("v_head_dim", int)
        values["yarn"] = scaling
        values["experts"] = ExpertsSpec(
            count=settings.get("n_routed_experts", int),
            used=settings.get("num_experts_per_tok", int),
            width=settings.get("moe_intermediate_size", int),
        )
        values["expert_scale"] = settings.get("routed_scaling_factor", float, 1.0)
        if method == "greedy":
            values["groups"] = (1, 1)
        else:
            values["groups"] = (settings.get("n_group", int), settings.get("topk_group", int))
        return values

    def write_hf_config(self, config: Any) -> dict[str, Any]:
        settings = super().write_hf_config(config)
        groups, used = config.groups
        scaling = settings.pop("rope_scaling") or yarn.write_hf(config.yarn)
        rope = {"rope_theta": settings.pop("rope_theta")} | scaling
        settings |= {key: getattr(config, field) for field, (key, _) in _SIZES.items()}
        return settings | {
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

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        is_v3 = keys.get("expert_gating_func", int, 1) > 1 or keys.get("expert_weights_norm", bool, False)
        if is_v3 or "attention.temperature_scale" in keys or any("exp_probs_b" in name for name in tensors):
            raise UnsupportedModel(f"{keys.origin} is a DeepSeek-V3 or a relative, and only DeepSeek-V2 is supported")
        size, value_size = _head_sizes(keys)
        scaling, plain = yarn.read_gguf(keys, unit=0.1, usual_mscale=None)
        # The shared reader refuses experts and partial RoPE, and looks at attn_q, which a low-rank query replaces.
        plain_keys = {"expert_count": None, "rope.dimension_count": None, "attention.key_length": size}
        stand_in = {"blk.0.attn_q.weight": Stored(torch.empty(size, 0))}
        groups = keys.get("expert_group_count", int, 1) or 1
        used_groups = keys.get("expert_group_used_count", int, 1) or 1
        return super().read_gguf_config(plain.updated(plain_keys), stand_in | dict(tensors)) | {
            **{field: keys.get(key, int, 0) for field, (_, key) in _SIZES.items()},
            "kv_heads": 1,
            "value_size": value_size,
            "yarn": scaling,
            "experts": experts.read_gguf(keys, tensors, keys.get("expert_feed_forward_length", int)),
            "expert_scale": keys.get("expert_weights_scale", float, 1.0),
            "groups": (groups, used_groups),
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
        ours: dict[str, Stored] = {}
        stacks: dict[str, dict[int, Stored]] = {}
        for name, tensor in tensors.items():
            expert = _ONE_EXPERT.fullmatch(name)
            if expert:
                stacks.setdefault(f"{expert[1]}.{expert[3]}", {})[int(expert[2])] = tensor
            elif name.endswith("kv_b_proj.weight"):
                ours |= _split_kv_b(name, tensor, config.head_dim - config.rotated_size, config.value_size)
            else:
                ours[name] = tensor
        for name, stack in stacks.items():
            if sorted(stack) != list(range(config.experts.count)) or len({t.shape for t in stack.values()}) > 1:
                raise BadCheckpoint(f"the folder lacks an expert's part of {name}, or has one of another shape")
            parts = [stack[expert] for expert in sorted(stack)]
            if len({part.packing for part in parts}) > 1:
                parts = [Stored(part.dequantize()) for part in parts]
            ours[name] = Stored(torch.cat([part.data for part in parts]), parts[0].packing)
            stack[0].release()
        return ours

    def from_gguf(self, tensors: dict[str, Stored], keys: Fields) -> dict[str, Stored]:
        """Older files have k_b and v_b joined, as a folder has."""
        ours = {name: tensor for name, tensor in tensors.items() if "attn_kv_b" not in name}
        for name in tensors.keys() - ours.keys():
            size, value_size = _head_sizes(keys)
            plain_size = size - keys.get("rope.dimension_count", int)
            ours = _split_kv_b(name, tensors[name], plain_size, value_size) | ours
        return ours

    def for_folder(self, config: Any, tensors: dict[str, Selection]) -> tuple[Config, dict[str, Selection]]:
        config, apart = experts.regrouped(config, tensors, joined=False)
        theirs = {}
        for name, tensor in apart.items():
            if ".experts." in name:
                for expert, rows in enumerate(torch.arange(tensor.shape[0]).view(config.experts.count, -1)):
                    theirs[name.replace(".experts.", f".experts.{expert}.")] = tensor.with_rows(rows)
            elif "k_b_proj" in name:
                k = _by_head(tensor, config.heads)
                v = _by_head(apart[name.replace("k_b", "v_b")], config.heads)
                theirs[name.replace("k_b", "kv_b")] = Selection(name, Stored(torch.cat([k.mT, v], 1).flatten(0, 1)))
            elif "v_b_proj" not in name:
                theirs[name] = tensor
        return config, theirs

    def gguf_row_order(self, name: str, rows: int, config: Any) -> None:
        """Unlike Llama's, no rows are reordered."""
        return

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
    """The sizes of a head's key and value. In newer files, the keys without _mla give the sizes in the cache."""
    key = keys.get("attention.key_length_mla", int, 0) or keys.get("attention.key_length", int)
    value = keys.get("attention.value_length_mla", int, 0) or keys.get("attention.value_length", int)
    return key, value


def _split_kv_b(name: str, tensor: Stored, plain_size: int, value_size: int) -> dict[str, Stored]:
    """kv_b [heads * (plain + value), latent] -> k_b [heads * latent, plain] and v_b [heads * value, latent]

    plain_size: of the part of a key that RoPE does not rotate.
    """
    if len(tensor.shape) != 2 or min(plain_size, value_size) < 1 or tensor.shape[0] % (plain_size + value_size):
        raise BadCheckpoint(f"tensor {name} has shape {list(tensor.shape)}, which is not that of whole heads")
    k, v = tensor.data.unflatten(0, (-1, plain_size + value_size)).split([plain_size, value_size], 1)
    if tensor.packing:  # packed rows cannot be transposed
        k = Stored(k, tensor.packing).dequantize()
    return {
        name.replace("kv_b", "k_b"): Stored(k.mT.flatten(0, 1)),
        name.replace("kv_b", "v_b"): replace(tensor, data=v.flatten(0, 1).contiguous(), file=None),
    }


def _by_head(matrix: Selection, heads: int) -> torch.Tensor:
    """[heads * rows, columns] -> dense [heads, rows, columns]"""
    stored = matrix.whole()
    values = stored.dequantize() if stored.packing else stored.data
    return values.unflatten(0, (heads, -1))
