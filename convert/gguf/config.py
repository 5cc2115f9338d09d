"""A model's `Config` from GGUF metadata in any of its dialects, and back."""

import math
import re
from pathlib import Path
from typing import Any

from ...errors import BadCheckpoint, UnsupportedModel
from ...model import Config
from ..checkpoint import Stored, check_layer_count, make_config
from ..fields import Fields

ROPE_FACTORS = "rope_freqs.weight"
_GEMMA3_27B_LAYERS = 62  # the one Gemma 3 that scales attention otherwise, which its file does not record
# What llama.cpp takes for granted in Gemma 3n, so that a file need not say it.
OWNING_LAYERS, SPARSE_LAYERS, SPARSITY_QUANTILE = 20, 10, 1.6448533535003662


def matrix_shape(path: Path, tensors: dict[str, Stored], name: str) -> tuple[int, ...]:
    if name not in tensors:
        raise BadCheckpoint(f"{path} lacks the tensor {name}")
    if len(tensors[name].shape) != 2:
        raise BadCheckpoint(f"{path}: tensor {name} has shape {list(tensors[name].shape)}, not a matrix's")
    return tensors[name].shape


def read_config(path: Path, architecture: str, metadata: Fields, tensors: dict[str, Stored]) -> Config:
    def rows(name: str) -> int:
        return matrix_shape(path, tensors, name)[0]

    fields = Fields(metadata.values, path, f"{architecture}.")
    layers = fields.get("block_count", int)
    check_layer_count(path, layers, len(tensors))
    hidden, heads = fields.get("embedding_length", int), fields.uniform("attention.head_count", int, layers)
    head_dim = fields.get("attention.key_length", int, rows("blk.0.attn_q.weight") // max(heads, 1))
    if fields.get("expert_count", int, 0) or fields.get("rope.dimension_count", int, head_dim) != head_dim:
        raise UnsupportedModel(f"{path} uses experts or partial RoPE, which are not supported")
    scale = _attention_scale(architecture, layers, hidden / max(heads, 1), head_dim)
    gemma3n = architecture == "gemma3n"
    stored_widths = (rows(f"blk.{layer}.ffn_up.weight") for layer in range(layers))
    values: dict[str, Any] = {
        "architecture": architecture,
        "vocab_size": rows("token_embd.weight"),
        "hidden_size": hidden,
        "ffn_widths": fields.per_layer("feed_forward_length", int, layers, stored_widths),
        "heads": heads,
        "kv_heads": fields.uniform("attention.head_count_kv", int, layers, heads),
        "head_dim": head_dim,
        "context_length": fields.get("context_length", int),
        "sliding": _sliding_layers(fields, architecture, layers),
        "window": fields.get("attention.sliding_window", int, 0),
        "norm_eps": fields.get("attention.layer_norm_rms_epsilon", float, 1e-6),
        "attention_scale": fields.get("attention.scale", float, scale),
        "rope_base": fields.get("rope.freq_base", float, 1e4 if architecture == "llama" else 1e6),
        "rope_base_sliding": fields.get("rope.freq_base_swa", float, fields.get("rope.freq_base_local", float, 1e4)),
        "rope_stretch": _rope_stretch(fields, tensors, min(head_dim, rows("blk.0.attn_q.weight"))),
        "logit_cap": fields.get("final_logit_softcapping", float, 30.0 if gemma3n else 0.0) or None,
    }
    if gemma3n:
        quantiles = fields.per_layer("activation_sparsity_scale", float, layers, default_sparsity(layers))
        values |= {
            "shared_kv_layers": fields.get("attention.shared_kv_layers", int, max(layers - OWNING_LAYERS, 0)),
            "sparsity_quantiles": tuple(None if q == -math.inf else q for q in quantiles),
            "streams": fields.get("altup.num_inputs", int, rows("blk.0.altup_router.weight")),
            "active_stream": fields.get("altup.active_idx", int, 0),
            "laurel_rank": rows("blk.0.laurel_l.weight"),
            "per_layer_size": fields.get("embedding_length_per_layer_input", int, rows("blk.0.inp_gate.weight")),
            "per_layer_vocab_size": rows("per_layer_token_embd.weight"),
        }
    return make_config(path, **values)


def default_sparsity(layers: int) -> list[float]:
    return [SPARSITY_QUANTILE if layer < SPARSE_LAYERS else -math.inf for layer in range(layers)]


def _sliding_layers(fields: Fields, architecture: str, layers: int) -> tuple[bool, ...]:
    key = "attention.sliding_window_pattern"
    if isinstance(fields.raw(key), list):
        return fields.per_layer(key, bool, layers)
    if architecture == "llama" or (architecture == "gemma3" and not fields.raw("attention.sliding_window")):
        return (False,) * layers
    period = fields.get(key, int, 5 if architecture == "gemma3n" else 6)
    return tuple(period < 1 or (layer + 1) % period != 0 for layer in range(layers))


def _rope_stretch(fields: Fields, tensors: dict[str, Stored], head_dim: int) -> tuple[float, ...]:
    if ROPE_FACTORS in tensors:
        return tuple(tensors[ROPE_FACTORS].dequantize().flatten()[:head_dim].tolist())
    kind = fields.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear"):
        raise UnsupportedModel(f"{fields.origin} uses {kind} RoPE scaling, which is not supported")
    factor = fields.get("rope.scaling.factor", float, fields.get("rope.scale_linear", float, 1.0))
    return () if kind == "none" or factor in (0, 1) else (factor,) * (head_dim // 2)


def default_attention_scale(config: Config) -> float:
    return _attention_scale(config.architecture, config.layers, config.hidden_size / config.heads, config.head_dim)


def _attention_scale(architecture: str, layers: int, hidden_per_head: float, head_dim: int) -> float:
    """What llama.cpp assumes."""
    scaled_by = hidden_per_head if (architecture, layers) == ("gemma3", _GEMMA3_27B_LAYERS) else head_dim
    return 1.0 if architecture == "gemma3n" else max(scaled_by, 1) ** -0.5


def has_rope_factors(config: Config) -> bool:
    """Whether RoPE scaling takes a tensor, because one number in the metadata cannot describe it."""
    return len(set(config.rope_stretch)) > 1


def config_metadata(config: Config) -> dict[str, Any]:
    """The keys that llama.cpp's converter writes, and any more that `read_config` needs to find this config."""
    architecture = config.architecture
    keys: dict[str, Any] = {
        "block_count": config.layers,
        "context_length": config.context_length,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.ffn_widths[0] if len(set(config.ffn_widths)) == 1 else list(config.ffn_widths),
    }
    if architecture == "gemma3n":
        keys |= {
            "embedding_length_per_layer_input": config.per_layer_size,
            "altup.active_idx": config.active_stream,
            "altup.num_inputs": config.streams,
            "activation_sparsity_scale": [-math.inf if q is None else q for q in config.sparsity_quantiles],
        }
    keys |= {
        "final_logit_softcapping": float(config.logit_cap or 0),
        "rope.freq_base": float(config.rope_base),
        "rope.freq_base_swa": float(config.rope_base_sliding),
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.norm_eps),
        "attention.sliding_window": config.window,
        "attention.sliding_window_pattern": list(config.sliding),
    }
    if architecture == "gemma3n":
        keys["attention.shared_kv_layers"] = config.shared_kv_layers
    elif architecture == "llama":
        keys = {key: value for key, value in keys.items() if not re.search("sliding|swa", key)}
        keys["rope.dimension_count"] = config.head_dim
    if architecture != "gemma3n" and not config.logit_cap:
        del keys["final_logit_softcapping"]
    if config.rope_stretch and not has_rope_factors(config):
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(config.rope_stretch[0])}
    if config.attention_scale != default_attention_scale(config):
        keys["attention.scale"] = float(config.attention_scale)
    return {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}
