// What the Python binding and the kernels share.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define MAX_ARGUMENTS 8

// A kernel's checked arguments, by their place in its signature.
typedef struct {
    void *data[MAX_ARGUMENTS];  // NULL for None
    double number[MAX_ARGUMENTS];
    int64_t size[26];  // by the signature's letter
    int threads;
} Call;

#define SIZE(letter) (call->size[(letter) - 'a'])

// A signature has one word per argument. "#" is a number. "f:td" is a contiguous float32 array of shape [t, d], where
// equal letters must be equal sizes; "b" is uint8, "i" int32 and "l" int64. A capital is written to, and "?" in place
// of ":" admits None. A kernel returns NULL, or what is wrong with its arguments.
typedef struct {
    const char *name, *signature;
    const char *(*run)(const Call *);
} Kernel;

extern const char OUT_OF_MEMORY[];
extern const Kernel portable_kernels[], avx2_kernels[], avx512_kernels[], neon_kernels[];  // each ends with a NULL name

// Older Clang declares the dot product only if the whole build has it.
#if defined(__aarch64__) && \
    (defined(__ARM_FEATURE_DOTPROD) || (defined(__linux__) && (!__clang__ || __clang_major__ >= 16)))
#define BUILDS_NEON
#endif

// The instruction sets, fastest first, and the kernels of one if this CPU runs it.
extern const char *const INSTRUCTION_SETS[4];
const Kernel *kernels_for(const char *instruction_set);

// Calls work(context, begin, end) on pieces of [0, count), on all threads if that is worth waking them.
// `cost` is roughly the bytes or multiplications that one item takes. Returns an error that any piece returned.
typedef const char *(*Work)(const void *context, int64_t begin, int64_t end);
const char *parallel_for(int threads, int64_t count, int64_t cost, Work work, const void *context);

// GOMP_parallel of the OpenMP runtime that torch loaded. While it is NULL, everything runs on the calling thread.
typedef void (*OpenMPEntry)(void (*)(void *), void *, unsigned threads, unsigned flags);
extern OpenMPEntry openmp_parallel;
