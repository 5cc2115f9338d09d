// Which instruction sets this CPU runs.
#include "call.h"

enum { AVX2 = 1, AVX_VNNI = 2, AVX512 = 4, AVX512_VNNI = 8, FAST_BF16 = 16, DOT_PRODUCT = 32, I8MM = 64 };

#if defined(__x86_64__)
#include <cpuid.h>

#define HAS(word, bits) (((word) & (bits)) == (bits))

#define SAVES_AVX_STATE 0x06  // in XCR0, which says what registers the operating system saves
#define SAVES_AVX512_STATE 0xe0
#define CPUID_AVX_VNNI (1 << 4)  // in EAX of leaf 7, subleaf 1
#define CPUID_AVX512_BF16 (1 << 5)

// It asks CPUID itself, because __builtin_cpu_supports is a stub under zig.
static int features(void) {
    unsigned a, b, c, d, vendor, saved, newer;
    __cpuid(0, a, vendor, c, d);
    if (!__get_cpuid(1, &a, &b, &c, &d) || !HAS(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!HAS(saved, SAVES_AVX_STATE) || !__get_cpuid_count(7, 1, &newer, &b, &c, &d)) return 0;
    __cpuid_count(7, 0, a, b, c, d);
    if (!HAS(b, bit_AVX2)) return 0;

    int found = AVX2;
    if (HAS(newer, CPUID_AVX_VNNI)) found |= AVX_VNNI;
    if (HAS(saved, SAVES_AVX512_STATE) && HAS(b, bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ))
        found |= AVX512;
    if (HAS(c, bit_AVX512VNNI)) found |= AVX512_VNNI;
    // On Intel's cores, the bfloat16 product is reported to be slower than the same work in float32.
    if (HAS(newer, CPUID_AVX512_BF16) && vendor == signature_AMD_ebx) found |= FAST_BF16;
    return found;
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

#define I8MM_CAPABILITY (1 << 13)  // HWCAP2_I8MM, which older headers lack

static int features(void) {
    int found = 0;
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found |= DOT_PRODUCT;
    if (getauxval(AT_HWCAP2) & I8MM_CAPABILITY) found |= I8MM;
    return found;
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
