// x86 with AVX2: Intel since Haswell, and AMD since Zen.
#include "call.h"

#if defined(__x86_64__)
#define KERNELS avx2_kernels
#define FEATURES ""
#include "x86.h"
#endif
