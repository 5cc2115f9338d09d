"""Torch dequantizers for GGML's block formats.

A packed matrix is `uint8 [rows, bytes]` plus the name of its packing, such as "Q4_K". Each function here turns
blocks `[n, block bytes]` into values `[n, ...]`, in order.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

_CPU = torch.device("cpu")
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# No file has this type. It is an NVFP4 block and then the float32 scale of its tensor, which a GGUF keeps apart.
SCALED_NVFP4 = "SCALED_NVFP4"


@cache
def block_size(packing: str) -> tuple[int, int]:
    """The number of values and of bytes in one block."""
    if packing == SCALED_NVFP4:
        return 64, 40
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[packing]]


@cache
def codebook(packing: str | None, device: torch.device = _CPU) -> Tensor:
    """uint8 [entries * 4 or 8]: the magnitudes that an IQ2 or IQ3 type chooses from. Other types have none."""
    grid = np.zeros(0)
    if packing and packing.startswith(("IQ2", "IQ3")):
        import gguf

        kind = getattr(gguf.quants, packing)
        kind.init_grid()
        grid = kind.grid
    return torch.from_numpy(grid.astype(np.uint8).ravel()).to(device)


def row_width(weight: Tensor, packing: str | None) -> int:
    """The number of values in a row of a dense (`packing=None`) or packed matrix."""
    if packing is None:
        return weight.shape[-1]
    values, size = block_size(packing)
    return weight.shape[-1] // size * values


def packings_for(width: int, row_bytes: int) -> list[str]:
    """The packings in which a row of that many values takes that many bytes."""
    fitting = []
    for packing in TORCH_UNPACKERS:
        values, size = block_size(packing)
        if width % values == 0 and width // values * size == row_bytes:
            fitting.append(packing)
    return fitting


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
    if packed.numel() == 0:
        return torch.empty(shape, dtype=torch.float32, device=packed.device)
    if packing in TORCH_UNPACKERS:
        return TORCH_UNPACKERS[packing](blocks).reshape(shape)
    if packing == SCALED_NVFP4:
        return (unpack(blocks[:, :-4], "NVFP4") * blocks[:, -4:].contiguous().view(torch.float32)).reshape(shape)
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
    return (_fields(data[:, 4:], 4, 16) | (_fields(data[:, :4], 1, 1) << 4)).float()


def _k_quant(blocks: Tensor, codes: Tensor) -> Tensor:
    """Q4_K and Q5_K: eight groups, whose 6-bit scales and minimums share twelve bytes."""
    first_scales, first_mins, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    # The last four of each have their low four bits in `rest`, and their high two above the first four.
    last_scales = (rest & 15) | ((first_scales >> 6) << 4)
    last_mins = (rest >> 4) | ((first_mins >> 6) << 4)
    scales = torch.cat([first_scales & 63, last_scales], 1) * _half(blocks, 0)
    mins = torch.cat([first_mins & 63, last_mins], 1) * _half(blocks, 2)
    return _grouped(codes, scales) - mins[..., None]


def _q6_k(blocks: Tensor) -> Tensor:
    codes = (_fields(blocks[:, :128], 4, 64) | (_fields(blocks[:, 128:192], 2, 32) << 4)).float() - 32
    return _grouped(codes, blocks[:, 192:208].view(torch.int8) * _half(blocks, 208))


def _grouped(codes: Tensor, scales: Tensor) -> Tensor:
    """codes [n, values] times the scales [n, groups] of their equal groups."""
    return codes.unflatten(1, (scales.shape[1], -1)) * scales[..., None]


def _q2_k(blocks: Tensor) -> Tensor:
    scales = (blocks[:, :16] & 15) * _half(blocks, 80)
    mins = (blocks[:, :16] >> 4) * _half(blocks, 82)
    return _grouped(_fields(blocks[:, 16:80], 2, 32), scales) - mins[..., None]


def _q3_k(blocks: Tensor) -> Tensor:
    codes = (_fields(blocks[:, 32:96], 2, 32) | (_fields(blocks[:, :32], 1, 32) << 2)).float() - 4
    steps = (_fields(blocks[:, 96:104], 4, 8) | (_fields(blocks[:, 104:108], 2, 4) << 4)).float() - 32
    return _grouped(codes, steps * _half(blocks, 108))


def _iq4_levels(data: Tensor) -> Tensor:
    # Filled in on the device, since a CUDA graph cannot copy from the host.
    levels = torch.stack([data.new_full((), level, dtype=torch.float32) for level in IQ4_LEVELS])
    return levels[_fields(data, 4, 16).int()]


def _iq4_xs(blocks: Tensor) -> Tensor:
    steps = (_fields(blocks[:, 4:8], 4, 1) | (_fields(blocks[:, 2:4], 2, 1) << 4)).float() - 32
    return _grouped(_iq4_levels(blocks[:, 8:]), steps * _half(blocks, 0))


def _from_codebook(packing: str, blocks: Tensor, entries: Tensor, signs: Tensor, steps: Tensor) -> Tensor:
    """IQ2 and IQ3. entries [n, 32 or 64] choose magnitudes, signs [n, 32] have a bit a value, steps are [n, groups]."""
    magnitudes = codebook(packing, blocks.device).view(-1, 256 // entries.shape[1])[entries.int()].flatten(1)
    unit = {"IQ3_S": 1, "IQ3_XXS": 1 / 4}.get(packing, 1 / 8)
    codes = magnitudes * (1.0 - 2 * _fields(signs, 1, 1))
    return _grouped(codes, (2 * steps + 1) * unit * _half(blocks, 0))


def _even_signs(sevens: Tensor) -> Tensor:
    """Gives seven signs their eighth, which makes the number of negative values even."""
    parity = sevens ^ (sevens >> 4)
    parity = parity ^ (parity >> 2)
    parity = parity ^ (parity >> 1)
    return sevens | (parity << 7)


def _xxs(packing: str, blocks: Tensor, entries: Tensor, words: Tensor) -> Tensor:
    """words [n, 8, 4]: for each group, four times seven signs and then a scale."""
    a, b, c, d = words.unbind(2)
    sevens = torch.stack([a, (b << 1) | (a >> 7), (c << 2) | (b >> 6), (d << 3) | (c >> 5)], 2).flatten(1) & 127
    return _from_codebook(packing, blocks, entries, _even_signs(sevens), d >> 4)


def _iq2_xxs(blocks: Tensor) -> Tensor:
    entries, words = blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    return _xxs("IQ2_XXS", blocks, entries.flatten(1), words)


def _iq2_xs(blocks: Tensor) -> Tensor:
    low, high = blocks[:, 2:66].unflatten(1, (32, 2)).unbind(2)
    entries = low | ((high & 1).int() << 8)
    return _from_codebook("IQ2_XS", blocks, entries, _even_signs(high >> 1), _fields(blocks[:, 66:], 4, 1))


def _iq2_s(blocks: Tensor) -> Tensor:
    entries = blocks[:, 2:34] | (_fields(blocks[:, 66:74], 2, 1).int() << 8)
    return _from_codebook("IQ2_S", blocks, entries, blocks[:, 34:66], _fields(blocks[:, 74:], 4, 1))


def _iq3_s(blocks: Tensor) -> Tensor:
    entries = blocks[:, 2:66] | (_fields(blocks[:, 66:74], 1, 1).int() << 8)
    return _from_codebook("IQ3_S", blocks, entries, blocks[:, 74:106], _fields(blocks[:, 106:], 4, 1))


TORCH_UNPACKERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": lambda b: b[:, 2:].view(torch.int8) * _half(b, 0),
    "Q4_0": lambda b: (_fields(b[:, 2:], 4, 16).float() - 8) * _half(b, 0),
    "Q4_1": lambda b: _fields(b[:, 4:], 4, 16) * _half(b, 0) + _half(b, 2),
    "Q5_0": lambda b: (_five_bit_codes(b[:, 2:]) - 16) * _half(b, 0),
    "Q5_1": lambda b: _five_bit_codes(b[:, 4:]) * _half(b, 0) + _half(b, 2),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda b: _k_quant(b, _fields(b[:, 16:], 4, 32)),
    "Q5_K": lambda b: _k_quant(b, _fields(b[:, 48:], 4, 32) | (_fields(b[:, 16:48], 1, 32) << 4)),
    "Q6_K": _q6_k,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": lambda b: _xxs("IQ3_XXS", b, b[:, 2:66], b[:, 66:].unflatten(1, (8, 4))),
    "IQ3_S": _iq3_s,
    "IQ4_NL": lambda b: _iq4_levels(b[:, 2:]) * _half(b, 0),
    "IQ4_XS": _iq4_xs,
}
