// The one form that every quantized type unpacks to, and the bit operations that the unpackers share.
#pragma once
#include "vector.h"

// 256 values of a row, laid out so that a lane is a group: lane g of codes[i] has the values 4i to 4i + 3 of group g.
// A dot product then needs no sums across lanes. With groups of 16, codes[4...] have the second eight groups.
#define CHUNK 256
typedef struct {
    i32x8 codes[8];
    f32x8 scales[2], minimums[2];  // the second vectors only with groups of 16
} Chunk;

// Part 0 of a Chunk is codes[0...3], and part 1 is codes[4...7]. This is the index, among the 256 values, of the first
// value in a part's lane 0.
INLINE int part_offset(int group, int part) { return part * (group == 32 ? 16 : 128); }

// The float16 at the start of each of eight blocks.
INLINE f32x8 gather_halves(const uint8_t *blocks, int stride) {
    u16x8 halves = {0};
    UNROLL for (int i = 0; i < 8; i++) halves[i] = LOAD(uint16_t, blocks + i * stride);
    return from_halves(halves);
}

INLINE f32x8 splat_half(const uint8_t *bytes) { return from_halves((u16x8){0} + LOAD(uint16_t, bytes)); }

// Bits [from, from + width) of each byte, moved to bit `to`.
INLINE i32x8 bit_field(i32x8 bytes, int from, int width, int to) {
    u32x8 moved = from > to ? (u32x8)bytes >> (from - to) : (u32x8)bytes << (to - from);
    return (i32x8)(moved & (((1u << width) - 1) << to) * 0x01010101u);
}

INLINE i32x8 shift_lanes(i32x8 x, u32x8 right) { return (i32x8)((u32x8)x >> right); }

// The lowest four bits of each lane, each as a byte.
INLINE u32x8 bits_as_bytes(u32x8 x) { return (x & 15) * 0x00204081 & 0x01010101; }

INLINE i32x8 eight_nibbles(const uint8_t *bytes) {
    return shift_lanes((i32x8){0} + LOAD(int32_t, bytes), (u32x8){0, 4, 8, 12, 16, 20, 24, 28}) & 15;
}
