// Which instruction sets this CPU runs.
#include <string.h>

#include "call.h"

#if defined(BUILDS_NEON) && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>
#define HAS_DOT_PRODUCT (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#else
#define HAS_DOT_PRODUCT 1
#endif

const char *const INSTRUCTION_SETS[] = {"avx512", "avx2", "neon", "portable"};

const Kernel *kernels_for(const char *name) {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    int avx2 = HAS("avx2") && HAS("fma");
    int avx512 = avx2 && HAS("avx512f") && HAS("avx512vl") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vnni");
    if (!strcmp(name, "avx512") && avx512) return avx512_kernels;
    if (!strcmp(name, "avx2") && avx2) return avx2_kernels;
#elif defined(BUILDS_NEON)
    if (!strcmp(name, "neon") && HAS_DOT_PRODUCT) return neon_kernels;
#endif
    return strcmp(name, "portable") ? NULL : portable_kernels;
}
