// x86 with VNNI in 256 bits: Intel's Core since Alder Lake.
#include "call.h"

#if defined(BUILDS_NEWER_X86)
#define KERNELS avx_vnni_kernels
#define FEATURES ",avxvnni"
#define VNNI_256 _mm256_dpbusd_avx_epi32
#include "x86.h"
#endif
