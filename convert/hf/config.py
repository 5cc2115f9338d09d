"""A model's `Config` from a Hugging Face config.json."""

import math
from pathlib import Path
from statistics import NormalDist
from typing import Any

from ...errors import BadCheckpoint, UnsupportedModel
from ...model import Config
from ..checkpoint import DENSE_TYPES, check_layer_count, make_config
from ..fields import Fields
from .names import text_tensor_names

_MODEL_TYPES = {
    "gemma3n": "gemma3n",
    "gemma3n_text": "gemma3n",
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
    "llama": "llama",
}

# transformers leaves a value out of a nested config when it equals these defaults of its own.
_GEMMA = {"head_dim": 256, "num_attention_heads": 8, "rms_norm_eps": 1e-6, "tie_word_embeddings": True}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3n": _GEMMA
    | {
        "vocab_size": 262_400,
        "hidden_size": 2048,
        "intermediate_size": 16_384,
        "num_hidden_layers": 35,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32_768,
        "sliding_window": 512,
        "sliding_window_pattern": 5,
        "final_logit_softcapping": 30.0,
    },
    "gemma3": _GEMMA
    | {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 256,
    },
    "llama": {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "tie_word_embeddings": False},
}
_UNSUPPORTED_OPTIONS = ("attention_bias", "mlp_bias", "attn_logit_softcapping", "use_bidirectional_attention")
_PER_LAYER_LISTS = ("layer_types", "intermediate_size", "activation_sparsity_pattern")


def read_architecture(outer: Fields) -> str:
    model_type = outer.get("model_type", str)
    if model_type not in _MODEL_TYPES:
        raise UnsupportedModel(f"{outer.origin} has the architecture {model_type!r}; supported: {', '.join(_DEFAULTS)}")
    return _MODEL_TYPES[model_type]


def claims_quantization(outer: Fields) -> bool:
    return "quantization_config" in outer or "quantization" in outer


def check_plain_weights(outer: Fields, types: dict[str, str]) -> None:
    """The tensors' types decide, because merging or unpacking a quantized model often leaves its config as it was."""
    name = next((name for name in text_tensor_names(types) if types[name] not in DENSE_TYPES), None)
    if name and claims_quantization(outer):
        raise UnsupportedModel(f"{outer.origin} is quantized by another library. Use the plain weights, or a GGUF")
    if name:
        raise UnsupportedModel(f"{outer.origin}: tensor {name} is {types[name]}; supported: {', '.join(DENSE_TYPES)}")


def read_config(path: Path, outer: Fields, tensor_count: int) -> Config:
    architecture = read_architecture(outer)
    fields = Fields(_DEFAULTS[architecture] | dict(outer.get("text_config", dict, outer.values)), path)
    _reject_unsupported(fields, architecture)
    layers = fields.get("num_hidden_layers", int)
    check_layer_count(path, layers, tensor_count)
    fields = _without_dropped_layers(fields, layers)
    hidden, heads = fields.get("hidden_size", int), fields.get("num_attention_heads", int)
    head_dim = fields.get("head_dim", int, hidden // max(heads, 1))
    scaled_by = 1 if architecture == "gemma3n" else fields.get("query_pre_attn_scalar", float, head_dim)
    rope = fields.section("rope_parameters")
    full_rope = Fields(dict(rope.get("full_attention", dict, rope.values)) | fields.get("rope_scaling", dict, {}), path)
    sliding_rope = rope.section("sliding_attention")
    if _rope_type(sliding_rope) != "default":
        raise UnsupportedModel(f"{path} scales RoPE on its sliding layers, which is not supported")
    base = full_rope.get("rope_theta", float, fields.get("rope_theta", float, 1e4 if architecture == "llama" else 1e6))
    values: dict[str, Any] = {
        "architecture": architecture,
        "vocab_size": fields.get("vocab_size", int),
        "hidden_size": hidden,
        "ffn_widths": fields.per_layer("intermediate_size", int, layers),
        "heads": heads,
        "kv_heads": fields.get("num_key_value_heads", int, heads),
        "head_dim": head_dim,
        "context_length": fields.get("max_position_embeddings", int),
        "sliding": (False,) * layers if architecture == "llama" else _sliding_layers(fields, layers),
        "window": fields.get("sliding_window", int, 0),
        "norm_eps": fields.get("rms_norm_eps", float),
        "attention_scale": scaled_by**-0.5 if scaled_by > 0 else 0.0,
        "rope_base": base,
        "rope_base_sliding": sliding_rope.get("rope_theta", float, fields.get("rope_local_base_freq", float, 1e4)),
        "logit_cap": fields.get("final_logit_softcapping", float, 0.0) or None,
        "tied_head": fields.get("tie_word_embeddings", bool),
    }
    if architecture == "gemma3n":
        values |= {
            "shared_kv_layers": fields.get("num_kv_shared_layers", int, 15),
            "sparsity_quantiles": _sparsity_quantiles(fields, layers),
            "streams": fields.get("altup_num_inputs", int, 4),
            "active_stream": fields.get("altup_active_idx", int, 0),
            "scale_corrected_output": fields.get("altup_correct_scale", bool, True),
            "laurel_rank": fields.get("laurel_rank", int, 64),
            "per_layer_size": fields.get("hidden_size_per_layer_input", int, 256),
            "per_layer_vocab_size": fields.get("vocab_size_per_layer_input", int, 262_144),
        }
    unscaled = make_config(path, **values)
    return make_config(path, **values, rope_stretch=rope_stretch(full_rope, unscaled))


def _reject_unsupported(fields: Fields, architecture: str) -> None:
    key, activation = ("hidden_act", "silu") if architecture == "llama" else ("hidden_activation", "gelu_pytorch_tanh")
    used = [option for option in _UNSUPPORTED_OPTIONS if fields.raw(option)]
    used += [key] * (fields.get(key, str, activation) != activation)
    used += ["partial_rotary_factor"] * (fields.get("partial_rotary_factor", float, 1.0) != 1)
    if used:
        raise UnsupportedModel(f"{fields.origin} sets {used[0]} to {fields.raw(used[0])!r}, which is not supported")


def _without_dropped_layers(fields: Fields, layers: int) -> Fields:
    """Scripts that drop layers, such as Google's slicing notebook, leave some lists too long."""
    lists = {key: fields.raw(key)[:layers] for key in _PER_LAYER_LISTS if isinstance(fields.raw(key), list)}
    return Fields(dict(fields.values) | lists, fields.origin)


def _sliding_layers(fields: Fields, layers: int) -> tuple[bool, ...]:
    if "layer_types" not in fields:
        period = fields.get("sliding_window_pattern", int)
        return tuple(period < 1 or (layer + 1) % period != 0 for layer in range(layers))
    kinds = fields.items("layer_types", str)
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise UnsupportedModel(f"{fields.origin} has layers of type {min(unknown)!r}, which is not supported")
    return tuple(kind == "sliding_attention" for kind in kinds)


def _sparsity_quantiles(fields: Fields, layers: int) -> tuple[float | None, ...]:
    default = [0.95 if layer < 10 < layers else 0.0 for layer in range(layers)]
    shares = fields.per_layer("activation_sparsity_pattern", float, layers, default)
    if not all(0 <= share < 1 for share in shares):
        raise BadCheckpoint(f"{fields.origin}: activation_sparsity_pattern must lie in [0, 1)")
    return tuple(NormalDist().inv_cdf(share) if share else None for share in shares)


def _rope_type(rope: Fields) -> str:
    return rope.get("type", str, rope.get("rope_type", str, "default"))


def rope_stretch(rope: Fields, config: Config) -> tuple[float, ...]:
    kind = _rope_type(rope)
    if kind == "default":
        return ()
    if kind not in ("linear", "llama3"):
        raise UnsupportedModel(f"{rope.origin} uses {kind} RoPE scaling, which is not supported")
    factor = rope.get("factor", float)
    if kind == "linear":
        return (factor,) * (config.head_dim // 2)
    # Llama 3 stretches the waves that turn few times in the original context, and blends into those that turn often.
    few, many = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
    if not (few < many and factor > 0):
        raise BadCheckpoint(f"{rope.origin} has impossible llama3 RoPE factors")
    radians = rope.get("original_max_position_embeddings", int)
    turns = (radians * config.rope_base ** (-i / config.head_dim) / math.tau for i in range(0, config.head_dim, 2))
    unstretched = (min(max((t - few) / (many - few), 0), 1) for t in turns)
    return tuple(1 / (share + (1 - share) / factor) for share in unstretched)
