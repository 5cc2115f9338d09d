"""Norm weights that a folder stores minus one, as Gemma 3's does.

Adding the one rounds small weights. For those norms, a GGUF keeps the folder's values in its metadata, so that
converting back is exact.
"""

import numpy as np
import torch
from torch import Tensor

from ..model import Config
from .architectures import architecture_of
from .checkpoint import Checkpoint, Stored
from .fields import Fields
from .selection import Selection


def shifted(config: Config, tensors: dict[str, Stored]) -> tuple[dict[str, Stored], dict[str, Tensor]]:
    """A folder's tensors as the model needs them, and the folder's own values for those that this changes."""
    norms = {name: tensor.data for name, tensor in tensors.items() if architecture_of(config).is_shifted(name)}
    return tensors | {name: Stored(norm.float() + 1) for name, norm in norms.items()}, norms


def read_unshifted(config: Config, metadata: Fields) -> dict[str, Tensor]:
    keys = [key for key in metadata.values if key.startswith(_prefix(config))]
    return {key.removeprefix(_prefix(config)): torch.tensor(metadata.items(key, float)) for key in keys}


def unshifted_metadata(checkpoint: Checkpoint, tensors: dict[str, Selection]) -> dict[str, np.ndarray]:
    config = checkpoint.config
    names = filter(architecture_of(config).is_shifted, sorted(tensors))
    lost = {name: _lost_by_shift(tensors[name], checkpoint) for name in names}
    return {_prefix(config) + name: norm.numpy() for name, norm in lost.items() if norm is not None}


def unshifted(norm: Selection, checkpoint: Checkpoint) -> Stored:
    """The weight as a folder stores it."""
    values = _values(norm)
    original = checkpoint.unshifted_norms.get(norm.name)
    if original is not None and torch.equal(original.float() + 1, values):  # the weight has not been edited
        return Stored(original)
    return Stored(values - 1)


def _lost_by_shift(norm: Selection, checkpoint: Checkpoint) -> Tensor | None:
    """The folder's weight as float32, if subtracting one does not give its bits back."""
    original = unshifted(norm, checkpoint).dequantize()
    recomputed = _values(norm) - 1
    has_same_bits = torch.equal(original.view(torch.int32), recomputed.view(torch.int32))
    return None if has_same_bits else original


def _values(norm: Selection) -> Tensor:
    return norm.stored.dequantize().cpu()


def _prefix(config: Config) -> str:
    return f"{config.architecture}.unshifted."
