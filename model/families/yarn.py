"""YaRN (Peng et al., 2023): RoPE for a longer context. Slow waves are stretched, fast ones stay, and scores sharpen."""

import math
from dataclasses import dataclass

from ..config import require
from ..specs import Rope


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_context: int
    beta_fast: float = 32.0  # a wave with more turns than this in that context stays
    beta_slow: float = 1.0  # one with fewer is stretched by the whole factor
    mscale: float = 0.0  # 0 where a config has none
    mscale_all_dim: float = 0.0

    def __post_init__(self) -> None:
        require(
            all(0 < x < math.inf for x in (self.factor, self.original_context, self.beta_fast, self.beta_slow)),
            f"{self} is impossible",
        )
        require(0 <= self.mscale < math.inf and 0 <= self.mscale_all_dim < math.inf, f"{self} is impossible")

    def rope(self, base: float, size: int) -> Rope:
        require(base > 1, f"YaRN needs a RoPE base above 1, not {base}")
        fast, slow = (
            size * math.log(self.original_context / (turns * math.tau), base) / 2
            for turns in (self.beta_fast, self.beta_slow)
        )
        first = max(math.floor(fast), 0)
        last = min(math.ceil(slow), size - 1)
        shares = (min(max((pair - first) / (last - first or 0.001), 0), 1) for pair in range(size // 2))
        return Rope(base, tuple(1 / (share / self.factor + 1 - share) for share in shares))

    def sharpening(self, strength: float) -> float:
        """A factor for the scores."""
        return (1 + 0.1 * strength * math.log(max(self.factor, 1))) ** 2

    @property
    def rotated_sharpening(self) -> float:
        """For the part of the scores that RoPE has turned."""
        if self.mscale and self.mscale_all_dim:
            return self.sharpening(self.mscale) / self.sharpening(self.mscale_all_dim)
        return self.sharpening(1)
