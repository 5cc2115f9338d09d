// The kernels for x86 CPUs with AVX2, FMA and F16C. isa_portable.c says what each primitive means.
#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "vector.h"

INLINE f32x8 multiply_add(f32x8 a, f32x8 b, f32x8 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE f32x8 from_halves(u16x8 halves) { return (f32x8)_mm256_cvtph_ps((__m128i)halves); }
INLINE u16x8 to_halves(f32x8 x) { return (u16x8)_mm256_cvtps_ph((__m256)x, _MM_FROUND_TO_NEAREST_INT); }
INLINE f32x8 from_brain_halves(u16x8 x) { return (f32x8)((u32x8)_mm256_cvtepu16_epi32((__m128i)x) << 16); }
INLINE f32x8 from_bytes(uint64_t bytes) { return CONVERT((i32x8)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)), f32x8); }

INLINE i8x32 to_bytes(const i32x8 x[4]) {
    __m256i a = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]), b = _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]);
    return (i8x32)_mm256_permutevar8x32_epi32(_mm256_packs_epi16(a, b), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE u8x32 nibbles(const uint8_t *bytes) {
    u32x8 twice = (u32x8)_mm256_broadcastsi128_si256(LOAD(__m128i, bytes));
    return (u8x32)(twice >> (u32x8){0, 0, 0, 0, 4, 4, 4, 4}) & 15;
}

INLINE u8x32 bit_mask(uint32_t bits) {
    const int64_t each = 0x0101010101010101;
    u8x32 spread = (u8x32)_mm256_shuffle_epi8(_mm256_set1_epi32(bits), _mm256_setr_epi64x(0, each, 2 * each, 3 * each));
    u8x32 own_bit = (u8x32)_mm256_set1_epi64x(0x8040201008040201);
    return (u8x32)((spread & own_bit) == own_bit);
}

INLINE u8x32 look_up(const int8_t table[16], u8x32 indices) {
    return (u8x32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(LOAD(__m128i, table)), (__m256i)indices);
}

INLINE i16x16 pair_products(u8x32 codes, i8x32 x, int codes_are_signed) {
    __m256i w = (__m256i)codes;
    if (codes_are_signed) return (i16x16)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)x, w));
    return (i16x16)_mm256_maddubs_epi16(w, (__m256i)x);
}

INLINE i32x8 pair_sums(i16x16 x) { return (i32x8)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }

// Makes the compiler finish x here. Left alone, it reorders long integer sums and runs out of registers.
#define SETTLE(x) __asm__("" : "+x"(x))

#define KERNELS avx2_kernels
#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
