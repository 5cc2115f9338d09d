"""Tells an edit's hooks which tokens the model is working on, in this thread."""

import threading
from typing import NamedTuple

from torch import Tensor


class RunningTokens(NamedTuple):
    positions: Tensor  # [batch, tokens], with -1 for padding
    keep: Tensor | None = None  # the indices of those that reach the head


class _Running(threading.local):
    tokens: RunningTokens | None = None  # it stays after the layers have run, for the head


running = _Running()
