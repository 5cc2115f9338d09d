"""Random weights and activations for the tests of the native kernels."""

from functools import cache

import gguf
import torch
from checkpoints import random_blocks

from gemma3n.kernels.unpack import block_size

DENSE = [torch.float32, torch.float16, torch.bfloat16]


@cache
def block_pool(packing):
    blocks = random_blocks(packing, 1021, block_size(packing)[0])
    return torch.from_numpy(blocks), torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[packing]))


def weights(packing, rows, width):
    """The packed matrix, and its values according to gguf."""
    chosen = torch.arange(rows * width // block_size(packing)[0]) % 1021
    return tuple(pool[chosen].view(rows, -1) for pool in block_pool(packing))


def with_outliers(*shape):
    return torch.randn(shape) * torch.where(torch.rand(shape) < 0.01, 50, 1)
