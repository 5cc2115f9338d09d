"""What llama.cpp and transformers take for granted, and a model may not satisfy."""

import math
import warnings

from ..model import Config
from .gguf.config import OWNING_LAYERS, SPARSE_LAYERS, default_attention_scale, default_sparsity

_GEMMA3N_CONSTANTS = {
    "streams": (4, "AltUp streams"),
    "active_stream": (0, "as the active stream"),
    "laurel_rank": (64, "as LAuReL's rank"),
    "per_layer_size": (256, "as the per-layer input's width"),
    "logit_cap": (30.0, "as the logit cap"),
}


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def warn_of_llama_cpp(config: Config) -> None:
    broken = [] if len(set(config.ffn_widths)) == 1 else ["one FFN width for all layers"]
    if not math.isclose(config.attention_scale, scale := default_attention_scale(config), rel_tol=1e-6):
        broken.append(f"an attention scale of {scale:.4g}")
    if config.architecture == "gemma3n":
        broken += _broken_by_gemma3n(config)
    if broken:
        warn(f"llama.cpp won't run this model correctly, though gemma3n will. It assumes {'; '.join(broken)}")


def warn_of_transformers(config: Config) -> None:
    if config.architecture != "gemma3n" and len(set(config.ffn_widths)) > 1:
        warn("transformers won't load this model, though gemma3n will. Only its Gemma 3n has an FFN width per layer")


def _broken_by_gemma3n(config: Config) -> list[str]:
    broken = [
        f"{value:g} {what}" for name, (value, what) in _GEMMA3N_CONSTANTS.items() if getattr(config, name) != value
    ]
    donors = [i if i < OWNING_LAYERS else OWNING_LAYERS - 1 - sliding for i, sliding in enumerate(config.sliding)]
    if donors != list(map(config.kv_source, range(config.layers))):
        broken.append(f"that {OWNING_LAYERS} layers own KV, the last two being the sliding and the full donor")
    quantiles = (-math.inf if q is None else q for q in config.sparsity_quantiles)
    assumed = default_sparsity(config.layers)
    if not all(math.isclose(ours, theirs, rel_tol=1e-5) for ours, theirs in zip(quantiles, assumed, strict=True)):
        broken.append(f"95% sparsity in the first {SPARSE_LAYERS} layers and none after")
    return broken
