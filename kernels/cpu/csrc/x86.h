// The kernels for an x86 CPU with AVX2, FMA, F16C and the FEATURES of the including file.
// isa_portable.c says what each primitive means.
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

BEGIN_TARGET("avx2,fma,f16c" FEATURES)
#define HAS_256_BITS
#include "vector.h"

INLINE f32x8 multiply_add(f32x8 a, f32x8 b, f32x8 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE f32x8 from_halves(u16x8 halves) { return (f32x8)_mm256_cvtph_ps((__m128i)halves); }
INLINE u16x8 to_halves(f32x8 x) { return (u16x8)_mm256_cvtps_ph((__m256)x, _MM_FROUND_TO_NEAREST_INT); }
INLINE f32x8 from_bfloat16(u16x8 x) { return (f32x8)((u32x8)_mm256_cvtepu16_epi32((__m128i)x) << 16); }
INLINE f32x8 from_bytes(uint64_t bytes) {
    return CONVERT((i32x8)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)), f32x8);
}

INLINE i32x8 to_bytes(const i32x8 x[4]) {
    __m256i a = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]);
    __m256i b = _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]);
    return (i32x8)_mm256_permutevar8x32_epi32(_mm256_packs_epi16(a, b), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE i32x8 look_up(i32x8 tables, i32x8 indices) {
    return (i32x8)_mm256_shuffle_epi8((__m256i)tables, (__m256i)indices);
}

#if !defined(SETTLED)
#define SETTLED(x) ({ __typeof__(x) settled_ = (x); __asm__("" : "+v"(settled_)); settled_; })
#endif

#if defined(VNNI_256)
#define BYTE_CENTRE 128  // the instruction takes unsigned codes
typedef i32x8 Sums;
INLINE i32x8 finish_products(i32x8 sums, int bits) { return sums; }

INLINE i32x8 add_products(i32x8 sums, i32x8 codes, i32x8 x, int bits) {
    return (i32x8)VNNI_256((__m256i)sums, (__m256i)codes, (__m256i)x);
}
#else
#define BYTE_CENTRE 0
typedef u16x16 Sums;
INLINE i32x8 finish_products(i32x8 sums, int bits) {
    return bits == 8 ? sums : (i32x8)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

INLINE i32x8 add_products(i32x8 sums, i32x8 codes, i32x8 x, int bits) {
    __m256i w = (__m256i)codes;
    if (bits < 8) return (i32x8)((Sums)sums + (Sums)_mm256_maddubs_epi16(w, (__m256i)x));
    return sums + finish_products((i32x8)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)x, w)), 0);
}
#endif

// Each word of `sums` gains the dot product of the two int16 in that word of w with the two in `pair`.
#if defined(HAS_512_BITS)
#include "x86_512.h"
#elif defined(VNNI_256)
#define add_short_products(sums, w, pair) \
    _mm256_dpwssd_avx_epi32((__m256i)(sums), (__m256i)(w), _mm256_set1_epi32(pair))
#else
#define add_short_products(sums, w, pair) ((sums) + (i32x8)_mm256_madd_epi16((__m256i)(w), _mm256_set1_epi32(pair)))
#endif
#include "kernels.h"
END_TARGET
