"""Cross-entropy from a slice of the logits at a time. With Gemma's vocabulary, they take a megabyte a token."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from .config import Config
from .transforms import has_values, recomputed

IGNORED = -100
_LOGITS_AT_ONCE = 1 << 24  # 64 rows of Gemma's vocabulary
_CACHED_LOGITS = 1 << 19


def rows_at_once(config: Config) -> int:
    return max(1, _LOGITS_AT_ONCE // config.vocab_size)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else kernels.tanh(logits, cap)


def mean_cross_entropy(head: Callable[[Tensor], Tensor], config: Config, hidden: Tensor, targets: Tensor) -> Tensor:
    """Of the capped head(hidden [tokens, hidden]) against targets [tokens]. It is zero if all of those are IGNORED."""

    def summed(part: Tensor, wanted: Tensor) -> Tensor:
        if has_values(wanted):
            return _SummedLoss.apply(head(part), wanted, config.logit_cap)
        return F.cross_entropy(capped(head(part), config.logit_cap), wanted, ignore_index=IGNORED, reduction="sum")

    scored = targets != IGNORED
    rows = rows_at_once(config)
    if has_values(targets):
        hidden = hidden[scored]
        targets = targets[scored]
    sums = [recomputed(summed, *each) for each in zip(hidden.split(rows), targets.split(rows), strict=True)]
    return torch.stack(sums).sum() / scored.sum().clamp_min(1)


class _SummedLoss(torch.autograd.Function):
    """The cap and the cross-entropy, a few rows at a time. Autograd would make a dozen tensors of the logits' size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, cap: float | None) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.cap = cap
        total = logits.new_zeros(())
        for rows in _few_rows(logits):
            part = capped(logits[rows], cap)
            total += (kernels.log_sum_exp(part) - part.gather(1, targets[rows, None])[:, 0]).sum()
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        logits, targets = ctx.saved_tensors
        result = torch.empty_like(logits)
        for rows in _few_rows(logits):
            part = capped(logits[rows], ctx.cap)
            wanted = targets[rows, None]
            errors = part.softmax(-1).scatter_add(1, wanted, -part.new_ones(wanted.shape))
            slopes = 1 if ctx.cap is None else 1 - (part / ctx.cap).square()
            result[rows] = errors * (slopes * gradient)
        return result, None, None


def _few_rows(logits: Tensor) -> list[slice]:
    step = max(1, (_CACHED_LOGITS if logits.is_cpu else logits.numel()) // logits.shape[1])
    return [slice(start, start + step) for start in range(0, len(logits), step)]
