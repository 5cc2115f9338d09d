"""Attention over the paged cache, passed to the model as `attend`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import kernels
from ..errors import InvalidArgument
from .plan import CachePlan, PoolPlan
from .storage import Storage
from .store import Store

_Edit = Callable[[Tensor], Tensor | None]


class PagedAttend:
    """The `Attend` of model/attend.py, for a batch of one row that holds the step's tokens."""

    def __init__(self, store: Store, plan: CachePlan) -> None:
        self._store = store
        self._plan = plan
        self._written: set[int] = set()  # layers

    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, edit_weights: _Edit | None = None
    ) -> Tensor:
        """q [1, queries, heads, dim], and k and v [1, tokens, kv heads, dim] or None -> [1, queries, heads, dim]"""
        storage, plan = self._of(layer)
        if k is not None and v is not None:
            self.write(layer, k, v)
        self._keep_queries(layer, q[0])
        by_head = self._plan_by_head(layer)
        if by_head is not None:
            if edit_weights:
                raise InvalidArgument("attention cannot be traced or edited while heads have different budgets")
            return storage.attend_by_head(q[0], by_head.slots, *by_head.bounds(q.shape[1]))[None]
        lo, hi = plan.bounds(q.shape[1])
        if edit_weights and len(lo):
            edited = storage.attend_edited(q[0], plan.slots, lo, hi, partial(self._edit_from_start, edit_weights))
            if edited is not None:
                return edited[None]
        return storage.attend(q[0], plan.slots, lo, hi)[None]

    def write(self, layer: int, k: Tensor, v: Tensor) -> None:
        """k and v: [1, tokens, kv heads, dim]"""
        storage, plan = self._of(layer)
        earlier = storage.read(plan.write) if layer in self._written else None
        storage.write(k[0], v[0], plan.write)
        self._written.add(layer)
        if earlier and not all(map(torch.equal, earlier, storage.read(plan.write))):
            raise InvalidArgument(
                f"the attention of layer {layer} ran on two inputs in one pass, but the cache holds one key and value "
                "for each layer. To repeat a layer, put it at several places of model.layers"
            )

    def _of(self, layer: int) -> tuple[Storage, PoolPlan]:
        source = self._store.sources[layer]
        pool = self._store.pool_of[source]
        return pool.layers[source], self._plan[pool.number]

    def _keep_queries(self, layer: int, q: Tensor) -> None:
        """For a cache policy, if the step has one that needs them. q: [queries, heads, dim]"""
        pools = self._store.policy_pools
        if pools is None or len(self._plan) <= pools.queries.number or layer not in pools.queries.layers:
            return
        cells, _ = self._plan[pools.queries.number].bounds(len(q))
        if len(cells):
            kernels.store(q, pools.queries.layers[layer].tensors["keys"], cells)

    def _plan_by_head(self, layer: int) -> PoolPlan | None:
        """This layer's part of the ledger's plan, if the step has heads with different numbers of tokens."""
        pools = self._store.policy_pools
        if pools is None or len(self._plan) <= pools.ledger.number or layer not in pools.queries.layers:
            return None
        place = list(self._store.pools[0].layers).index(self._store.sources[layer])
        write, slots, *bounds = self._plan[pools.ledger.number]
        return PoolPlan(write, slots, *(each[:, place] for each in bounds))

    def _edit_from_start(self, edit: _Edit, scores: Tensor) -> Tensor | None:
        """Puts -inf for the keys behind a window, so that a token has the same index in every layer."""
        behind = max(len(plan.slots) for plan in self._plan[: len(self._store.model_pools)]) - scores.shape[-1]
        edited = edit(torch.nn.functional.pad(scores, (behind, 0), value=-torch.inf))
        return None if edited is None else edited[..., behind:]
