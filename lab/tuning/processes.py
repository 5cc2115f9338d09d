"""Data-parallel training, as under `torchrun`. Each process takes a share of every batch."""

import atexit
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

from ...errors import InvalidArgument

_T = TypeVar("_T")


class Processes:
    """torch's default group, if there is one or `torchrun` has started this process. Otherwise this process alone."""

    def __init__(self, device: torch.device, together: bool = True) -> None:
        self._device = device
        self.rank = 0
        self.count = 1
        if not (together and distributed.is_available()):
            return
        if not distributed.is_initialized() and "TORCHELASTIC_RUN_ID" in os.environ:
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave_group)
        if distributed.is_initialized():
            self.rank = distributed.get_rank()
            self.count = distributed.get_world_size()

    @property
    def is_first(self) -> bool:
        """Only the first process writes files and shows progress."""
        return self.rank == 0

    def share(self, items: Sequence[_T]) -> Sequence[_T]:
        return items[self.rank :: self.count]

    def total(self, number: float) -> float:
        """The sum of every process's number. All must call it."""
        return number if self.count == 1 else self._summed(torch.tensor(float(number))).item()

    def wait_for_all(self) -> None:
        self.total(0)

    def join_gradients(self, parameters: Sequence[Tensor], weight: float) -> None:
        """Gives every process the sum of all their gradients, each times its process's `weight`."""
        if self.count > 1:
            own = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
            total = self._summed(torch.cat([gradient.flatten() for gradient in own]) * weight)
            for parameter, gradient in zip(parameters, total.split([each.numel() for each in own]), strict=True):
                parameter.grad = gradient.view_as(parameter).to(parameter.device)

    def require_same(self, facts: dict[str, Any]) -> None:
        everyone = [facts] * self.count
        if self.count > 1:
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                distributed.all_gather_object(everyone, facts)
        different = [name for name in facts if any(theirs.get(name) != facts[name] for theirs in everyone)]
        if different:
            raise InvalidArgument(
                f"the processes of this run differ in: {', '.join(different)}. Each must make the same call, "
                "with all of the data, and see the same output folder. To train apart, pass distributed=False"
            )

    def _summed(self, x: Tensor) -> Tensor:
        x = x.to(self._device if distributed.get_backend() == "nccl" else "cpu")
        distributed.all_reduce(x)
        return x


def _leave_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
