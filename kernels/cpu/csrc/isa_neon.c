// Arm with the dot product instructions.
#include "call.h"

#if defined(BUILDS_NEON)
#define KERNELS neon_kernels
#define FEATURES "dotprod"
#include "arm.h"
#endif
