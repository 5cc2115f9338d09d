// Which instruction sets this CPU runs.
#include "call.h"

enum { AVX2 = 1, AVX_VNNI = 2, AVX512 = 4, AVX512_VNNI = 8, FAST_BF16 = 16, DOT_PRODUCT = 32, I8MM = 64 };

#if defined(__x86_64__)
#include <cpuid.h>

#define HAS(word, bits) (((word) & (bits)) == (bits))

// Under zig, __builtin_cpu_supports is a stub.
static int features(void) {
    unsigned a, b, c, d, vendor, registers, more;
    __cpuid(0, a, vendor, c, d);
    if (!__get_cpuid(1, &a, &b, &c, &d) || !HAS(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 0;
    __asm__("xgetbv" : "=a"(registers), "=d"(d) : "c"(0));  // those that the system saves
    if (!HAS(registers, 0x06) || !__get_cpuid_count(7, 1, &more, &b, &c, &d)) return 0;
    __cpuid_count(7, 0, a, b, c, d);
    if (!HAS(b, bit_AVX2)) return 0;
    int avx512 = HAS(registers, 0xe0) && HAS(b, bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ);
    // On Intel's cores, the bfloat16 product is reported to be slower than the same work in float32.
    int fast_bf16 = HAS(more, 1 << 5) && vendor == signature_AMD_ebx;
    return AVX2 | AVX_VNNI * HAS(more, 1 << 4) | AVX512 * avx512 | AVX512_VNNI * HAS(c, bit_AVX512VNNI) |
           FAST_BF16 * fast_bf16;
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static int features(void) {
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? DOT_PRODUCT : 0) | (getauxval(AT_HWCAP2) & 1 << 13 ? I8MM : 0);
}
#else
static int features(void) { return DOT_PRODUCT; }  // here, `neon` is built only if the whole build needs it
#endif

int cpu_runs(const InstructionSet *set) {
    static int known = -1;  // asked once, since a virtual machine traps CPUID
    if (known < 0) known = features();
    return !(set->needs & ~known);
}

extern const Kernel avx512_bf16_kernels[], avx512_kernels[], avx512bw_kernels[], avx_vnni_kernels[], avx2_kernels[];
extern const Kernel neon_i8mm_kernels[], neon_kernels[], portable_kernels[];

#define SET(name, needs) {#name, name##_kernels, needs}
const InstructionSet INSTRUCTION_SETS[] = {
#if defined(BUILDS_NEWER_X86)
    SET(avx512_bf16, AVX512 | AVX512_VNNI | FAST_BF16),
#endif
#if defined(__x86_64__)
    SET(avx512, AVX512 | AVX512_VNNI),
    SET(avx512bw, AVX512),
#endif
#if defined(BUILDS_NEWER_X86)
    SET(avx_vnni, AVX_VNNI),
#endif
#if defined(__x86_64__)
    SET(avx2, AVX2),
#endif
#if defined(BUILDS_I8MM)
    SET(neon_i8mm, DOT_PRODUCT | I8MM),
#endif
#if defined(BUILDS_NEON)
    SET(neon, DOT_PRODUCT),
#endif
    SET(portable, 0),
    {NULL},
};
