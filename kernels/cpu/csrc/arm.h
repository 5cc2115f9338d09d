// The kernels for an Arm CPU with the FEATURES of the including file. isa_portable.c says what each primitive means.
#include <arm_neon.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__clang__)
#define AND_FEATURE ","
BEGIN_TARGET(FEATURES)
#elif defined(__ARM_FEATURE_DOTPROD)
#define AND_FEATURE "+"
BEGIN_TARGET("+" FEATURES)
#else
#define AND_FEATURE "+"
BEGIN_TARGET("arch=armv8.2-a+" FEATURES)
#endif
#include "vector.h"

// A vector is two registers. The expression sees the half that it is for as HALF(type, vector).
#define HALF(type, x) (type) half_of((i32x8)(x), h)
#define FOR_HALF(half, expression) ({ enum { h = half }; (i32x4)(expression); })
#define BY_HALVES(type, expression) (type) join(FOR_HALF(0, expression), FOR_HALF(1, expression))

INLINE f32x8 multiply_add(f32x8 a, f32x8 b, f32x8 c) {
    return BY_HALVES(f32x8, vfmaq_f32(HALF(float32x4_t, c), HALF(float32x4_t, a), HALF(float32x4_t, b)));
}

INLINE f32x8 from_halves(u16x8 x) {
    return BY_HALVES(f32x8, h ? vcvt_high_f32_f16((float16x8_t)x) : vcvt_f32_f16(vget_low_f16((float16x8_t)x)));
}

INLINE u16x8 to_halves(f32x8 x) {
    return (u16x8)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)half_of((i32x8)x, 0)), (float32x4_t)half_of((i32x8)x, 1));
}

INLINE f32x8 from_bfloat16(u16x8 x) {
    return BY_HALVES(f32x8, h ? vshll_high_n_u16((uint16x8_t)x, 16) : vshll_n_u16(vget_low_u16((uint16x8_t)x), 16));
}

INLINE f32x8 from_bytes(uint64_t bytes) {
    int16x8_t wide = vmovl_s8(vcreate_s8(bytes));
    return BY_HALVES(f32x8, vcvtq_f32_s32(h ? vmovl_high_s16(wide) : vmovl_s16(vget_low_s16(wide))));
}

INLINE int8x16_t low_halves(i32x8 x) {
    return (int8x16_t)vuzp1q_s16((int16x8_t)half_of(x, 0), (int16x8_t)half_of(x, 1));
}
INLINE i32x8 to_bytes(const i32x8 x[4]) {
    return BY_HALVES(i32x8, vuzp1q_s8(low_halves(x[2 * h]), low_halves(x[2 * h + 1])));
}

INLINE i32x8 look_up(i32x8 tables, i32x8 indices) {
    return BY_HALVES(i32x8, vqtbl1q_s8(HALF(int8x16_t, tables), HALF(uint8x16_t, indices)));
}

#define BYTE_CENTRE 0
typedef i32x8 Sums;

INLINE i32x8 add_products(i32x8 sums, i32x8 codes, i32x8 x, int bits) {
    return BY_HALVES(i32x8, vdotq_s32(HALF(int32x4_t, sums), HALF(int8x16_t, codes), HALF(int8x16_t, x)));
}

INLINE i32x8 finish_products(i32x8 sums, int bits) { return sums; }

#define SETTLED(x) ({ __typeof__(x) settled_ = (x); __asm__("" : "+w"(settled_)); settled_; })

#define REGISTER_LANES 4
#define PANEL_TOKENS 4
typedef int32x4_t register_i32;
typedef float32x4_t register_f32;
#define register_for_token(lanes) LOAD(int32x4_t, lanes)
#define register_add_products(sums, codes, x, bits) vdotq_s32(sums, (int8x16_t)(codes), (int8x16_t)(x))
#define register_finish_products(sums, bits) (sums)
#define register_multiply_add(a, b, c) vfmaq_f32(c, a, b)

#include "kernels.h"
END_TARGET
