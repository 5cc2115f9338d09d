// The kernels for any little-endian CPU. An instruction set is this list of primitives; the rest is shared.
#define UNROLL  // without 256-bit registers, unrolling only multiplies the build time
#include "vector.h"

// a * b + c, rounded the same way wherever it is used.
INLINE f32x8 multiply_add(f32x8 a, f32x8 b, f32x8 c) {
#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA) || defined(__FMA__)
    UNROLL for (int i = 0; i < 8; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

INLINE f32x8 from_halves(u16x8 halves) {
    u32x8 bits = CONVERT(halves, u32x8), magnitude = (bits & 0x7fff) << 13;
    f32x8 normal = (f32x8)(magnitude + (112 << 23)), tiny = CONVERT((i32x8)(bits & 0x3ff), f32x8) * 0x1p-24f;
    f32x8 x = choose((bits & 0x7c00) == 0x7c00, (f32x8)(magnitude | 0x7f800000), normal);
    return (f32x8)((u32x8)choose((bits & 0x7c00) == 0, tiny, x) | (bits & 0x8000) << 16);
}

INLINE u16x8 to_halves(f32x8 x) {
    u32x8 bits = (u32x8)x & 0x7fffffff, sign = (u32x8)x >> 16 & 0x8000;
    f32x8 magnitude = (f32x8)bits;
    f32x8 normal = (f32x8)((bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
    f32x8 half = choose(magnitude < 0x1p-14f, (f32x8)nearest(magnitude * 0x1p24f), normal);
    f32x8 infinity_or_nan = (f32x8)(0x7c00 | ((magnitude != magnitude) & 0x200));
    return CONVERT((u32x8)choose(magnitude < 65520.0f, half, infinity_or_nan) | sign, u16x8);
}

INLINE f32x8 from_brain_halves(u16x8 x) { return (f32x8)(CONVERT(x, u32x8) << 16); }

// Eight signed bytes, lowest first.
INLINE f32x8 from_bytes(uint64_t bytes) { return CONVERT(CONVERT(LOAD(i8x8, &bytes), i32x8), f32x8); }

INLINE i8x32 to_bytes(const i32x8 x[4]) {
    i8x8 bytes[4];
    for (int i = 0; i < 4; i++) bytes[i] = CONVERT(x[i], i8x8);
    return LOAD(i8x32, bytes);
}

// The low halves of 16 bytes, then their high halves.
INLINE u8x32 nibbles(const uint8_t *bytes) {
    uint8_t out[32];
    for (int i = 0; i < 16; i++) out[i] = bytes[i] & 15, out[i + 16] = bytes[i] >> 4;
    return LOAD(u8x32, out);
}

// Byte i is 0xff where bit i is set.
INLINE u8x32 bit_mask(uint32_t bits) {
    uint64_t words[4];
    for (int i = 0; i < 4; i++) {
        uint64_t own_bits = (bits >> 8 * i & 0xff) * 0x0101010101010101u & 0x8040201008040201u;
        words[i] = ((own_bits + 0x7f7f7f7f7f7f7f7fu) >> 7 & 0x0101010101010101u) * 0xff;
    }
    return LOAD(u8x32, words);
}

INLINE u8x32 look_up(const int8_t table[16], u8x32 indices) {
    uint8_t out[32];
    for (int i = 0; i < 32; i++) out[i] = table[indices[i]];
    return LOAD(u8x32, out);
}

// codes[2i] * x[2i] + codes[2i + 1] * x[2i + 1]. Unsigned codes are below 128, and x is above -128.
INLINE i16x16 pair_products(u8x32 codes, i8x32 x, int codes_are_signed) {
    i16x16 even_codes = (i16x16)((u16x16)codes << 8) >> 8, even_x = (i16x16)((u16x16)x << 8) >> 8;
    return even_codes * even_x + ((i16x16)codes >> 8) * ((i16x16)x >> 8);
}

INLINE i32x8 pair_sums(i16x16 x) { return ((i32x8)((u32x8)x << 16) >> 16) + ((i32x8)x >> 16); }

#define SETTLE(x)

#define KERNELS portable_kernels
#include "kernels.h"
