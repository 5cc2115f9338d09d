// x86 with AVX-512 and VNNI: Intel's servers since Cascade Lake.
#include "call.h"

#if defined(__x86_64__)
#define KERNELS avx512_kernels
#define FEATURES ",avx512f,avx512vl,avx512bw,avx512dq,avx512vnni"
#define HAS_512_BITS
#define VNNI_256 _mm256_dpbusd_epi32
#include "x86.h"
#endif
