// Arm with the int8 matrix instructions too: Neoverse V1, N2 and later.
#include "call.h"

#if defined(BUILDS_I8MM)
#define KERNELS neon_i8mm_kernels
#define FEATURES "dotprod" AND_FEATURE "i8mm"
#define add_pair_products(sums, a, b) (i32x4) vmmlaq_s32((int32x4_t)(sums), (int8x16_t)(a), (int8x16_t)(b))
#include "arm.h"
#endif
