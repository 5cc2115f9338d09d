"""Every tensor that the model reads in one step."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from ..cache import CachePlan, PoolPlan
from ..kernels.jit.lowering import StepShape


class StepInputs(NamedTuple):
    """Its tensors may be padded by repeating their last rows, which changes no result.

    The repeated token writes the same values to the same cell again, and no query reaches the repeated slot.
    """

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    keep: Tensor  # [outputs]: the indices of the tokens that need logits
    plan: CachePlan
    table_rows: Tensor | None = None  # [tokens, ...]; see Backbone.host_rows

    @property
    def shape(self) -> StepShape:
        return StepShape(len(self.tokens), len(self.keep), tuple(len(pool.slots) for pool in self.plan))

    def tensors(self) -> list[Tensor]:
        tensors = [self.tokens, self.positions, self.keep]
        for pool in self.plan:
            tensors += pool
        if self.table_rows is not None:
            tensors.append(self.table_rows)
        return tensors

    def lengths(self, shape: StepShape) -> list[int]:
        """How many rows each of `tensors()` has in a step of that shape."""
        tokens, outputs = shape.tokens, shape.outputs
        lengths = [tokens, tokens, outputs]
        for slots in shape.slots:
            by_field = {
                "write": tokens,
                "slots": slots,
                "lo": tokens,
                "hi": tokens,
                "kept_lo": outputs,
                "kept_hi": outputs,
            }
            lengths += [by_field[name] for name in PoolPlan._fields]
        if self.table_rows is not None:
            lengths.append(tokens)
        return lengths

    def holding(self, tensors: Iterable[Tensor]) -> "StepInputs":
        """The same structure around other tensors, in the order of `tensors()`."""
        remaining = iter(tensors)
        return StepInputs(
            tokens=next(remaining),
            positions=next(remaining),
            keep=next(remaining),
            plan=[PoolPlan(*(next(remaining) for _ in pool)) for pool in self.plan],
            table_rows=next(remaining, None),
        )
