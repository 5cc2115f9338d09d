"""Reads and writes the GGUF keys that all architectures share. The keys go without the architecture's prefix."""

from collections.abc import Mapping
from typing import Any

from ...errors import BadCheckpoint, UnsupportedModel
from ...model import Config
from ..checkpoint import Stored
from ..fields import Fields
from .assumed import Assumed, sliding_layers

ROPE_FACTORS = "rope_freqs.weight"
PATTERN = "attention.sliding_window_pattern"


def read(keys: Fields, tensors: Mapping[str, Stored], assumed: Assumed) -> dict[str, Any]:
    def rows(name: str) -> int:
        return matrix_rows(keys.origin, tensors, name)

    layers = keys.get("block_count", int)
    hidden = keys.get("embedding_length", int)
    heads = keys.uniform("attention.head_count", int, layers)
    head_dim = keys.get("attention.key_length", int, rows("blk.0.attn_q.weight") // max(heads, 1))
    if keys.get("expert_count", int, 0) or keys.get("rope.dimension_count", int, head_dim) != head_dim:
        raise UnsupportedModel(f"{keys.origin} uses experts or partial RoPE, which are not supported")
    stored_widths = (rows(f"blk.{layer}.ffn_up.weight") for layer in range(layers))
    return {
        "vocab_size": rows("token_embd.weight"),
        "hidden_size": hidden,
        "ffn_widths": keys.per_layer("feed_forward_length", int, layers, stored_widths),
        "heads": heads,
        "kv_heads": keys.uniform("attention.head_count_kv", int, layers, heads),
        "head_dim": head_dim,
        "context_length": keys.get("context_length", int),
        "sliding": _sliding_layers(keys, layers, assumed),
        "window": keys.get("attention.sliding_window", int, 0),
        "norm_eps": keys.get("attention.layer_norm_rms_epsilon", float, 1e-6),
        "rope_base": keys.get("rope.freq_base", float, assumed.rope_base),
        "rope_base_sliding": keys.get("rope.freq_base_swa", float, keys.get("rope.freq_base_local", float, 1e4)),
        "rope_stretch": _rope_stretch(keys, tensors, min(head_dim, rows("blk.0.attn_q.weight"))),
        "logit_cap": keys.get("final_logit_softcapping", float, assumed.logit_cap) or None,
    }


def write(config: Config, assumed: Assumed) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "block_count": config.layers,
        "context_length": config.context_length,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.ffn_widths[0] if len(set(config.ffn_widths)) == 1 else list(config.ffn_widths),
        "final_logit_softcapping": float(config.logit_cap or 0),
        "rope.freq_base": float(config.rope_base),
        "rope.freq_base_swa": float(config.rope_base_sliding),
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.norm_eps),
        "attention.sliding_window": config.window,
        PATTERN: list(config.sliding),
    }
    if not config.logit_cap and not assumed.logit_cap:
        del keys["final_logit_softcapping"]
    if config.rope_stretch and not has_rope_factors(config):
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(config.rope_stretch[0])}
    return keys


def inserted(keys: dict[str, Any], after: str, more: dict[str, Any]) -> dict[str, Any]:
    """`keys` with `more` placed behind the key `after`. Readers ignore the order, but a file's checksum does not."""
    end = list(keys).index(after) + 1
    leading = dict(list(keys.items())[:end])
    return leading | more | keys


def matrix_rows(origin: object, tensors: Mapping[str, Stored], gguf_name: str) -> int:
    if gguf_name not in tensors:
        raise BadCheckpoint(f"{origin} lacks the tensor {gguf_name}")
    shape = tensors[gguf_name].shape
    if len(shape) != 2:
        raise BadCheckpoint(f"{origin}: tensor {gguf_name} has shape {list(shape)}, not a matrix's")
    return shape[0]


def has_rope_factors(config: Config) -> bool:
    """Whether RoPE scaling takes a tensor, because one number in the metadata cannot describe it."""
    return len(set(config.rope_stretch)) > 1


def _sliding_layers(keys: Fields, layers: int, assumed: Assumed) -> tuple[bool, ...]:
    if isinstance(keys.raw(PATTERN), list):
        return keys.per_layer(PATTERN, bool, layers)
    return sliding_layers(keys.get(PATTERN, int, assumed.full_every), layers)


def _rope_stretch(keys: Fields, tensors: Mapping[str, Stored], head_dim: int) -> tuple[float, ...]:
    if ROPE_FACTORS in tensors:
        return tuple(tensors[ROPE_FACTORS].dequantize().flatten()[:head_dim].tolist())
    kind = keys.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear"):
        raise UnsupportedModel(f"{keys.origin} uses {kind} RoPE scaling, which is not supported")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 1.0))
    if kind == "none" or factor in (0, 1):
        return ()
    return (factor,) * (head_dim // 2)
