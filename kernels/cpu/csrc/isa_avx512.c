// The kernels for x86 CPUs with AVX-512 VNNI. The products and attention use 512 bits, and the rest 256.
#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vnni"))), \
                             apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512vnni")
#endif

#include "x86.h"

#define BYTE_CENTRE 128  // the instruction takes unsigned codes

INLINE i32x8 add_products(i32x8 sums, i32x8 codes, i32x8 x, int bits) {
    return (i32x8)_mm256_dpbusd_epi32((__m256i)sums, (__m256i)codes, (__m256i)x);
}

INLINE i32x8 negate_products(i32x8 sums) { return -sums; }
INLINE i32x8 finish_products(i32x8 sums, int bits) { return sums; }

#define REGISTER_LANES 16
#define PANEL_TOKENS 4
VECTOR(register_i32, int32_t, 16);
VECTOR(register_f32, float, 16);
#define register_for_token(lanes) (register_i32) _mm512_broadcast_i64x4(LOAD(__m256i, lanes))
#define register_add_products(sums, codes, x, bits) \
    (register_i32) _mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(codes), (__m512i)(x))
#define register_finish_products(sums, bits) (sums)
#define register_multiply_add _mm512_fmadd_ps

#define WIDE 16
typedef register_f32 wide;
#define wide_multiply_add (wide) _mm512_fmadd_ps
#define wide_splat _mm512_set1_ps
#define wide_from_halves(address) (wide) _mm512_cvtph_ps(LOAD(__m256i, address))
#define wide_from_brain_halves(address) (wide) _mm512_slli_epi32(_mm512_cvtepu16_epi32(LOAD(__m256i, address)), 16)
#define wide_from_bytes(address) CONVERT((register_i32)_mm512_cvtepi8_epi32(LOAD(__m128i, address)), wide)
INLINE f32x8 half_of_wide(wide x, int half) { return half ? _mm512_extractf32x8_ps(x, 1) : _mm512_castps512_ps256(x); }
INLINE f32x8 fold_wide(wide x) { return half_of_wide(x, 0) + half_of_wide(x, 1); }

#define KERNELS avx512_kernels
#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
