// 256-bit vectors in the notation of GCC and Clang, which compile it for any CPU.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define VECTOR(name, type, lanes) typedef type name __attribute__((vector_size(sizeof(type) * lanes)))
VECTOR(f32x8, float, 8);
VECTOR(i32x8, int32_t, 8);
VECTOR(u32x8, uint32_t, 8);
VECTOR(i16x16, int16_t, 16);
VECTOR(u16x16, uint16_t, 16);
VECTOR(u16x8, uint16_t, 8);
VECTOR(u8x32, uint8_t, 32);
VECTOR(i8x32, int8_t, 32);
VECTOR(u8x8, uint8_t, 8);
VECTOR(i8x8, int8_t, 8);

// Neither needs an aligned address.
#define LOAD(type, address) ({ type loaded_; memcpy(&loaded_, (address), sizeof loaded_); loaded_; })
#define STORE(address, value) ({ __typeof__(value) stored_ = (value); memcpy((address), &stored_, sizeof stored_); })
#define CONVERT(value, type) __builtin_convertvector(value, type)
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (i32x8){__VA_ARGS__})
#endif

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }
INLINE f32x8 splat(float x) { return (f32x8){x, x, x, x, x, x, x, x}; }
INLINE f32x8 choose(i32x8 mask, f32x8 yes, f32x8 no) { return (f32x8)((mask & (i32x8)yes) | (~mask & (i32x8)no)); }

// The first min(n, 8) floats, the rest zero; and the reverse.
INLINE f32x8 load_some(const float *x, int64_t n) {
    if (n >= 8) return LOAD(f32x8, x);
    float padded[8] = {0};
    memcpy(padded, x, n * sizeof *x);
    return LOAD(f32x8, padded);
}

INLINE void store_some(float *out, f32x8 x, int64_t n) {
    if (n >= 8) STORE(out, x);
    else for (int i = 0; i < n; i++) out[i] = x[i];
}

INLINE float sum_lanes(f32x8 x) {
    x += SHUFFLE(x, x, 4, 5, 6, 7, 0, 1, 2, 3);
    x += SHUFFLE(x, x, 2, 3, 0, 1, 6, 7, 4, 5);
    return x[0] + x[1];
}

// Lane i of the result is the sum of x[i].
INLINE f32x8 sum_each(const f32x8 x[8]) {
#define FOLD(a, b) (SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15))
    f32x8 a = FOLD(x[0], x[1]), b = FOLD(x[2], x[3]), c = FOLD(x[4], x[5]), d = FOLD(x[6], x[7]);
    f32x8 low = FOLD(a, b), high = FOLD(c, d);
#undef FOLD
    return SHUFFLE(low, high, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE(low, high, 4, 5, 6, 7, 12, 13, 14, 15);
}

// Transposes 8 x 8 words of 32 bits. The strides are in bytes.
INLINE void transpose(void *out, size_t out_stride, const void *in, size_t in_stride) {
    i32x8 a[8], b[8];
    UNROLL for (int i = 0; i < 8; i++) a[i] = LOAD(i32x8, (const char *)in + i * in_stride);
    UNROLL for (int i = 0; i < 8; i += 2) {
        b[i] = SHUFFLE(a[i], a[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        b[i + 1] = SHUFFLE(a[i], a[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        int from = i / 2 * 4 + i % 2;
        a[2 * i] = SHUFFLE(b[from], b[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        a[2 * i + 1] = SHUFFLE(b[from], b[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        STORE((char *)out + i * out_stride, SHUFFLE(a[i], a[i + 4], 0, 1, 2, 3, 8, 9, 10, 11));
        STORE((char *)out + (i + 4) * out_stride, SHUFFLE(a[i], a[i + 4], 4, 5, 6, 7, 12, 13, 14, 15));
    }
}

// Adding this to a float below 2^22 leaves the nearest integer in its low bits.
#define ROUNDER 12582912.0f
INLINE i32x8 nearest(f32x8 x) { return (i32x8)((u32x8)(x + ROUNDER) - (u32x8)splat(ROUNDER)); }

// e^x - s for x clamped to [-87, 87], as 2^n (e^r - 1) + (2^n - s). With s = 1 that stays accurate near zero.
INLINE f32x8 exp_minus(f32x8 x, float subtracted) {
    x = choose(x > 87.0f, splat(87), choose(x < -87.0f, splat(-87), x));
    i32x8 n = nearest(x * 1.44269504f);
    f32x8 whole = CONVERT(n, f32x8), r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    f32x8 series = splat(1.0f / 5040);
    UNROLL for (int k = 6, factorial = 720; k >= 1; factorial /= k--) series = series * r + 1.0f / factorial;
    f32x8 power = (f32x8)(((u32x8)n + 127) << 23);
    return power * (series * r) + (power - subtracted);
}

// Flushes to zero early: a result near the smallest float would make denormals, which are slow.
INLINE f32x8 exponential(f32x8 x) { return choose(x < -60.0f, splat(0), exp_minus(x, 0)); }
