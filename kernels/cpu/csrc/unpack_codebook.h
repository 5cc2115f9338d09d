// The IQ2 and IQ3 types. Each four or eight values are an entry of a codebook, which holds magnitudes, and a sign each.
#pragma once
#include "chunk.h"
#include "formats.h"

// IQ2_S and IQ3_S keep the high bits of their entries' numbers apart. Joining them is quicker in vectors.
INLINE void join_numbers(int type, const uint8_t *block, int32_t numbers[64]) {
    const u32x8 lanes = {0, 1, 2, 3, 4, 5, 6, 7};
    const int bits = type == IQ2_S ? 2 : 1;
    UNROLL for (int n = 0; n < 64 / bits; n += 8) {
        i32x8 high = shift_lanes((i32x8){0} + LOAD(int32_t, block + 66 + n * bits / 8), lanes * (uint32_t)bits);
        i32x8 low = CONVERT(from_bytes(LOAD(uint64_t, block + 2 + n)), i32x8) & 255;
        STORE(numbers + n, low | (high & (2 * bits - 1)) << 8);
    }
    __asm__("" : "+m"(*(int32_t(*)[64])numbers));  // or the compiler takes them out of the vectors lane by lane
}

// The codebook's number for the block's nth entry.
INLINE uint32_t entry_number(int type, const uint8_t *block, const int32_t *joined, int n) {
    switch (type) {
    case IQ2_XXS: return block[2 + n / 4 * 8 + n % 4];
    case IQ2_XS: return LOAD(uint16_t, block + 2 + 2 * n) & 511;
    case IQ3_XXS: return block[2 + n];
    default: return joined[n];
    }
}

// The magnitudes of 16 values from `at` on.
INLINE i32x4 magnitudes(int type, const uint8_t *block, const int32_t *joined, const uint8_t *codebook, int at) {
#define ENTRY(word, n) LOAD(word, codebook + sizeof(word) * entry_number(type, block, joined, at / sizeof(word) + n))
    if (type == IQ3_XXS || type == IQ3_S)
        return (i32x4){ENTRY(int32_t, 0), ENTRY(int32_t, 1), ENTRY(int32_t, 2), ENTRY(int32_t, 3)};
    return (i32x4)(i64x2){ENTRY(int64_t, 0), ENTRY(int64_t, 1)};
#undef ENTRY
}

// Seven signs in each byte get their eighth, which makes the number of negative values even.
INLINE u32x8 complete_signs(u32x8 sevens) {
    u32x8 parity = sevens ^ sevens << 4;
    parity ^= parity << 2;
    return sevens | ((parity ^ parity << 1) & 0x80808080);
}

// The word that the XXS types have for each group: four times seven signs, and a scale.
INLINE u32x8 group_words(int type, const uint8_t *block) {
    if (type == IQ3_XXS) return LOAD(u32x8, block + 66);
    i32x8 a = join(LOAD(i32x4, block + 2), LOAD(i32x4, block + 34));
    i32x8 b = join(LOAD(i32x4, block + 18), LOAD(i32x4, block + 50));
    return (u32x8)WITHIN_HALVES(a, b, 1, 3, 5, 7);
}

// For each of eight groups, a bit for each value: set if that is negative.
INLINE u32x8 group_signs(int type, const uint8_t *block, int part) {
    if (type == IQ3_S) return LOAD(u32x8, block + 74);
    if (type == IQ2_S) return CONVERT(LOAD(u16x8, block + 34 + 16 * part), u32x8);
    if (type == IQ2_XS) {
        u32x8 pairs = LOAD(u32x8, block + 2 + 32 * part);
        return complete_signs((pairs >> 9 & 0x7f) | (pairs >> 17 & 0x7f00));
    }
    u32x8 x = group_words(type, block);
    return complete_signs((x & 0x7f) | (x << 1 & 0x7f00) | (x << 2 & 0x7f0000) | (x << 3 & 0x7f000000));
}

INLINE f32x8 group_scales(int type, const uint8_t *block, int part) {
    const uint8_t *nibbles = block + format_of(type).block_bytes - 128 / format_of(type).group + 4 * part;
    i32x8 steps = type == IQ2_XXS || type == IQ3_XXS ? (i32x8)(group_words(type, block) >> 28) : eight_nibbles(nibbles);
    float unit = 0.125f;
    if (type == IQ3_XXS) unit = 0.25f;
    if (type == IQ3_S) unit = 1;
    return to_floats(2 * steps + 1) * (splat_half(block) * unit);
}

INLINE void unpack_by_codebook(int type, const uint8_t *block, const uint8_t *codebook, Chunk *out) {
    const int group = format_of(type).group;
    int32_t joined[64];
    if (type == IQ2_S || type == IQ3_S) join_numbers(type, block, joined);
    UNROLL for (int part = 0; part < 2; part++) {
        i32x8 *codes = out->codes + 4 * part;
        UNROLL for (int g = 0, at = part_offset(group, part); g < 4; g++, at += group)
            codes[g] = join(magnitudes(type, block, joined, codebook, at),
                            magnitudes(type, block, joined, codebook, at + 4 * group));
        transpose(codes);
        u32x8 signs = group == 16 ? group_signs(type, block, part) : group_signs(type, block, 0) >> 16 * part;
        UNROLL for (int i = 0; i < 4; i++) {
            // Negates the marked bytes, as ~x + 1. No magnitude is zero, so nothing carries into the next byte.
            u32x8 negative = bits_as_bytes(signs >> 4 * i);
            codes[i] = (i32x8)(((u32x8)codes[i] ^ ((negative << 8) - negative)) + negative);
        }
        if (group == 16 || part == 0) {
            out->scales[part] = group_scales(type, block, part);
            out->minimums[part] = splat(0);
        }
    }
}
