// The primitives that AVX2 and AVX-512 share. isa_portable.c says what each one means.
#pragma once
#define HAS_256_BITS
#include "vector.h"

INLINE f32x8 multiply_add(f32x8 a, f32x8 b, f32x8 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE f32x8 from_halves(u16x8 halves) { return (f32x8)_mm256_cvtph_ps((__m128i)halves); }
INLINE u16x8 to_halves(f32x8 x) { return (u16x8)_mm256_cvtps_ph((__m256)x, _MM_FROUND_TO_NEAREST_INT); }
INLINE f32x8 from_brain_halves(u16x8 x) { return (f32x8)((u32x8)_mm256_cvtepu16_epi32((__m128i)x) << 16); }
INLINE f32x8 from_bytes(uint64_t bytes) {
    return CONVERT((i32x8)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)), f32x8);
}

INLINE i32x8 to_bytes(const i32x8 x[4]) {
    __m256i a = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]), b = _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]);
    return (i32x8)_mm256_permutevar8x32_epi32(_mm256_packs_epi16(a, b), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE i32x8 look_up(const int8_t table[16], i32x8 indices) {
    return (i32x8)_mm256_shuffle_epi8((__m256i)load_twice(table), (__m256i)indices);
}

#define SETTLED(x) ({ __typeof__(x) settled_ = (x); __asm__("" : "+v"(settled_)); settled_; })
