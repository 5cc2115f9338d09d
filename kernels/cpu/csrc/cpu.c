// Which instruction sets this CPU runs.
#include <string.h>

#include "call.h"

#if defined(BUILDS_NEON) && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>
#define HAS_DOT_PRODUCT (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#else
#define HAS_DOT_PRODUCT 1
#endif

#if defined(__x86_64__)
#include <cpuid.h>

// Whether CPUID has all these bits, and the system saves these registers. Under zig, __builtin_cpu_supports is a stub.
static int has(unsigned leaf_7_ebx, unsigned leaf_7_ecx, unsigned registers) {
    unsigned a, b, c, d, basics = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basics) != basics) return 0;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & registers) != registers || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
    return (b & leaf_7_ebx) == leaf_7_ebx && (c & leaf_7_ecx) == leaf_7_ecx;
}
#endif

const char *const INSTRUCTION_SETS[] = {"avx512", "avx2", "neon", "portable"};

const Kernel *kernels_for(const char *name) {
#if defined(__x86_64__)
    static int avx2 = -1, avx512;  // asked once, since a virtual machine traps CPUID
    if (avx2 < 0) {
        avx512 = has(bit_AVX2 | bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ, bit_AVX512VNNI, 0xe6);
        avx2 = has(bit_AVX2, 0, 0x06);
    }
    if (!strcmp(name, "avx512") && avx512) return avx512_kernels;
    if (!strcmp(name, "avx2") && avx2) return avx2_kernels;
#elif defined(BUILDS_NEON)
    if (!strcmp(name, "neon") && HAS_DOT_PRODUCT) return neon_kernels;
#endif
    return strcmp(name, "portable") ? NULL : portable_kernels;
}
