"""What the model's layers are handed in a step."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .plan import Plan, PoolPlan
from .storage import Storage
from .store import Store

_Edit = Callable[[Tensor], Tensor | None]


class PagedAttend:
    """The model's `attend`, for a batch of one row that holds the step's tokens."""

    def __init__(self, store: Store, plan: Plan) -> None:
        self._store, self._plan = store, plan

    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, edit_weights: _Edit | None = None
    ) -> Tensor:
        """q [1, queries, heads, dim], and k and v [1, tokens, kv heads, dim] or None -> [1, queries, heads, dim]"""
        storage, plan = self._of(layer)
        if k is not None and v is not None:
            storage.write(k[0], v[0], plan.write)
        lo, hi = (plan.lo, plan.hi) if q.shape[1] == len(plan.lo) else (plan.kept_lo, plan.kept_hi)
        edit = edit_weights and partial(self._edit_from_start, edit_weights)
        edited = storage.attend_edited(q[0], plan.slots, lo, hi, edit) if edit and len(lo) else None
        return (storage.attend(q[0], plan.slots, lo, hi) if edited is None else edited)[None]

    def _of(self, layer: int) -> tuple[Storage, PoolPlan]:
        source = self._store.sources[layer]
        pool = self._store.pool_of[source]
        return pool.layers[source], self._plan[pool.number]

    def _edit_from_start(self, edit: _Edit, weights: Tensor) -> Tensor | None:
        """Puts zeros for the keys behind a window, so that a token has the same index in every layer."""
        behind = max(len(plan.slots) for plan in self._plan) - weights.shape[-1]
        edited = edit(torch.nn.functional.pad(weights, (behind, 0)))
        return None if edited is None else edited[..., behind:]
