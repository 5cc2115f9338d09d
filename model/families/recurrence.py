"""For layers that carry a state from each token to the next."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..dense_attend import DenseAttend


class DenseRecurrentAttend(DenseAttend):
    """A `RecurrentAttend` without a cache, where every document starts from zeros."""

    def read_state(self, layer: int) -> None:
        return None

    def write_state(self, layer: int, state: Tensor) -> None:
        """There is no later step to keep it for."""


class Scan:
    """Runs a recurrence for all sequences together: round i takes the i-th token of each one that is so long."""

    def __init__(self, documents: Tensor) -> None:
        """documents: [batch, tokens]. The states are in the order of these numbers, row by row."""
        rows = torch.arange(len(documents), device=documents.device)[:, None]
        labels = ((rows << 33) + documents).flatten()  # distinct for each sequence of the batch
        _, sequence_of, lengths = labels.unique(return_inverse=True, return_counts=True)
        self.sequences = len(lengths)

        # With the longest first, the sequences that are still running in a round are always the first few.
        self._longest_first = lengths.argsort(descending=True, stable=True)
        rank_of = self._longest_first.argsort()[sequence_of]
        place_when_grouped = sequence_of.argsort(stable=True).argsort()
        round_of = place_when_grouped - (lengths.cumsum(0) - lengths)[sequence_of]
        self._order = (round_of * self.sequences + rank_of).argsort()  # of the tokens: by round, and then by rank
        self._round_sizes = round_of.bincount().tolist()

    def run(self, step: Callable[..., tuple[Tensor, Tensor]], state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """state [sequences, ...] and inputs [batch, tokens, ...] -> the outputs [batch, tokens, ...] and the last state

        step(state, *inputs) -> (output, state), for one token of each of some sequences.
        """
        state = state[self._longest_first]
        ended: list[Tensor] = []
        outputs = []
        by_round = [x.flatten(0, 1)[self._order].split(self._round_sizes) for x in inputs]
        for running, *now in zip(self._round_sizes, *by_round, strict=True):
            if running < len(state):
                ended.insert(0, state[running:])
                state = state[:running]
            output, state = step(state, *now)
            outputs.append(output)
        joined = torch.cat(outputs)[self._order.argsort()].unflatten(0, inputs[0].shape[:2])
        return joined, torch.cat([state, *ended])[self._longest_first.argsort()]

    def shifted(self, last: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's predecessor in x, and each sequence's last token. last: [sequences, ...], from before x."""
        return self.run(lambda earlier, now: (earlier, now), last, x)
