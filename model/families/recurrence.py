"""For layers that carry a state from each token to the next."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..dense_attend import DenseAttend


class Stateless(DenseAttend):
    """Answers as the cache's `PartialAttend` does. Without a cache, every document starts afresh."""

    def recall(self, layer: int) -> None:
        return None

    def remember(self, layer: int, state: Tensor) -> None:
        pass


class Scan:
    """Runs a recurrence for all sequences together: round i takes the i-th token of each one that is so long."""

    def __init__(self, documents: Tensor) -> None:
        """documents: [batch, tokens]. The states are in the order of these numbers, row by row."""
        rows = torch.arange(len(documents), device=documents.device)[:, None] << 33
        _, owners, lengths = (rows + documents).flatten().unique(return_inverse=True, return_counts=True)
        self.sequences, self._longest_first = len(lengths), lengths.argsort(descending=True, stable=True)
        rounds = owners.argsort(stable=True).argsort() - (lengths.cumsum(0) - lengths)[owners]
        self._order = (rounds * len(lengths) + self._longest_first.argsort()[owners]).argsort()
        self._sizes = rounds.bincount().tolist()

    def run(self, step: Callable[..., tuple[Tensor, Tensor]], state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """state [sequences, ...] and inputs [batch, tokens, ...] -> the outputs [batch, tokens, ...] and the last state

        step(state, *inputs) -> (output, state), for one token of each of some sequences.
        """
        state, ended, outputs = state[self._longest_first], list[Tensor](), []
        for now in zip(*(x.flatten(0, 1)[self._order].split(self._sizes) for x in inputs), strict=True):
            if len(now[0]) < len(state):
                state, ended = state[: len(now[0])], [state[len(now[0]) :], *ended]
            output, state = step(state, *now)
            outputs.append(output)
        joined = torch.cat(outputs)[self._order.argsort()].unflatten(0, inputs[0].shape[:2])
        return joined, torch.cat([state, *ended])[self._longest_first.argsort()]

    def shifted(self, last: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's predecessor in x, and the new last."""
        return self.run(lambda earlier, now: (earlier, now), last, x)
