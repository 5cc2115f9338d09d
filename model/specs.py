"""One layer, described in plain numbers. The blocks, the cache and the engine go by these, and by no architecture."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rope:
    base: float
    stretch: tuple[float, ...] = ()  # divides each frequency

    def frequencies(self, key_size: int) -> Tensor:
        """Radians per position: float32 [key_size / 2], on the CPU."""
        frequencies = 1 / self.base ** (torch.arange(0, key_size, 2, dtype=torch.float32, device="cpu") / key_size)
        return frequencies / frequencies.new_tensor(self.stretch) if self.stretch else frequencies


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

    @property
    def common_to_kind(self) -> tuple:
        return self.kv_heads, self.key_size, self.value_size, self.window, self.rope


@dataclass(frozen=True)
class FFNSpec:
    width: int
    sparsity_quantile: float | None = None  # the gate's cut-off, in standard deviations above its mean


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    ffn: FFNSpec
