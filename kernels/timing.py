"""How long a call keeps its device busy."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

import torch

from .call_list import CallList
from .cuda.graph import Graph

_LEAST_SECONDS, _CALLS_IN_A_GRAPH = 0.02, 20


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@torch.no_grad()
def seconds(calls: Sequence[Callable[[], Any]], device: torch.device) -> float:
    """Of one call, in the best round. They take turns, so calls on several copies of a weight find cold caches."""
    count = max(len(calls), _CALLS_IN_A_GRAPH if device.type == "cuda" else 1)
    nothing = torch.empty(1, device=device)

    def one_round() -> torch.Tensor:
        for call in islice(cycle(calls), count):
            call()
        return nothing

    one_round()  # which compiles and checks
    # On a GPU, the figure would otherwise be Python's time to launch it.
    run: Callable[[], torch.Tensor] = one_round
    if device.type == "cuda":
        run = Graph(one_round, device).replay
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
