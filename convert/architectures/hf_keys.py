"""The config.json keys of the settings that all architectures have, both ways, for transformers 4 and 5."""

import itertools
import math
from typing import Any

import numpy as np

from ...errors import BadCheckpoint, UnsupportedModel
from ...model import Config
from ..fields import Fields
from .assumed import Assumed, sliding_layers

_UNSUPPORTED_OPTIONS = ("attention_bias", "mlp_bias", "attn_logit_softcapping", "use_bidirectional_attention")
_LLAMA3_CONTEXT = 8192
_ABSURD_HEAD_SIZE = 1 << 16


def read(settings: Fields, assumed: Assumed, activation: tuple[str, str]) -> dict[str, Any]:
    _reject_unsupported(settings, *activation)
    layers = settings.get("num_hidden_layers", int)
    settings = without_dropped_layers(settings, "layer_types", "intermediate_size")
    hidden, heads = settings.get("hidden_size", int), settings.get("num_attention_heads", int)
    head_dim = settings.get("head_dim", int, hidden // max(heads, 1))
    scaled_by = settings.get("query_pre_attn_scalar", float, head_dim)
    rope = settings.section("rope_parameters")
    full_rope = Fields(rope.get("full_attention", dict, rope.values), settings.origin)
    full_rope, sliding_rope = (
        full_rope.updated(settings.get("rope_scaling", dict, {})),
        rope.section("sliding_attention"),
    )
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
    }


def write(config: Config, activation: tuple[str, str]) -> dict[str, Any]:
    return dict([activation]) | {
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
        "final_logit_softcapping": config.logit_cap and short(config.logit_cap),
        "tie_word_embeddings": config.tied_head,
    }


def without_dropped_layers(settings: Fields, *keys: str) -> Fields:
    """Scripts that drop layers, such as Google's slicing notebook, leave some lists too long."""
    layers = settings.get("num_hidden_layers", int)
    return settings.updated({key: settings.raw(key)[:layers] for key in keys if isinstance(settings.raw(key), list)})


def short(value: float) -> float:
    """GGUF's float32 turns 1e-06 into 9.999999974752427e-07."""
    return float(str(np.float32(value)))


def _query_scalar(attention_scale: float) -> int | float:
    scalar = short(attention_scale**-2)
    return round(scalar) if math.isclose(scalar, round(scalar), rel_tol=1e-5) else scalar


def _reject_unsupported(settings: Fields, activation_key: str, activation: str) -> None:
    used = [option for option in _UNSUPPORTED_OPTIONS if settings.raw(option)]
    used += [activation_key] * (settings.get(activation_key, str, activation) != activation)
    used += ["partial_rotary_factor"] * (settings.get("partial_rotary_factor", float, 1.0) != 1)
    if used:
        raise UnsupportedModel(f"{settings.origin} sets {used[0]} to {settings.raw(used[0])!r}, which is not supported")


def _sliding_layers(settings: Fields, layers: int, assumed: Assumed) -> tuple[bool, ...]:
    if "layer_types" not in settings:
        return sliding_layers(settings.get("sliding_window_pattern", int, assumed.full_every), layers)
    kinds = settings.items("layer_types", str)
    if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
        raise UnsupportedModel(f"{settings.origin} has layers of type {min(unknown)!r}, which is not supported")
    return tuple(kind == "sliding_attention" for kind in kinds)


def _rope_type(rope: Fields) -> str:
    return rope.get("type", str, rope.get("rope_type", str, "default"))


def _turns(context: int, base: float, head_dim: int) -> list[float]:
    """How often each RoPE wave turns in so many positions."""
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
    # Llama 3 stretches the waves that turn few times in the original context, and blends into those that turn often.
    few, many = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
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
    # Only the factors are known. In Llama 3's rule, the share of a wave left unstretched is linear in its turns,
    # between 0 and 1. Two waves fix that line.
    length = min(_LLAMA3_CONTEXT, config.context_length // 2)
    turns = _turns(length, config.rope_base, config.head_dim)
    shares = [(factor / stretch - 1) / (factor - 1) for stretch in config.rope_stretch] if factor > 1 else []
    lines = [(1.0, 4.0)]
    for (turns_a, share_a), (turns_b, share_b) in itertools.pairwise(zip(turns, shares, strict=False)):
        if share_a > share_b:
            span = (turns_a - turns_b) / (share_a - share_b)
            lines.append((turns_a - share_a * span, turns_a + (1 - share_a) * span))
    for low, high in lines:
        scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": low, "high_freq_factor": high}
        scaling["original_max_position_embeddings"] = length
        if low > 0:
            stretch = _rope_stretch(Fields(scaling, "the model"), config.rope_base, config.head_dim)
            if len(stretch) == len(config.rope_stretch) and np.allclose(
                stretch, config.rope_stretch, rtol=1e-5, atol=0
            ):
                return scaling
    raise UnsupportedModel("the model has RoPE factors that no config.json can express")
