"""Gemma 3's norm weights. A folder stores each less one, and adding the one rounds small weights.

A GGUF keeps the folder's values in its metadata wherever that happens, so the way back is exact.
"""

import torch
from torch import Tensor

from ..model import Config
from .checkpoint import Checkpoint, Stored
from .fields import Fields
from .selection import Selection

UNSHIFTED_PREFIX = "gemma3.unshifted."


def is_shifted(name: str, config: Config) -> bool:
    return config.architecture == "gemma3" and name.endswith("norm.weight")


def read_unshifted(metadata: Fields) -> dict[str, Tensor]:
    keys = [key for key in metadata.values if key.startswith(UNSHIFTED_PREFIX)]
    return {key.removeprefix(UNSHIFTED_PREFIX): torch.tensor(metadata.items(key, float)) for key in keys}


def unshifted(norm: Selection, checkpoint: Checkpoint) -> Stored:
    """The weight as a folder stores it."""
    shifted, original = _values(norm), checkpoint.unshifted_norms.get(norm.name)
    still_true = original is not None and torch.equal(original.float() + 1, shifted)
    return Stored(original if original is not None and still_true else shifted - 1)


def lost_by_shift(norm: Selection, checkpoint: Checkpoint) -> Tensor | None:
    """The folder's weight as float32, if subtracting one does not give its bits back."""
    original = unshifted(norm, checkpoint).dequantize()
    return None if torch.equal(original.view(torch.int32), (_values(norm) - 1).view(torch.int32)) else original


def _values(norm: Selection) -> Tensor:
    return norm.stored.dequantize().cpu()
