// x86 with AVX-512, VNNI and fast bfloat16 products: AMD since Zen 4.
#include "call.h"

#if defined(BUILDS_NEWER_X86)
#define KERNELS avx512_bf16_kernels
#define FEATURES ",avx512f,avx512vl,avx512bw,avx512dq,avx512vnni,avx512bf16"
#define HAS_512_BITS
#define VNNI_256 _mm256_dpbusd_epi32
#define wide_multiply_add_pairs(a, b, c) (wide) _mm512_dpbf16_ps(c, (__m512bh)(a), (__m512bh)(b))
#include "x86.h"
#endif
