// Least-squares scales for quantizing. Each lane fits one group of values; ops/fitting.py has the definition.
#pragma once
#include "call.h"
#include "vector.h"

ARGUMENTS(FitScales, Out(float, out, rows pair) In(float, x, rows width) In(float, trials, trial_count pair)
                     Number(lowest) Number(highest));
#define MAX_FITTED 32

INLINE f32x8 lesser(f32x8 a, f32x8 b) { return choose(LESS(a, b), a, b); }
INLINE f32x8 greater(f32x8 a, f32x8 b) { return choose(LESS(b, a), a, b); }
INLINE f32x8 magnitude(f32x8 x) { return (f32x8)((i32x8)x & 0x7fffffff); }

// Fits eight groups, from `first` on. In the names of the sums, w is a weight, c a code and x a value.
INLINE void fit_groups(const FitScales *call, int64_t first, int has_offset) {
    const int64_t size = call->width;
    const f32x8 lowest = splat(call->lowest);
    const f32x8 highest = splat(call->highest);
    const f32x8 zero = {0};
    f32x8 x[MAX_FITTED], weights[MAX_FITTED], place[MAX_FITTED], peak = {0};
    for (int g = 0; g < 8; g++)
        for (int i = 0; i < size; i++) x[i][g] = call->x[min64(first + g, call->rows - 1) * size + i];
    for (int i = 0; i < size; i++) peak = choose(LESS(magnitude(peak), magnitude(x[i])), x[i], peak);
    const i32x8 empty = LESS(magnitude(peak), splat(1e-30f));
    const f32x8 unit = choose(empty, splat(1), has_offset ? magnitude(peak) : peak);
    const f32x8 inverse = 1 / unit;
    f32x8 low = {0};
    f32x8 high = splat(-1);
    f32x8 mean = {0};
    f32x8 sum_w = {0};
    f32x8 sum_x = {0};
    for (int i = 0; i < size; i++) {
        x[i] *= inverse;
        low = lesser(low, x[i]);
        high = greater(high, x[i]);
        mean += magnitude(x[i]) / (float)size;
    }
    const f32x8 spread = 1 / greater(high - low, splat(1e-6f));
    for (int i = 0; i < size; i++) {
        weights[i] = magnitude(x[i]) + mean + 1e-6f;
        place[i] = has_offset ? (x[i] - low) * spread : x[i];
        sum_w += weights[i];
        sum_x += weights[i] * x[i];
    }
    f32x8 best = splat(-1), best_scale = {0}, best_offset = {0};
    for (const float *trial = call->trials, *end = trial + 2 * call->trial_count; trial < end; trial += 2) {
        f32x8 sum_c = {0}, sum_cc = {0}, sum_cx = {0};
        for (int i = 0; i < size; i++) {
            f32x8 code = to_floats(nearest(lesser(greater(place[i] * trial[0] + trial[1], lowest), highest)));
            f32x8 weighted = weights[i] * code;
            sum_c += weighted;
            sum_cc += weighted * code;
            sum_cx += weighted * x[i];
        }
        f32x8 scale = sum_cx / greater(sum_cc, splat(1e-12f));
        f32x8 offset = zero;
        if (has_offset) {
            f32x8 variance = sum_cc - sum_c * sum_c / sum_w;
            f32x8 covariance = sum_cx - sum_c * sum_x / sum_w;
            f32x8 slope = choose(LESS(1e-4f * sum_cc, variance), covariance / variance, zero);
            offset = lesser((sum_x - slope * sum_c) / sum_w, zero);
            scale = choose(LESS(offset, zero), slope, scale);
        }
        f32x8 explained = scale * sum_cx + offset * sum_x;
        i32x8 wins = LESS(best, explained);
        best = greater(best, explained);
        best_scale = choose(wins, scale, best_scale);
        best_offset = choose(wins, offset, best_offset);
    }
    for (int64_t g = 0; g < min64(8, call->rows - first); g++) {
        float *out = call->out + 2 * (first + g);
        float factor = empty[g] ? 0 : unit[g];
        out[0] = best_scale[g] * factor;
        out[1] = best_offset[g] * factor;
    }
}

static const char *fit_eights(const void *context, int64_t begin, int64_t end) {
    const FitScales *call = context;
    for (int64_t i = begin; i < end; i++) {
        if (call->lowest == 0) fit_groups(call, 8 * i, 1);
        else fit_groups(call, 8 * i, 0);
    }
    return NULL;
}

static const char *fit_scales(const void *context) {
    const FitScales *call = context;
    if (call->pair != 2 || call->width > MAX_FITTED) return "it fits a scale and an offset to groups of at most 32";
    const int64_t cost = 32 * call->width * call->trial_count;
    return parallel_for(call->team, round_up(call->rows, 8) / 8, cost, fit_eights, call);
}
