"""RWKV-7's checkpoint formats. A folder has the layout of flash-linear-attention."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ....errors import InvalidArgument, UnsupportedModel
from ....model import Config
from ....model.families.rwkv7 import RWKV7, RWKV7Config
from ....text import ChatTemplate
from ...checkpoint import Checkpoint, Stored
from ...fields import Fields
from ...selection import Selection
from ..base import Architecture
from ..gguf_keys import matrix_rows
from ..hf_keys import short
from ..name_map import NameMap

_CONTEXT = 1 << 20  # a recurrent model has no limit of its own
_MIXED = "rwkvag"  # the six token-shift vectors, in the order in which x_x stacks them
# Each field's key in config.json, and in GGUF.
_RANKS = {
    "decay_rank": ("decay_low_rank_dim", "attention.decay_lora_rank"),
    "rate_rank": ("a_low_rank_dim", "attention.iclr_lora_rank"),
    "value_rank": ("v_low_rank_dim", "attention.value_residual_mix_lora_rank"),
    "gate_rank": ("gate_low_rank_dim", "attention.gate_lora_rank"),
}
_USUAL = {"hidden_act": "sqrelu", "norm_first": True, "norm_bias": True, "attn": None}
# llama.cpp requires layer 0's value-mixing tensors, but never uses them.
_FIRST_VALUE_MIX = {f"blk.0.time_mix_v{i}.weight": f"blk.0.time_mix_a{i}.weight" for i in range(3)}


class RWKV7Files(Architecture):
    config_class = RWKV7Config
    model_class = RWKV7
    hf_model_types = ("rwkv7",)
    hf_class = "RWKV7ForCausalLM"
    hf_defaults = {"head_dim": 64, "norm_eps": 1e-5, "tie_word_embeddings": False}
    hf_spelling = NameMap(
        {"embed_tokens": "embeddings", "embed_norm": "layers.0.pre_norm", "inward": "lora.0", "outward": "lora.2"}
        | {"mlp.up_proj": "ffn.key", "mlp.down_proj": "ffn.value", "layers.#.x_k": "layers.#.ffn.x_k"}
    )
    gguf_modules = {
        **Architecture.gguf_modules,
        **{f"attn.{each}_lora.inward": f"time_mix_{each}1" for each in "wavg"},
        **{f"attn.{each}_lora.outward": f"time_mix_{each}2" for each in "wavg"},
        **{f"attn.{each[0]}_proj": f"time_mix_{each}" for each in ("receptance", "key", "value", "output")},
        **{f"attn.{each}": f"time_mix_{each}" for each in ("k_k", "k_a", "r_k")},
        "attn.x_x": "time_mix_lerp_fused",
        "attn.g_norm": "time_mix_ln",
        "embed_norm": "token_embd_norm",
        "attn_norm": "attn_norm",
        "ffn_norm": "attn_norm_2",
        "x_k": "channel_mix_lerp_k",
        "mlp.up_proj": "channel_mix_key",
        "mlp.down_proj": "channel_mix_value",
    }
    gguf_copies = _FIRST_VALUE_MIX
    never_quantized = tuple(f"time_mix_{each}{i}" for each in "wavg" for i in (1, 2))
    always_float32 = ("lerp_fused", "attn.x_")
    llama_cpp_never_adapts = ("_lora.",)

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        hidden = settings.get("hidden_size", int)
        layers = settings.get("num_hidden_layers", int)
        unsupported = [key for key, usual in _USUAL.items() if settings.raw(key) not in (None, usual)]
        if any(size != hidden for size in settings.items("value_dim", int, [])):
            unsupported.append("value_dim")
        if unsupported:
            key = unsupported[0]
            raise UnsupportedModel(f"{settings.origin} sets {key} to {settings.raw(key)!r:.40}, which is not supported")
        head_dim = settings.get("head_dim", int)
        width = settings.get("intermediate_size", int, 4 * hidden)
        return _shapes(layers, hidden, head_dim, width) | {
            **{field: settings.get(key, int) for field, (key, _) in _RANKS.items()},
            "vocab_size": settings.get("vocab_size", int),
            "norm_eps": settings.get("norm_eps", float),
            "tied_head": settings.get("tie_word_embeddings", bool),
        }

    def write_hf_config(self, config: RWKV7Config) -> dict[str, Any]:
        return {key: getattr(config, field) for field, (key, _) in _RANKS.items()} | {
            "vocab_size": config.vocab_size,
            "hidden_size": config.hidden_size,
            "num_hidden_layers": config.layers,
            "head_dim": config.head_dim,
            "intermediate_size": config.ffn_widths[0],
            "value_dim": [config.hidden_size] * config.layers,
            "norm_eps": short(config.norm_eps),
            "tie_word_embeddings": config.tied_head,
        }

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        shapes = _shapes(
            layers=keys.get("block_count", int),
            hidden=keys.get("embedding_length", int),
            size=keys.get("wkv.head_size", int),
            width=keys.get("feed_forward_length", int),
        )
        return shapes | {
            **{field: keys.get(key, int) for field, (_, key) in _RANKS.items()},
            "vocab_size": matrix_rows(keys.origin, tensors, "token_embd.weight"),
            "norm_eps": keys.get("attention.layer_norm_epsilon", float),
        }

    def write_gguf_config(self, config: RWKV7Config) -> dict[str, Any]:
        return {key: getattr(config, field) for field, (_, key) in _RANKS.items()} | {
            "block_count": config.layers,
            "context_length": config.context_length,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.ffn_widths[0],
            "wkv.head_size": config.head_dim,
            "attention.head_count": 0,
            "attention.layer_norm_epsilon": float(config.norm_eps),
        }

    def gguf_name(self, name: str) -> str:
        """GGUF calls the bias of a low-rank pair its weight 0, as in time_mix_w0."""
        theirs = super().gguf_name(name)
        return theirs.replace("2.bias", "0.weight") if "_lora." in name else theirs

    def from_folder(self, tensors: dict[str, Stored], config: RWKV7Config) -> dict[str, Stored]:
        """Newer folders have the six mixing vectors apart."""
        ours = {name: tensor for name, tensor in tensors.items() if not name.startswith("layers.0.attn.v_lora")}
        for layer in range(config.layers):
            names = [f"layers.{layer}.attn.x_{each}" for each in _MIXED]
            if all(name in ours for name in names):
                ours[f"layers.{layer}.attn.x_x"] = Stored(torch.cat([ours.pop(name).data.flatten() for name in names]))
        return {name: _shaped(name, tensor) for name, tensor in ours.items()}

    def from_gguf(self, tensors: dict[str, Stored], keys: Fields) -> dict[str, Stored]:
        return {name: _shaped(name, tensor) for name, tensor in tensors.items() if name not in _FIRST_VALUE_MIX}

    def for_folder(self, config: RWKV7Config, tensors: dict[str, Selection]) -> tuple[Config, dict[str, Selection]]:
        theirs = {name: tensor for name, tensor in tensors.items() if not name.endswith("x_x")}
        for name, tensor in tensors.items():
            if name.endswith("x_x"):
                for index, letter in enumerate(_MIXED):
                    theirs[name.removesuffix("x") + letter] = Selection(name, tensor.stored[index])
            elif name.endswith("r_k"):
                theirs[name] = Selection(name, Stored(tensor.stored.data.view(config.heads, -1)))
        return config, theirs

    def completed(self, checkpoint: Checkpoint) -> Checkpoint:
        """Uses the built-in World template, because the copies in files do not say what ends a reply."""
        is_usual = checkpoint.chat_template is None or "Assistant:" in checkpoint.chat_template.source
        return replace(checkpoint, chat_template=ChatTemplate.find("rwkv-world")) if is_usual else checkpoint

    def with_layers(self, config: RWKV7Config, kept: list[int]) -> dict[str, Any]:
        if 0 not in kept:
            raise InvalidArgument("cannot prune layer 0: every later layer mixes its values in")
        return super().with_layers(config, kept)

    def llama_cpp_assumes(self, config: RWKV7Config) -> list[str]:
        held = {
            "a head of its own": not config.tied_head,
            "heads of 64": config.head_dim == 64,
            "a norm epsilon of 1e-5": math.isclose(config.norm_eps, 1e-5, rel_tol=1e-6),
        }
        return [text for text, holds in held.items() if not holds]


def _shapes(layers: int, hidden: int, size: int, width: int) -> dict[str, Any]:
    heads = {"heads": hidden // max(size, 1), "kv_heads": 1, "head_dim": size, "context_length": _CONTEXT}
    return heads | {"hidden_size": hidden, "ffn_widths": (width,) * layers, "sliding": (False,) * layers}


def _shaped(name: str, tensor: Stored) -> Stored:
    """Writers differ in the axes that they give these vectors."""
    if name.endswith(("x_x", "lerp_fused.weight")) and tensor.data.numel() % len(_MIXED) == 0:
        return replace(tensor, data=tensor.data.reshape(len(_MIXED), 1, 1, -1))
    is_vector = name.endswith(("x_k", "k_k", "k_a", "r_k", "lerp_k.weight"))
    return replace(tensor, data=tensor.data.flatten()) if is_vector else tensor
