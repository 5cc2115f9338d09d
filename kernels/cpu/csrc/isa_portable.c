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

// float16 to float32, and below it the reverse.
INLINE f32x8 from_halves(u16x8 halves) {
    u32x8 bits = CONVERT(halves, u32x8);
    u32x8 magnitude = (bits & 0x7fff) << 13;
    f32x8 normal = (f32x8)(magnitude + (112 << 23));
    f32x8 tiny = CONVERT((i32x8)(bits & 0x3ff), f32x8) * 0x1p-24f;
    f32x8 x = choose((bits & 0x7c00) == 0x7c00, (f32x8)(magnitude | 0x7f800000), normal);
    return (f32x8)((u32x8)choose((bits & 0x7c00) == 0, tiny, x) | (bits & 0x8000) << 16);
}

INLINE u16x8 to_halves(f32x8 x) {
    u32x8 bits = (u32x8)x & 0x7fffffff;
    u32x8 sign = (u32x8)x >> 16 & 0x8000;
    f32x8 magnitude = (f32x8)bits;
    f32x8 normal = (f32x8)((bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
    f32x8 half = choose(magnitude < 0x1p-14f, (f32x8)nearest(magnitude * 0x1p24f), normal);
    f32x8 infinity_or_nan = (f32x8)(0x7c00 | ((magnitude != magnitude) & 0x200));
    return CONVERT((u32x8)choose(magnitude < 65520.0f, half, infinity_or_nan) | sign, u16x8);
}

INLINE f32x8 from_bfloat16(u16x8 x) { return (f32x8)(CONVERT(x, u32x8) << 16); }

// Eight signed bytes, lowest first.
INLINE f32x8 from_bytes(uint64_t bytes) { return CONVERT(CONVERT(LOAD(i8x8, &bytes), i32x8), f32x8); }

// 32 integers as 32 bytes.
INLINE i32x8 to_bytes(const i32x8 x[4]) {
    i8x8 bytes[4];
    for (int i = 0; i < 4; i++) bytes[i] = CONVERT(x[i], i8x8);
    return LOAD(i32x8, bytes);
}

// A table lookup for each byte of `indices`, which is below 16. Each 128-bit half of `tables` serves its own half.
INLINE i32x8 look_up(i32x8 tables, i32x8 indices) {
    int8_t out[32];
    for (int i = 0; i < 32; i++) out[i] = ((u8x32)tables)[i / 16 * 16 + ((u8x32)indices)[i]];
    return LOAD(i32x8, out);
}

// What is added to signed 8-bit codes before they are multiplied.
#define BYTE_CENTRE 0

// The type of eight running integer sums, for codes of fewer than 8 bits. Here, each sum is a pair of int16. They may
// wrap around on the way, but a sum of centred codes fits at the end. finish_products turns them into int32.
typedef u16x16 Sums;

INLINE i32x8 finish_products(i32x8 sums, int bits) {
    return bits == 8 ? sums : ((i32x8)((u32x8)sums << 16) >> 16) + (sums >> 16);
}

// Adds to each sum the products of its lane's four codes and four signed bytes of x, which are above -128.
INLINE i32x8 add_products(i32x8 sums, i32x8 codes, i32x8 x, int bits) {
    i16x16 even_codes = (i16x16)((u16x16)codes << 8) >> 8;
    i16x16 even_x = (i16x16)((u16x16)x << 8) >> 8;
    i16x16 pairs = even_codes * even_x + ((i16x16)codes >> 8) * ((i16x16)x >> 8);
    if (bits == 8) return sums + finish_products((i32x8)pairs, 0);
    return (i32x8)((Sums)sums + (Sums)pairs);
}

// An optimization barrier: the compiler must have x in a register here. Without it, the compiler reorders long integer
// sums and runs out of x86's registers.
#define SETTLED(x) (x)

#define KERNELS portable_kernels
#include "kernels.h"
