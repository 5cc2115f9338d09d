"""Three published policies. They use nothing that a policy of your own could not."""

import torch
from torch import Tensor

from ...errors.checks import check_int
from .policy import CachedLayer, CachePolicy


class StreamingLLM(CachePolicy):
    """Keeps the first tokens, which soak up spare attention, and the latest ones (Xiao et al., 2023)."""

    def __init__(self, budget: int, *, sinks: int | None = None, interval: int | None = None) -> None:
        """sinks: how many first tokens stay. By default 4, or half of a smaller budget."""
        super().__init__(budget, interval=interval)
        self.sinks = _share_of(self.budget, "sinks", sinks, usual=4)

    def score(self, layer: CachedLayer) -> Tensor:
        is_sink = (layer.positions >= 0).cumsum(0) <= self.sinks
        return is_sink.float()  # among the others, which tie, the later tokens stay


class H2O(CachePolicy):
    """Keeps the latest tokens, and the heavy hitters: those that have had the most attention (Zhang et al., 2023)."""

    attention_window = "all"

    def __init__(self, budget: int, *, recent: int | None = None, interval: int | None = None) -> None:
        """recent: how many of the latest tokens stay. By default half of the budget."""
        super().__init__(budget, interval=interval)
        self.recent = _share_of(self.budget, "recent", recent, usual=self.budget)

    def score(self, layer: CachedLayer) -> Tensor:
        scores = layer.total_attention.clone()
        scores[len(scores) - self.recent :] = torch.inf
        return scores


class SnapKV(CachePolicy):
    """Keeps the latest tokens, and those that these attend to, each with its neighbours (Li et al., 2024)."""

    def __init__(
        self, budget: int, *, window: int | None = None, kernel_size: int = 5, interval: int | None = None
    ) -> None:
        """window: the latest tokens, which vote. By default 64, or half of a smaller budget.

        kernel_size: the votes are averaged over this many neighbouring tokens.
        """
        super().__init__(budget, interval=interval)
        self.window = _share_of(self.budget, "window", window, usual=64, least=1)
        self.kernel_size = check_int("kernel_size", kernel_size, 1, 1024)

    @property
    def attention_window(self) -> int:  # type: ignore[override]
        return self.window

    def score(self, layer: CachedLayer) -> Tensor:
        votes = layer.attention.mean((0, 1, 2))[: -self.window]  # [earlier rows, kv heads]
        pooled = torch.nn.functional.avg_pool1d(votes.T, self.kernel_size, stride=1, padding=self.kernel_size // 2)
        voters = votes.new_full((self.window, votes.shape[1]), torch.inf)
        return torch.cat([pooled.T[: len(votes)], voters])


def _share_of(budget: int, name: str, given: int | None, usual: int, least: int = 0) -> int:
    if given is None:
        return max(least, min(usual, budget // 2))
    return check_int(f"{name}, which is a part of the budget,", given, least, budget)
