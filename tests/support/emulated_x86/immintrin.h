// AVX-512 and VNNI on a CPU that has only AVX2. SIMDe supplies most of the intrinsics, and the rest are here.
#pragma once
#include_next <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define WIDENED(x, type)                                                    \
    ({                                                                      \
        typedef type narrow __attribute__((vector_size(16 * sizeof(type)))); \
        (__m512i) __builtin_convertvector((narrow)(x), __v16si);            \
    })
#define _mm512_cvtepi8_epi32(x) WIDENED(x, int8_t)
#define _mm512_cvtepu8_epi32(x) WIDENED(x, uint8_t)
#define _mm512_cvtepu16_epi32(x) WIDENED(x, uint16_t)
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32(sums, a, b) simde_mm512_add_epi32(sums, simde_mm512_madd_epi16(a, b))
#define _mm256_dpwssd_avx_epi32(sums, a, b) _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))

typedef union { __m512 whole; __m256 halves[2]; } Floats;
#undef _mm512_extractf32x8_ps
#define _mm512_extractf32x8_ps(x, half) (Floats){x}.halves[half]
#define _mm512_zextsi256_si512(x) (__m512i)(Floats){.halves = {(__m256)(x), {0}}}.whole
#define HALF_OF_16(x, half) _mm256_cvtph_ps(_mm256_extracti128_si256(x, half))
#define _mm512_cvtph_ps(x) (Floats){.halves = {HALF_OF_16(x, 0), HALF_OF_16(x, 1)}}.whole
