"""The sizes and constants of a model."""

import math
from dataclasses import dataclass

from ..errors import InvalidArgument

_SIZES = ("layers", "vocab_size", "hidden_size", "heads", "kv_heads", "head_dim", "context_length")
_GEMMA3N_SIZES = ("streams", "laurel_rank", "per_layer_size", "per_layer_vocab_size")
# Far beyond any real model. They keep a damaged file from making us build an absurd one.
_LIMITS = {"heads": 1 << 10, "head_dim": 1 << 12, "streams": 1 << 6, "layers": 1 << 10, "context_length": 1 << 30}
_DEFAULT_LIMIT = 1 << 24
_CONSTANTS = ("norm_eps", "attention_scale", "rope_base", "rope_base_sliding")


@dataclass(frozen=True, kw_only=True)
class Config:
    architecture: str  # "gemma3n", "gemma3" or "llama"
    vocab_size: int
    hidden_size: int
    ffn_widths: tuple[int, ...]  # one per layer
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    sliding: tuple[bool, ...]  # one per layer
    window: int = 0  # positions that a sliding layer sees, the query's included
    norm_eps: float = 1e-6
    attention_scale: float = 1.0
    rope_base: float = 1e6
    rope_base_sliding: float = 1e4
    rope_stretch: tuple[float, ...] = ()  # divides each RoPE frequency of the full layers
    logit_cap: float | None = None
    tied_head: bool = True

    # Gemma 3n only
    shared_kv_layers: int = 0
    sparsity_quantiles: tuple[float | None, ...] = ()  # one per layer; None on dense layers
    streams: int = 1
    active_stream: int = 0
    scale_corrected_output: bool = True
    laurel_rank: int = 0
    per_layer_size: int = 0
    per_layer_vocab_size: int = 0

    @property
    def layers(self) -> int:
        return len(self.ffn_widths)

    @property
    def owning_layers(self) -> int:
        """How many leading layers compute their own keys and values."""
        return self.layers - self.shared_kv_layers

    def kv_source(self, layer: int) -> int:
        """The layer whose keys and values `layer` reads: itself, or the last owning layer of its kind."""
        if layer < self.owning_layers:
            return layer
        return max(i for i in range(self.owning_layers) if self.sliding[i] == self.sliding[layer])

    def __post_init__(self) -> None:
        gemma3n = self.architecture == "gemma3n"
        for name in (*_SIZES, *(_GEMMA3N_SIZES if gemma3n else ()), *(["window"] * any(self.sliding))):
            size, limit = getattr(self, name), _LIMITS.get(name, _DEFAULT_LIMIT)
            _require(0 < size <= limit, f"{name} is {size}; it must be from 1 to {limit}")
        for name in _CONSTANTS:
            _require(0 < getattr(self, name) < math.inf, f"{name} is {getattr(self, name)}; it must be positive")
        _require(all(0 < width <= _DEFAULT_LIMIT for width in self.ffn_widths), "an FFN width is out of range")
        _require(all(q is None or math.isfinite(q) for q in self.sparsity_quantiles), "a sparsity is not finite")
        for name in ("sliding", "sparsity_quantiles") if gemma3n else ("sliding",):
            count = len(getattr(self, name))
            _require(count == self.layers, f"{name} has {count} entries for {self.layers} layers")
        _require(self.heads % self.kv_heads == 0, f"{self.heads} heads cannot share {self.kv_heads} KV heads")
        _require(self.head_dim % 2 == 0, f"RoPE needs an even head size, not {self.head_dim}")
        _require(
            len(self.rope_stretch) in (0, self.head_dim // 2) and all(factor > 0 for factor in self.rope_stretch),
            "RoPE scaling needs one positive factor per frequency",
        )
        _require(self.logit_cap is None or 0 < self.logit_cap < math.inf, f"the logit cap is {self.logit_cap}")
        _require(0 <= self.active_stream < self.streams, f"stream {self.active_stream} of {self.streams} is active")
        _require(0 < self.owning_layers <= self.layers, f"{self.shared_kv_layers} of {self.layers} layers share KV")
        _require(
            set(self.sliding) == set(self.sliding[: self.owning_layers]),
            "a layer shares KV, but no earlier layer of its kind (sliding or full) owns any",
        )


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidArgument(problem)
