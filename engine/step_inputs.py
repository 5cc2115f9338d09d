"""Every tensor that the model reads in one step."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from ..cache import Plan, PoolPlan


class StepInputs(NamedTuple):
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    keep: Tensor  # the indices of the tokens that need logits
    plan: Plan
    table_rows: Tensor | None = None  # see Decoder.host_rows

    def tensors(self) -> list[Tensor]:
        rows = [] if self.table_rows is None else [self.table_rows]
        return [self.tokens, self.positions, self.keep, *(tensor for pool in self.plan for tensor in pool), *rows]

    def holding(self, tensors: Iterable[Tensor]) -> "StepInputs":
        """The same structure around other tensors, in the order of `tensors()`."""
        rest = iter(tensors)
        tokens, positions, keep = next(rest), next(rest), next(rest)
        plan = [PoolPlan(*(next(rest) for _ in pool)) for pool in self.plan]
        return StepInputs(tokens, positions, keep, plan, next(rest, None))
