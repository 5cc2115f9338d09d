"""How long a call keeps its device busy."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice

import torch

from .cuda.graph import CudaGraph
from .jit.call_list import CallList

_LEAST_SECONDS = 0.02  # of all rounds together
_CALLS_IN_A_GRAPH = 20


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@torch.no_grad()
def seconds(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """One call's time, in the best round. The calls take turns, so those on copies of a weight find cold caches."""
    count = max(len(calls), _CALLS_IN_A_GRAPH if device.type == "cuda" else 1)
    placeholder = torch.empty(1, device=device)

    def one_round() -> torch.Tensor:
        for call in islice(cycle(calls), count):
            call()
        return placeholder

    one_round()  # this compiles the kernels, and checks them
    # A GPU's round is replayed, or the figure would be Python's time to launch it.
    run: Callable[[], torch.Tensor] = one_round
    if device.type == "cuda":
        run = CudaGraph(one_round, device).replay
    elif device.type != "cpu":
        run = CallList(one_round).replay
    run()
    synchronize(device)
    rounds: list[float] = []
    while sum(rounds) < _LEAST_SECONDS:
        started = time.perf_counter()
        run()
        synchronize(device)
        rounds.append(time.perf_counter() - started)
    return min(rounds) / count
