"""Reads weights in groups of 32 values, straight from GGML's blocks. `unpack.py` has the same layouts in torch."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _byte(at: tensor) -> tensor:
    return tl.load(at).to(tl.int32)


@triton.jit
def _signed_byte(at: tensor) -> tensor:
    return tl.load(at).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def _half(at: tensor) -> tensor:
    # By bytes, since a misaligned load would be fatal to the whole process.
    return (_byte(at) | _byte(at + 1) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _nibbles(at: tensor, place: tensor) -> tensor:
    """Sixteen bytes hold the first 16 codes in their low halves, and the others in their high halves."""
    return _byte(at + place % 16) >> (place // 16 * 4) & 15


@triton.jit
def _five_bits(at: tensor, place: tensor) -> tensor:
    return _nibbles(at + 4, place) | (_byte(at + place // 8) >> (place % 8) & 1) << 4


@triton.jit
def _k_quant(block: tensor, group: tensor, place: tensor, FIVE_BITS: constexpr) -> tensor:
    scale, least, rest = _byte(block + 4 + group % 4), _byte(block + 8 + group % 4), _byte(block + 12 + group % 4)
    scale = tl.where(group < 4, scale & 63, rest & 15 | scale >> 6 << 4)
    least = tl.where(group < 4, least & 63, rest >> 4 | least >> 6 << 4)
    codes = _byte(block + (48 if FIVE_BITS else 16) + group // 2 * 32 + place) >> (group % 2 * 4) & 15
    if FIVE_BITS:
        codes |= (_byte(block + 16 + place) >> group & 1) << 4
    return codes * (scale * _half(block)) - least * _half(block + 2)


@triton.jit
def _q6_k(block: tensor, group: tensor, place: tensor) -> tensor:
    low = _byte(block + group // 4 * 64 + group % 2 * 32 + place) >> (group % 4 // 2 * 4) & 15
    high = _byte(block + 128 + group // 4 * 32 + place) >> (group % 4 * 2) & 3
    scales = block + 192 + 2 * group
    scale = tl.where(place < 16, _signed_byte(scales), _signed_byte(scales + 1))
    return ((low | high << 4) - 32) * (scale * _half(block + 208))


@triton.jit
def _iq4_xs(block: tensor, group: tensor, place: tensor) -> tensor:
    low = _byte(block + 4 + group // 2) >> (group % 2 * 4) & 15
    high = _byte(block + 2 + group // 4) >> (group % 4 * 2) & 3
    codes = _nibbles(block + 8 + 16 * group, place)
    # The sixteen levels' magnitudes, a byte each.
    four = tl.where(
        codes < 8, tl.where(codes < 4, 0x4153687F, 0x0A162331), tl.where(codes < 12, 0x26190D01, 0x71594535)
    )
    level = four >> (codes % 4 * 8) & 127
    return tl.where(codes < 8, -level, level) * (((low | high << 4) - 32) * _half(block))


@triton.jit
def read_groups(
    weight: tensor, row: tensor, group: tensor, WIDTH: constexpr, STRIDE: constexpr, PACKING: constexpr
) -> tensor:
    """float32 [rows, groups, 32], for row [rows] and group [groups]. Past the width it gives values, but not these."""
    start = weight + row.to(tl.int64)[:, None, None] * STRIDE
    group = tl.minimum(group, (WIDTH - 1) // 32)[None, :, None]
    place = tl.arange(0, 32)[None, None, :]
    if PACKING == "dense":
        values = tl.load(start + group * 32 + place, group * 32 + place < WIDTH, 0.0).to(tl.float32)
    elif PACKING == "Q8_0":
        values = _signed_byte(start + group * 34 + 2 + place) * _half(start + group * 34)
    elif PACKING == "Q4_0":
        values = (_nibbles(start + group * 18 + 2, place) - 8) * _half(start + group * 18)
    elif PACKING == "Q4_1":
        values = _nibbles(start + group * 20 + 4, place) * _half(start + group * 20) + _half(start + group * 20 + 2)
    elif PACKING == "Q5_0":
        values = (_five_bits(start + group * 22 + 2, place) - 16) * _half(start + group * 22)
    elif PACKING == "Q5_1":
        values = _five_bits(start + group * 24 + 4, place) * _half(start + group * 24) + _half(start + group * 24 + 2)
    elif PACKING == "Q4_K":
        values = _k_quant(start + group // 8 * 144, group % 8, place, False)
    elif PACKING == "Q5_K":
        values = _k_quant(start + group // 8 * 176, group % 8, place, True)
    elif PACKING == "Q6_K":
        values = _q6_k(start + group // 8 * 210, group % 8, place)
    else:
        tl.static_assert(PACKING == "IQ4_XS")
        values = _iq4_xs(start + group // 8 * 136, group % 8, place)
    return values
