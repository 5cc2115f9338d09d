// x86 with AVX-512, but no VNNI: Skylake's servers.
#include "call.h"

#if defined(__x86_64__)
#define KERNELS avx512bw_kernels
#define FEATURES ",avx512f,avx512vl,avx512bw,avx512dq"
#define HAS_512_BITS
#include "x86.h"
#endif
