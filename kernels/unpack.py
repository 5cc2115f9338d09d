"""Torch dequantizers for GGML's block formats.

A packed matrix is `uint8 [rows, bytes]` plus the name of its packing, such as "Q4_K". Each function here turns
blocks `[n, block bytes]` into values `[n, ...]`, in order.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@cache
def block_size(packing: str) -> tuple[int, int]:
    """The number of values and of bytes in one block."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[packing]]


def row_width(weight: Tensor, packing: str | None) -> int:
    """The number of values in a row of a dense (`packing=None`) or packed matrix."""
    if packing is None:
        return weight.shape[-1]
    values, size = block_size(packing)
    return weight.shape[-1] // size * values


def can_unpack(packing: str) -> bool:
    if packing in TORCH_UNPACKERS:
        return True
    try:
        unpack(torch.zeros(1, block_size(packing)[1], dtype=torch.uint8), packing)
    except NotImplementedError:
        return False
    return True


def unpack(packed: Tensor, packing: str) -> Tensor:
    """uint8 [..., bytes] -> float32 [..., values]"""
    blocks = packed.reshape(-1, block_size(packing)[1])
    shape = (*packed.shape[:-1], row_width(packed, packing))
    if not len(blocks):
        return torch.empty(shape, dtype=torch.float32, device=packed.device)
    if packing in TORCH_UNPACKERS:
        return TORCH_UNPACKERS[packing](blocks).reshape(shape)
    import gguf

    values = gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[packing])
    return torch.from_numpy(values).reshape(shape).to(packed.device)


def _half(blocks: Tensor, at: int) -> Tensor:
    """The float16 at byte `at` of each block: [n, 1]"""
    return blocks[:, at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Splits bytes into `bits`-wide fields. Each `run` bytes give their lowest fields, then their next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return ((data.unflatten(1, (-1, 1, run)) >> shifts[:, None]) & (2**bits - 1)).flatten(1)


def _five_bit_codes(data: Tensor) -> Tensor:
    return (_fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4).float()


def _k_quant(blocks: Tensor, codes: Tensor) -> Tensor:
    """Q4_K and Q5_K: eight groups, whose 6-bit scales and minimums share twelve bytes."""
    first_scales, first_mins, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = torch.cat([first_scales & 63, rest & 15 | first_scales >> 6 << 4], 1) * _half(blocks, 0)
    mins = torch.cat([first_mins & 63, rest >> 4 | first_mins >> 6 << 4], 1) * _half(blocks, 2)
    return codes.unflatten(1, (8, 32)) * scales[..., None] - mins[..., None]


def _q6_k(blocks: Tensor) -> Tensor:
    codes = (_fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4).float() - 32
    scales = blocks[:, 192:208].view(torch.int8) * _half(blocks, 208)
    return codes.unflatten(1, (16, 16)) * scales[..., None]


def _iq4_xs(blocks: Tensor) -> Tensor:
    scales = ((_fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4).float() - 32) * _half(blocks, 0)
    # Filled in on the device, since a CUDA graph cannot copy from the host.
    levels = torch.stack([scales.new_full((), level) for level in _IQ4_LEVELS])
    return levels[_fields(blocks[:, 8:], 4, 16).int()].unflatten(1, (8, 32)) * scales[..., None]


TORCH_UNPACKERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": lambda b: b[:, 2:].view(torch.int8) * _half(b, 0),
    "Q4_0": lambda b: (_fields(b[:, 2:], 4, 16).float() - 8) * _half(b, 0),
    "Q4_1": lambda b: _fields(b[:, 4:], 4, 16) * _half(b, 0) + _half(b, 2),
    "Q5_0": lambda b: (_five_bit_codes(b[:, 2:]) - 16) * _half(b, 0),
    "Q5_1": lambda b: _five_bit_codes(b[:, 4:]) * _half(b, 0) + _half(b, 2),
    "Q4_K": lambda b: _k_quant(b, _fields(b[:, 16:], 4, 32)),
    "Q5_K": lambda b: _k_quant(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4),
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
}
