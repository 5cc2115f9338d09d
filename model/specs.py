"""One layer, described in plain numbers. The blocks, the cache and the engine go by these, and by no architecture."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

import torch
from torch import Tensor


class Purpose(Enum):
    """What a model is for. Each value can follow "it"."""

    GENERATE = "writes text: use generate or chat"
    SEQ2SEQ = "writes one text from another, which an encoder reads: use generate, stream or score"
    EMBED = "makes embeddings: use embed"
    RANK = "ranks documents for a query: use rerank"
    DRAFT = "guesses tokens for another model: pass it as draft"


@dataclass(frozen=True)
class Rope:
    base: float
    stretch: tuple[float, ...] = ()  # divides each frequency

    def frequencies(self, key_size: int) -> Tensor:
        """Radians per position: float32 [key_size / 2], on the CPU."""
        frequencies = 1 / self.base ** (torch.arange(0, key_size, 2, dtype=torch.float32, device="cpu") / key_size)
        return frequencies / frequencies.new_tensor(self.stretch) if self.stretch else frequencies


@dataclass(frozen=True)
class Temperature:
    """Sharpens the attention of late queries, by a step for each `interval` positions."""

    strength: float
    interval: int
    offset: int = 0

    def factors(self, positions: Tensor) -> Tensor:
        """[...] -> [..., 1]"""
        return (1 + self.strength * ((positions + self.offset) // self.interval).log1p()).unsqueeze(-1)


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    kind: str  # such as "full" or "sliding". Layers of one kind have alike keys and values, and share a cache pool
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None  # positions that a query sees, its own included; None for all
    rope: Rope
    scale: float
    kv_source: int  # the layer whose keys and values it reads: itself, or an earlier one of its kind
    # Where a query sees later tokens, the window reaches as far ahead, except within an image.
    direction: Literal["causal", "images both ways", "both ways"] = "causal"
    k_as_v: bool = False  # whether one projection makes both
    rotated: int | None = None  # how many of a key's last values RoPE turns; None for all
    temperature: Temperature | None = None
    memory: Literal["keys and values", "latent", "source", "target", "state"] = "keys and values"  # see PoolSpec

    @property
    def rope_size(self) -> int:
        return self.key_size if self.rotated is None else self.rotated

    def frequencies(self) -> Tensor:
        return self.rope.frequencies(self.rope_size)

    @property
    def common_to_kind(self) -> tuple:
        return self.kv_heads, self.key_size, self.value_size, self.window, self.rope, self.direction, self.memory


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    used: int  # by one token
    width: int
    joined: bool = False  # whether gate and up are one tensor. That follows the file, so that it stays mapped


@dataclass(frozen=True)
class FFNSpec:
    width: int
    sparsity_quantile: float | None = None  # the gate's cut-off, in standard deviations above its mean
    experts: ExpertsSpec | None = None


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    ffn: FFNSpec
