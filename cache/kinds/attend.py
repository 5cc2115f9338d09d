"""The paged implementations of the protocols in model/attend.py that go beyond plain attention."""

import torch
from torch import Tensor

from ...kernels.ops.attention import visible_slots
from ..attend import PagedAttend
from ..rows import RELEASED

_FIRST_TARGET_LAYER = 0


class _WithDocuments(PagedAttend):
    @property
    def documents(self) -> Tensor:
        """[1, tokens]. In the first pool, the tokens of one sequence all see from the same slot on."""
        return self._plan[0].lo[None]


class PagedSeq2SeqAttend(_WithDocuments):
    @property
    def has_target(self) -> bool:
        _, plan = self._of(_FIRST_TARGET_LAYER)
        return bool(plan.write[0] != RELEASED)

    @property
    def has_source(self) -> bool:
        return not self.has_target

    @property
    def is_source(self) -> Tensor:
        return torch.full_like(self.documents, self.has_source, dtype=torch.bool)

    def with_earlier(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.write(layer, k, v)
        storage, plan = self._of(layer)
        keys, values = storage.read(plan.slots, k.dtype)
        return keys[None], values[None]

    def target_layout(self) -> tuple[Tensor, Tensor]:
        _, plan = self._of(_FIRST_TARGET_LAYER)
        pool = self._store.pool_of[_FIRST_TARGET_LAYER]
        positions = torch.from_numpy(pool.rotated_to[plan.slots.cpu().numpy()]).to(plan.slots.device)
        return visible_slots(plan.slots, plan.lo, plan.hi)[None], positions[None]


class PagedRecurrentAttend(_WithDocuments):
    def read_state(self, layer: int) -> Tensor:
        storage, plan = self._of(layer)
        is_new = plan.slots[:, None] == RELEASED
        return storage.tensors["state"][plan.slots, 0].masked_fill_(is_new, 0)

    def write_state(self, layer: int, state: Tensor) -> None:
        storage, plan = self._of(layer)
        storage.tensors["state"][plan.write, 0] = state
