"""Reads and writes the config.json keys that all architectures share, for transformers 4 and 5."""

import itertools
import math
from typing import Any

import numpy as np

from ...errors import BadCheckpoint, UnsupportedModel
from ...model import Config
from ..fields import Fields
from .assumed import Assumed, sliding_layers

_UNSUPPORTED_OPTIONS = ("attention_bias", "mlp_bias", "attn_logit_softcapping", "use_bidirectional_attention")
SHARES_KV = "gemma3n_only_shares_kv"
_LLAMA3_CONTEXT = 8192
_ABSURD_HEAD_SIZE = 1 << 16


def read(settings: Fields, assumed: Assumed, activation: tuple[str, str]) -> dict[str, Any]:
    _reject_unsupported(settings, *activation)
    layers = settings.get("num_hidden_layers", int)
    settings = without_dropped_layers(settings, "layer_types", "intermediate_size")
    hidden = settings.get("hidden_size", int)
    heads = settings.get("num_attention_heads", int)
    head_dim = settings.get("head_dim", int, hidden // max(heads, 1))
    scaled_by = settings.get("query_pre_attn_scalar", float, head_dim)
    rope = settings.section("rope_parameters")
    full_rope = Fields(rope.get("full_attention", dict, rope.values), settings.origin)
    full_rope = full_rope.updated(settings.get("rope_scaling", dict, {}))
    sliding_rope = rope.section("sliding_attention")
    if _rope_type(sliding_rope) != "default":
        raise UnsupportedModel(f"{settings.origin} scales RoPE on its sliding layers, which is not supported")
    base = full_rope.get("rope_theta", float, settings.get("rope_theta", float, assumed.rope_base))
    is_possible = base > 0 and head_dim < _ABSURD_HEAD_SIZE  # otherwise the config refuses, and says why
    return {
        "vocab_size": settings.get("vocab_size", int),
        "hidden_size": hidden,
        "ffn_widths": settings.per_layer("intermediate_size", int, layers),
        "heads": heads,
        "kv_heads": settings.get("num_key_value_heads", int, heads),
        "head_dim": head_dim,
        "context_length": settings.get("max_position_embeddings", int),
        "sliding": _sliding_layers(settings, layers, assumed),
        "window": settings.get("sliding_window", int, 0),
        "norm_eps": settings.get("rms_norm_eps", float),
        "attention_scale": scaled_by**-0.5 if scaled_by > 0 else 0.0,
        "rope_base": base,
        "rope_base_sliding": sliding_rope.get("rope_theta", float, settings.get("rope_local_base_freq", float, 1e4)),
        "rope_stretch": _rope_stretch(full_rope, base, head_dim) if is_possible else (),
        "logit_cap": settings.get("final_logit_softcapping", float, 0.0) or None,
        "tied_head": settings.get("tie_word_embeddings", bool),
        "shares_kv": tuple(settings.items(SHARES_KV, bool, [])),
    }


def write(config: Config, activation: tuple[str, str]) -> dict[str, Any]:
    activation_key, activation_name = activation
    return {
        activation_key: activation_name,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.layers,
        "intermediate_size": config.ffn_widths[0] if len(set(config.ffn_widths)) == 1 else list(config.ffn_widths),
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.context_length,
        "layer_types": ["sliding_attention" if sliding else "full_attention" for sliding in config.sliding],
        "sliding_window": config.window,
        "rms_norm_eps": short(config.norm_eps),
        "query_pre_attn_scalar": _query_scalar(config.attention_scale),
        "rope_theta": short(config.rope_base),
        "rope_local_base_freq": short(config.rope_base_sliding),
        "rope_scaling": _rope_scaling(config),
        "final_logit_softcapping": short(config.logit_cap) if config.logit_cap else config.logit_cap,
        "tie_word_embeddings": config.tied_head,
    } | ({SHARES_KV: list(config.shares_kv)} if config.shares_kv else {})


def without_dropped_layers(settings: Fields, *keys: str) -> Fields:
    """Scripts that drop layers, such as Google's slicing notebook, leave some lists too long."""
    layers = settings.get("num_hidden_layers", int)
    return settings.updated({key: settings.raw(key)[:layers] for key in keys if isinstance(settings.raw(key), list)})


def short(value: float) -> float:
    """The shortest decimal with the same float32 value: 1e-06, where a GGUF gives 9.999999974752427e-07."""
    return float(str(np.float32(value)))


def _query_scalar(attention_scale: float) -> int | float:
    scalar = short(attention_scale**-2)
    return round(scalar) if math.isclose(scalar, round(scalar), rel_tol=1e-5) else scalar


def _reject_unsupported(settings: Fields, activation_key: str, activation: str) -> None:
    used = [option for option in _UNSUPPORTED_OPTIONS if settings.raw(option)]
    if settings.get(activation_key, str, activation) != activation:
        used.append(activation_key)
    if settings.get("partial_rotary_factor", float, 1.0) != 1:
        used.append("partial_rotary_factor")
    if used:
        raise UnsupportedModel(f"{settings.origin} sets {used[0]} to {settings.raw(used[0])!r}, which is not supported")


def _sliding_layers(settings: Fields, layers: int, assumed: Assumed) -> tuple[bool, ...]:
    if "layer_types" not in settings:
        return sliding_layers(settings.get("sliding_window_pattern", int, assumed.full_every), layers)
    kinds = settings.items("layer_types", str)
    unknown = set(kinds) - {"sliding_attention", "full_attention"}
    if unknown:
        raise UnsupportedModel(f"{settings.origin} has layers of type {min(unknown)!r}, which is not supported")
    return tuple(kind == "sliding_attention" for kind in kinds)


def _rope_type(rope: Fields) -> str:
    return rope.get("type", str, rope.get("rope_type", str, "default"))


def _turns(context: int, base: float, head_dim: int) -> list[float]:
    """The number of full rotations of each RoPE frequency in `context` positions."""
    return [context * base ** (-i / head_dim) / math.tau for i in range(0, head_dim, 2)]


def _rope_stretch(rope: Fields, base: float, head_dim: int) -> tuple[float, ...]:
    kind = _rope_type(rope)
    if kind == "default":
        return ()
    if kind not in ("linear", "llama3"):
        raise UnsupportedModel(f"{rope.origin} uses {kind} RoPE scaling, which is not supported")
    factor = rope.get("factor", float)
    if kind == "linear":
        return (factor,) * (head_dim // 2)
    # Llama 3 stretches the frequencies that turn few times in the original context, keeps those that turn many
    # times, and interpolates between the two.
    few = rope.get("low_freq_factor", float)
    many = rope.get("high_freq_factor", float)
    if not (few < many and factor > 0):
        raise BadCheckpoint(f"{rope.origin} has impossible llama3 RoPE factors")
    turns = _turns(rope.get("original_max_position_embeddings", int), base, head_dim)
    unstretched = (min(max((t - few) / (many - few), 0), 1) for t in turns)
    return tuple(1 / (share + (1 - share) / factor) for share in unstretched)


def _rope_scaling(config: Config) -> dict[str, Any] | None:
    if not config.rope_stretch:
        return None
    factor = short(max(config.rope_stretch))
    if len(set(config.rope_stretch)) == 1:
        return {"rope_type": "linear", "factor": factor}
    return _llama3_scaling(config, factor)


def _llama3_scaling(config: Config, factor: float) -> dict[str, Any]:
    """Recovers the parameters of Llama 3's RoPE scaling from its result, which is all that a GGUF stores.

    A frequency's unstretched share is linear in its turns, clamped to [0, 1]. Any two neighbours on the slope give that
    line, so each pair is tried until one reproduces the factors.
    """
    length = min(_LLAMA3_CONTEXT, config.context_length // 2)
    turns = _turns(length, config.rope_base, config.head_dim)
    shares = [(factor / stretch - 1) / (factor - 1) for stretch in config.rope_stretch] if factor > 1 else []
    candidates = [(1.0, 4.0)]  # the low and high factors of the published models
    for (turns_a, share_a), (turns_b, share_b) in itertools.pairwise(zip(turns, shares, strict=False)):
        if share_a > share_b:
            span = (turns_a - turns_b) / (share_a - share_b)
            candidates.append((turns_a - share_a * span, turns_a + (1 - share_a) * span))
    for low, high in candidates:
        if low <= 0:
            continue
        scaling = {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": low,
            "high_freq_factor": high,
            "original_max_position_embeddings": length,
        }
        stretch = _rope_stretch(Fields(scaling, "the model"), config.rope_base, config.head_dim)
        if len(stretch) == len(config.rope_stretch) and np.allclose(stretch, config.rope_stretch, rtol=1e-5, atol=0):
            return scaling
    raise UnsupportedModel("the model has RoPE factors that no config.json can express")
