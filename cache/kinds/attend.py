"""What the layers over such pools may ask, beyond attention."""

import torch
from torch import Tensor

from ...kernels.ops.attention import visible_slots
from ..attend import PagedAttend
from ..rows import RELEASED


class PartialAttend(PagedAttend):
    @property
    def documents(self) -> Tensor:
        """[1, tokens]: a number for each token's sequence. They rise in the order of `recall`'s rows."""
        return self._plan[0].lo[None]

    def takes(self, layer: int) -> bool:
        """Whether that layer keeps keys and values for this step's tokens."""
        return bool(self._of(layer)[1].write[0] != RELEASED)

    @property
    def is_source(self) -> Tensor:
        """bool [1, tokens]. All of a step's tokens are, or none."""
        return torch.full_like(self.documents, not self.takes(0), dtype=torch.bool)

    def layout(self, layer: int) -> tuple[Tensor, Tensor]:
        """Which of the keys that `held` gives each token sees [1, tokens, keys], and their positions [1, keys]."""
        plan = self._of(layer)[1]
        positions = torch.from_numpy(self._store.pool_of[layer].rotated_to[plan.slots.cpu().numpy()])
        return visible_slots(plan.slots, plan.lo, plan.hi)[None], positions.to(plan.slots.device)[None]

    def held(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Writes k and v, and returns all keys and values of the step's sequences."""
        self.write(layer, k, v)
        storage, plan = self._of(layer)
        keys, values = (each[None] for each in storage.read(plan.slots, k.dtype))
        return keys, values

    def recall(self, layer: int) -> Tensor:
        """The state [sequences, size] before this step; zeros for a new sequence."""
        storage, plan = self._of(layer)
        return storage.tensors["state"][plan.slots, 0].masked_fill_(plan.slots[:, None] == RELEASED, 0)

    def remember(self, layer: int, state: Tensor) -> None:
        storage, plan = self._of(layer)
        storage.tensors["state"][plan.write, 0] = state
