"""Reads GGML's blocks as they are stored. `unpack.py` has the same layouts in torch.

A thread reads a unit: two spans of 16 neighbouring weights, chosen so that it uses all of the bytes that it loads.
A span is (codes, scale, offset). The codes are four words with a byte a weight, and a weight is code * scale - offset.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..unpack import IQ4_LEVELS
from .loads import byte, half, short, sixteen_bytes, two_halves, word

# Masks for each of a word's four bytes.
_LOW_BIT = tl.constexpr(0x01010101)
_LOW_2_BITS = tl.constexpr(0x03030303)
_LOW_4_BITS = tl.constexpr(0x0F0F0F0F)
_SIGNS = tl.constexpr(-0x7F7F7F80)  # 0x80808080, which turns signed bytes into codes around 128
_IQ4_WORDS = tl.constexpr(tuple(int.from_bytes([level + 128] * 4, signed=True) for level in IQ4_LEVELS))


@triton.jit
def first_column(unit: tensor, span: tensor, PACKING: constexpr) -> tensor:
    """Where in its row span 0 or 1 of a unit starts."""
    # How many spans apart the two are depends on how the type shares its bytes between groups.
    wide: constexpr = PACKING == "Q2_K" or (PACKING == "Q3_K" or PACKING == "Q6_K")
    apart: constexpr = 4 if wide else 2 if PACKING == "Q4_K" or PACKING == "Q5_K" else 1
    return (unit // apart * 2 * apart + span * apart + unit % apart) * 16


@triton.jit
def _nibbles(words: tl.tuple) -> tl.tuple:
    return [each & _LOW_4_BITS for each in words], [(each >> 4) & _LOW_4_BITS for each in words]


@triton.jit
def _spread(bits: tensor) -> tensor:
    """The lowest four bits, one to a byte."""
    return ((bits & 15) * 0x00204081) & _LOW_BIT


@triton.jit
def _small_block(start: tensor, block: tensor, BITS: constexpr, HAS_MINIMUM: constexpr) -> tl.tuple:
    """Q4_0, Q4_1, Q5_0 and Q5_1."""
    scale = half(start, block)
    header = 4 if HAS_MINIMUM else 2
    offset = -half(start, block + 2) if HAS_MINIMUM else scale * (1 << (BITS - 1))
    low, high = _nibbles(sixteen_bytes(start, block + header + (4 if BITS == 5 else 0), False))
    if BITS == 5:
        fifths = word(start, block + header)
        low = [low[i] | (_spread(fifths >> (4 * i)) << 4) for i in (0, 1, 2, 3)]
        high = [high[i] | (_spread(fifths >> (4 * i + 16)) << 4) for i in (0, 1, 2, 3)]
    return (low, scale, offset), (high, scale, offset)


@triton.jit
def _q8_0(start: tensor, block: tensor) -> tl.tuple:
    scale = half(start, block)
    return [([each ^ _SIGNS for each in sixteen_bytes(start, block + at, False)], scale, scale * 128) for at in (2, 18)]


@triton.jit
def _q4_k(start: tensor, block: tensor, unit: tensor, BITS: constexpr) -> tl.tuple:
    """Q5_K too."""
    factors, scales, minimums, rest = sixteen_bytes(start, block, True)
    scales, minimums, rest = [each >> ((unit & 2) * 8) for each in (scales, minimums, rest)]
    scales = tl.where(unit < 4, scales & 0x3F3F, (rest & 0x0F0F) | ((scales >> 2) & 0x3030))
    minimums = tl.where(unit < 4, minimums & 0x3F3F, ((rest >> 4) & 0x0F0F) | ((minimums >> 2) & 0x3030))
    step, minimum_step = two_halves(factors)
    low, high = _nibbles(sixteen_bytes(start, block + (48 if BITS == 5 else 16) + 16 * unit, True))
    if BITS == 5:
        fifths = [each >> (unit & 6) for each in sixteen_bytes(start, block + 16 + 16 * (unit & 1), True)]
        low = [low[i] | ((fifths[i] & _LOW_BIT) << 4) for i in (0, 1, 2, 3)]
        high = [high[i] | (((fifths[i] >> 1) & _LOW_BIT) << 4) for i in (0, 1, 2, 3)]
    first = (low, (scales & 63) * step, (minimums & 63) * minimum_step)
    second = (high, (scales >> 8) * step, (minimums >> 8) * minimum_step)
    return first, second


@triton.jit
def _two_bits(start: tensor, at: tensor, unit: tensor) -> tl.tuple:
    """From the 64 bytes of two-bit fields that Q2_K, Q3_K and Q6_K have."""
    words = [each >> (unit & 2) for each in sixteen_bytes(start, at + (unit & 4) * 8 + (unit & 1) * 16, False)]
    return [each & _LOW_2_BITS for each in words], [(each >> 4) & _LOW_2_BITS for each in words]


@triton.jit
def _q6_k(start: tensor, block: tensor, unit: tensor) -> tl.tuple:
    low = _nibbles(sixteen_bytes(start, block + 16 * unit, False))
    high = _two_bits(start, block + 128, unit)
    step = half(start, block + 208)
    group = unit + (unit & 4)
    spans = ()
    for span in tl.static_range(2):
        scale = byte(start, block + 192 + group + 4 * span).to(tl.int8) * step
        spans += (([low[span][i] | (high[span][i] << 4) for i in (0, 1, 2, 3)], scale, scale * 32),)
    return spans


@triton.jit
def _q2_k(start: tensor, block: tensor, unit: tensor) -> tl.tuple:
    codes = _two_bits(start, block + 16, unit)
    step = half(start, block + 80)
    minimum_step = half(start, block + 82)
    both = [byte(start, block + unit + (unit & 4) + 4 * span) for span in (0, 1)]
    return [(codes[span], (both[span] & 15) * step, (both[span] >> 4) * minimum_step) for span in (0, 1)]


@triton.jit
def _q3_k(start: tensor, block: tensor, unit: tensor) -> tl.tuple:
    low = _two_bits(start, block + 32, unit)
    thirds = sixteen_bytes(start, block + 16 * (unit & 1), False)
    step = half(start, block + 108)
    tops = byte(start, block + 104 + (unit & 3))
    spans = ()
    for span in tl.static_range(2):
        group = unit + (unit & 4) + 4 * span
        bottom = (byte(start, block + 96 + (group & 7)) >> (unit & 4)) & 15
        scale = ((bottom | (((tops >> (group // 4 * 2)) & 3) << 4)) - 32) * step
        codes = [low[span][i] | (((thirds[i] >> (group // 2)) & _LOW_BIT) << 2) for i in (0, 1, 2, 3)]
        spans += ((codes, scale, scale * 4),)
    return spans


@triton.jit
def _iq4_codes(nibbles: tensor) -> tensor:
    """Looks up four levels at once: each bit of a nibble halves the choice."""
    choices = [_IQ4_WORDS[i] for i in (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)]
    for bit in tl.static_range(4):
        is_set = ((nibbles >> bit) & _LOW_BIT) * 255
        halved = ()
        for i in tl.static_range(8 >> bit):
            halved += ((~is_set & choices[2 * i]) | (is_set & choices[2 * i + 1]),)
        choices = halved
    return choices[0]


@triton.jit
def _iq4(start: tensor, at: tensor, scale: tensor) -> tl.tuple:
    nibbles = _nibbles(sixteen_bytes(start, at, False))
    return [([_iq4_codes(each) for each in nibbles[span]], scale, scale * 128) for span in (0, 1)]


@triton.jit
def _iq4_xs(start: tensor, block: tensor, unit: tensor) -> tl.tuple:
    low = (byte(start, block + 4 + unit // 2) >> ((unit & 1) * 4)) & 15
    high = (short(start, block + 2) >> (2 * unit)) & 3
    steps = low | (high << 4)
    return _iq4(start, block + 8 + 16 * unit, (steps - 32) * half(start, block))


@triton.jit
def _even_signs(seven: tensor) -> tensor:
    """Gives seven signs their eighth, which makes the number of negative values even."""
    parity = seven ^ (seven >> 4)
    parity ^= parity >> 2
    return seven | (((parity ^ (parity >> 1)) & 1) << 7)


@triton.jit
def _eight_values(start: tensor, block: tensor, unit: tensor, PART: constexpr, PACKING: constexpr) -> tl.tuple:
    """For a quarter of a unit of an IQ2 or IQ3 type: its two words in the codebook, its eight signs and its steps."""
    if PACKING == "IQ2_XXS" or PACKING == "IQ3_XXS":
        extras = word(start, block + 6 + 8 * unit if PACKING == "IQ2_XXS" else block + 66 + 4 * unit)
        signs = _even_signs((extras >> (7 * PART)) & 127)
        steps = extras >> 28
    elif PACKING == "IQ2_XS":
        extras = short(start, block + 2 + 8 * unit + 2 * PART)
        signs = _even_signs(extras >> 9)
        steps = byte(start, block + 66 + unit) >> (PART // 2 * 4)
    elif PACKING == "IQ2_S":
        extras = byte(start, block + 66 + unit) >> (2 * PART)
        signs = byte(start, block + 34 + 4 * unit + PART)
        steps = byte(start, block + 74 + unit) >> (PART // 2 * 4)
    else:
        extras = byte(start, block + 66 + unit) >> (2 * PART)
        signs = byte(start, block + 74 + 4 * unit + PART)
        steps = byte(start, block + 106 + unit // 2) >> ((unit & 1) * 4)
    if PACKING == "IQ3_XXS" or PACKING == "IQ3_S":
        pair = short(start, block + 2 + 8 * unit + 2 * PART)
        ninth = 256 if PACKING == "IQ3_S" else 0
        entries = (pair & 255) | ((extras << 8) & ninth), (pair >> 8) | ((extras << 7) & ninth)
    else:
        if PACKING == "IQ2_XXS":
            entry = byte(start, block + 2 + 8 * unit + PART)
        elif PACKING == "IQ2_XS":
            entry = extras & 511
        else:
            entry = byte(start, block + 2 + 4 * unit + PART) | ((extras & 3) << 8)
        entries = 2 * entry, 2 * entry + 1
    return entries, signs, steps & 15


@triton.jit
def _from_codebook(start: tensor, block: tensor, unit: tensor, codebook: tensor, PACKING: constexpr) -> tl.tuple:
    step = half(start, block) * (1 if PACKING == "IQ3_S" else 0.25 if PACKING == "IQ3_XXS" else 0.125)
    spans = ()
    for span in tl.static_range(2):
        codes = ()
        for part in tl.static_range(2 * span, 2 * span + 2):
            entries, signs, steps = _eight_values(start, block, unit, part, PACKING)
            for i in tl.static_range(2):
                sizes = tl.load(codebook.to(tl.pointer_type(tl.int32)) + entries[i])
                negative = _spread(signs >> (4 * i))
                # Negates the marked bytes, as ~x + 1. No magnitude is 0, so nothing carries into the next byte.
                signed = (sizes ^ (negative * 255)) + negative
                codes += (signed ^ _SIGNS,)
        scale = (2 * steps + 1) * step
        spans += ((codes, scale, scale * 128),)
    return spans


@triton.jit
def read_unit(start: tensor, row: tensor, unit: tensor, codebook: tensor, FORMAT: constexpr) -> tl.tuple:
    """The two spans of a unit of the row that lies `row` bytes after `start`. FORMAT is what `format_of` gives."""
    name: constexpr = FORMAT[0]
    units: constexpr = FORMAT[1] // 32
    block = row + unit // units * FORMAT[2]
    unit = unit & (units - 1)
    if name == "Q4_0" or name == "Q4_1":
        spans = _small_block(start, block, 4, name == "Q4_1")
    elif name == "Q5_0" or name == "Q5_1":
        spans = _small_block(start, block, 5, name == "Q5_1")
    elif name == "Q4_K" or name == "Q5_K":
        spans = _q4_k(start, block, unit, 5 if name == "Q5_K" else 4)
    elif name == "Q8_0":
        spans = _q8_0(start, block)
    elif name == "Q2_K":
        spans = _q2_k(start, block, unit)
    elif name == "Q3_K":
        spans = _q3_k(start, block, unit)
    elif name == "Q6_K":
        spans = _q6_k(start, block, unit)
    elif name == "IQ4_NL":
        spans = _iq4(start, block + 2, half(start, block))
    elif name == "IQ4_XS":
        spans = _iq4_xs(start, block, unit)
    else:
        spans = _from_codebook(start, block, unit, codebook, name)
    return spans


@triton.jit
def unit_values(start: tensor, row: tensor, unit: tensor, codebook: tensor, FORMAT: constexpr) -> tensor:
    """`read_unit` as float32 [units, 2, 16]."""
    spans = read_unit(start, row, unit, codebook, FORMAT)
    values = ()
    for span in tl.static_range(2):
        codes, scale, offset = spans[span]
        words = tl.join(tl.join(codes[0], codes[2]), tl.join(codes[1], codes[3]))
        codes = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)) & 255
        # With these bits set, a code is the float 2^23 + code. That is cheaper than a conversion.
        codes = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        values += (tl.reshape(codes, [row.shape[0], 16]) * scale[:, None] - offset[:, None],)
    return tl.permute(tl.join(values[0], values[1]), 0, 2, 1)
