"""Wide loads, whose result stays in the thread that asked for it.

Every tensor here has one axis, with an entry for a thread, and a vector is a tuple of them. So Triton finds nothing to
exchange between threads, which it would do through shared memory and behind barriers.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def load_four(start: tensor, vector: tensor) -> tl.tuple:
    """One 128-bit load: the 32-bit values from start[4 * vector] on."""
    pairs = tl.load(start + vector[:, None] * 4 + tl.arange(0, 4)[None, :])
    even, odd = tl.split(tl.reshape(pairs, [vector.shape[0], 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def sixteen_bytes(start: tensor, at: tensor, ALIGNED: constexpr) -> tl.tuple:
    """Four int32 words from the byte `at`, which is even, or a multiple of 16 if ALIGNED."""
    start = start.to(tl.pointer_type(tl.int32))
    words = load_four(start, at >> 4)
    if not ALIGNED:
        # The bytes lie within two aligned vectors, each of which holds at least one of them. They are moved into place
        # by two words, then by one word, and then by two bytes, as the bits of `at` require.
        both = words + load_four(start, (at + 15) >> 4)
        six = [tl.where((at & 8) != 0, both[i + 2], both[i]) for i in (0, 1, 2, 3, 4, 5)]
        five = [tl.where((at & 4) != 0, six[i + 1], six[i]).to(tl.uint32).to(tl.uint64) for i in (0, 1, 2, 3, 4)]
        shift = ((at & 2) * 8).to(tl.uint64)
        words = [(((five[i + 1] << 32) | five[i]) >> shift).to(tl.int32) for i in (0, 1, 2, 3)]
    return words[0], words[1], words[2], words[3]


@triton.jit
def byte(start: tensor, at: tensor) -> tensor:
    return tl.load(start + at).to(tl.int32)


@triton.jit
def short(start: tensor, at: tensor) -> tensor:
    return tl.load((start + at).to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def word(start: tensor, at: tensor) -> tensor:
    """`at` need only be even."""
    return short(start, at) | (short(start, at + 2) << 16)


@triton.jit
def half(start: tensor, at: tensor) -> tensor:
    return tl.load((start + at).to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def two_halves(bits: tensor) -> tl.tuple:
    low = bits.to(tl.int16)
    high = (bits >> 16).to(tl.int16)
    return low.to(tl.float16, bitcast=True).to(tl.float32), high.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def aligned_start(weight: tensor, offset: tensor) -> tl.tuple:
    """The last aligned address up to weight + offset, and the bytes left over. Offsets from there fit in 32 bits."""
    return weight + (offset >> 4) * 16, (offset & 15).to(tl.int32)
