"""`CachePolicy`, and what its `score` is shown of a layer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Literal

from torch import Tensor

from ...errors import InvalidArgument
from ...errors.checks import check_int
from ..rows import MAX_POSITION


class CachedLayer:
    """One full-attention layer of one sequence. In each head, the rows are in the order of their tokens.

    Its tensors are float32 copies on the cache's device, and each is made when it is first used.
    """

    def __init__(self, index: int, depth: float, positions: Tensor, load: Callable[[str], Tensor]) -> None:
        self.index = index  # in the model
        self.depth = depth  # among the layers that are scored, from 0 for the first to 1 for the last
        self.positions = positions  # int64 [rows, kv heads]. -1 marks a slot that a smaller budget has left empty
        self._load = load

    def __repr__(self) -> str:
        rows, kv_heads = self.positions.shape
        return f"CachedLayer({self.index}, {rows} rows, {kv_heads} kv heads)"

    @cached_property
    def keys(self) -> Tensor:
        """[rows, kv heads, key size], with RoPE"""
        return self._load("keys")

    @cached_property
    def values(self) -> Tensor:
        """[rows, kv heads, value size]"""
        return self._load("values")

    @cached_property
    def attention(self) -> Tensor:
        """[readers, query heads of a kv head, queries, rows, kv heads]: the weights that the latest queries give.

        The readers are this layer, and then those that share its keys. The policy needs an `attention_window`.
        """
        return self._load("attention")

    @cached_property
    def total_attention(self) -> Tensor:
        """[rows, kv heads]: the sum of the weights from every query so far. It needs `attention_window = "all"`."""
        return self._load("total_attention")


class CachePolicy(ABC):
    """Bounds the cache: in each KV head of each full-attention layer, the `budget` tokens that score highest stay.

    It acts after a prompt, and then whenever the rows have grown to `budget + interval`.
    """

    # How many of the latest queries `layer.attention` has. "all" provides `layer.total_attention` instead.
    attention_window: int | Literal["all"] = 0

    def __init__(self, budget: int, *, interval: int | None = None) -> None:
        """interval: by default a sixteenth of the budget, which spreads the cost of scoring over that many tokens."""
        self.budget = check_int("budget", budget, 1, MAX_POSITION)
        self.interval = check_int("interval", max(1, self.budget // 16) if interval is None else interval, 1)

    @abstractmethod
    def score(self, layer: CachedLayer) -> Tensor:
        """[rows, kv heads]. A tie goes to the later token. A token with -inf goes, even if there is room for it."""

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({settings})"

    @property
    def observed_tokens(self) -> float:
        """How many of the latest tokens' queries the cache must be given."""
        return math.inf if self.attention_window == "all" else self.attention_window


def check_policy(policy: object) -> CachePolicy:
    """A subclass sets its own attributes, so they are checked at each use."""
    if not isinstance(policy, CachePolicy):
        raise InvalidArgument(f'cache_policy must be such as SnapKV(budget=256) or "snapkv:256", not {policy!r:.80}')
    if not hasattr(policy, "interval") or not hasattr(policy, "budget"):
        raise InvalidArgument(f"{type(policy).__name__}.__init__ must call super().__init__(budget)")
    check_int("budget", policy.budget, 1, MAX_POSITION)
    check_int("interval", policy.interval, 1)
    if policy.attention_window != "all":
        check_int('attention_window, unless it is "all",', policy.attention_window, 0)
    return policy
