"""What sampling is asked for one row of logits, and what it answers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..options import Options
from .noise import NoiseKey


class TokenRule(NamedTuple):
    """How the token is chosen from one row of logits."""

    options: Options
    history: Sequence[int] = ()  # for the repetition penalty and for logits processors
    noise: NoiseKey = NoiseKey()
    allowed: np.ndarray | None = None  # bool [vocabulary]
    token: int | None = None  # if given, it is only scored
    scores: Tensor | None = None  # [vocab]: if given, the token is drawn from these in place of the logits
    biases: Mapping[int, float] = {}  # added to these tokens' scores


class Choice(NamedTuple):
    token: int
    logprob: float  # NaN if the logits are broken
    top_logprobs: dict[int, float]
