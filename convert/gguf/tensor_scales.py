"""NAME.scale beside NAME.weight, as llama.cpp's converter writes for NVFP4: one factor, or one for each expert."""

from pathlib import Path

import torch
from torch import Tensor

from ...errors import BadCheckpoint
from ...kernels.unpack import SCALED_NVFP4, block_size
from ..architectures import GGUFFormat
from ..checkpoint import Stored


def with_scales_applied(path: Path, architecture: GGUFFormat, stored: dict[str, Stored]) -> dict[str, Stored]:
    """NAME.input_scale is dropped. It serves only to round activations to 4 bits, which we do not do."""
    own_scales = tuple(name for name in architecture.gguf_modules.values() if name.endswith(".scale"))
    tensors = dict(stored)
    for name, scale in stored.items():
        stem, _, role = name.rpartition(".")
        weight = f"{stem}.weight"
        if role not in ("scale", "input_scale") or weight not in stored or name.endswith(own_scales):
            continue
        del tensors[name]
        if role == "scale":
            if scale.shape not in ((1,), stored[weight].shape[:-2]):
                raise BadCheckpoint(f"{path}: {name} has shape {list(scale.shape)}, which does not fit {weight}")
            tensors[weight] = _scaled(stored[weight], scale.dequantize())
            stored[weight].release()
    return tensors


def _scaled(weight: Stored, factors: Tensor) -> Stored:
    """factors: [1 or experts]"""
    if weight.packing != "NVFP4":
        return Stored((weight.dequantize().reshape(len(factors), -1) * factors[:, None]).view(weight.shape))
    _, size = block_size("NVFP4")
    blocks = weight.data.reshape(len(factors), -1, size)
    as_bytes = factors.view(-1, 1, 1).view(torch.uint8).expand(-1, blocks.shape[1], -1)
    return Stored(torch.cat([blocks, as_bytes], -1).view(*weight.shape[:-1], -1), SCALED_NVFP4)
