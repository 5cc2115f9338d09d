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

#include "x86.h"

#define BYTE_CENTRE 0

INLINE i32x8 finish_products(i32x8 sums, int bits) {
    return bits == 8 ? sums : (i32x8)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

INLINE i32x8 add_products(i32x8 sums, i32x8 codes, i32x8 x, int bits) {
    __m256i w = (__m256i)codes;
    if (bits < 8) return (i32x8)((u16x16)sums + (u16x16)_mm256_maddubs_epi16(w, (__m256i)x));
    return sums + finish_products((i32x8)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)x, w)), 0);
}

INLINE i32x8 negate_products(i32x8 sums) { return (i32x8)(0 - (u16x16)sums); }

#define KERNELS avx2_kernels
#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
