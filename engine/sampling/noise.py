"""The random numbers of sampling: one for each token of the vocabulary, at each place of a text.

The token with the highest weight / E is drawn, where E is exponential noise. That is the Gumbel-max trick. A drafter
that uses the same noise draws the same token whenever its weights are similar, so its guesses stand.
"""

from typing import NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

_Integers = TypeVar("_Integers", np.ndarray, Tensor)
_WORD = 2**32
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97, 0x2C1B3C6D)  # odd, and below 2**31, so that no product overflows int64


class NoiseKey(NamedTuple):
    """Two 32-bit words that decide the noise at one place."""

    first: int = 0
    second: int = 0


class Draws(NamedTuple):
    """The keys of one text. Each follows from its place, so the text does not depend on batches or drafts."""

    seed: int
    sample: int  # which of a prompt's `n` samples it is
    start: int = 0  # the place of the next token

    def key(self, ahead: int) -> NoiseKey:
        digest = xxhash.xxh3_64_intdigest(f"{self.seed % 2**64} {self.sample} {self.start + ahead}".encode())
        return NoiseKey(*divmod(digest, _WORD))


def random_seed() -> int:
    """From torch's generator, so that `torch.manual_seed` makes it repeat."""
    return int(torch.randint(2**62, (), device="cpu"))


def uniform(tokens: _Integers, first: int | _Integers, second: int | _Integers) -> _Integers:
    """A number in (0, 1) for each of the int64 tokens, by a hash that is the same on every device."""
    word = tokens ^ first
    for multiplier in _MULTIPLIERS:
        word = (word ^ (word >> 16)) * multiplier % _WORD
        word = (word ^ (word >> 15)) ^ second
    return (word + 0.5) / _WORD
