// The kernels that get rows as long as the vocabulary. One row is too much for one thread, so they take it in slices.
#pragma once
#include "rowwise.h"

#define SLICE 4096

INLINE f32x8 hyperbolic_tangent(f32x8 x) {
    f32x8 grown = exp_minus(2 * x, 1);
    return grown / (grown + 2);
}

ARGUMENTS(Squash, Out(float, out, tokens width) In(float, x, tokens width) Number(limit));

static const char *squash_slices(const void *context, int64_t begin, int64_t end) {
    const Squash *call = context;
    const int64_t width = min64(end * SLICE, call->tokens * call->width) - begin * SLICE;
    const float limit = call->limit, *x = call->x + begin * SLICE;
    float *out = call->out + begin * SLICE;
    MAP(hyperbolic_tangent(v / limit) * limit)
    return NULL;
}

static const char *squash(const void *context) {
    const Squash *call = context;
    const int64_t slices = round_up(call->tokens * call->width, SLICE) / SLICE;
    return parallel_for(call->team, slices, 4 * SLICE, squash_slices, call);
}

static float log_sum_exp_of(const float *x, int64_t width) {
    const int64_t whole = width / 8 * 8;
    f32x8 tail = splat(-INFINITY);
    for (int64_t i = whole; i < width; i++) tail[i - whole] = x[i];
    f32x8 peaks = tail;
    for (int64_t i = 0; i < whole; i += 8) peaks = choose(LESS(peaks, LOAD(f32x8, x + i)), LOAD(f32x8, x + i), peaks);
    float peak = peaks[0];
    for (int i = 1; i < 8; i++) peak = fmaxf(peak, peaks[i]);
    const float shift = isinf(peak) ? 0 : peak;
    double total = sum_lanes(exponential(tail - shift));
    for (int64_t start = 0; start < whole; start += 512) {  // in pieces, so that small terms are not rounded away
        f32x8 sums = {0};
        for (int64_t i = start; i < min64(start + 512, whole); i += 8) sums += exponential(LOAD(f32x8, x + i) - shift);
        total += sum_lanes(sums);
    }
    return peak + log(total);
}

// A row's result is the log-sum-exp of the results of its slices.
ARGUMENTS(LogSumExp, Out(float, out, tokens) In(float, x, tokens width));
typedef struct { const LogSumExp *call; int64_t slices; float *results; } SlicedRows;

static const char *log_sum_exp_slices(const void *context, int64_t begin, int64_t end) {
    const SlicedRows *job = context;
    for (int64_t i = begin, width = job->call->width; i < end; i++) {
        int64_t at = i % job->slices * SLICE;
        job->results[i] = log_sum_exp_of(job->call->x + i / job->slices * width + at, min64(SLICE, width - at));
    }
    return NULL;
}

static const char *log_sum_exp(const void *context) {
    const LogSumExp *call = context;
    const int64_t slices = round_up(call->width, SLICE) / SLICE;
    SlicedRows job = {call, slices, malloc(call->tokens * slices * sizeof(float) + 1)};
    if (!job.results) return OUT_OF_MEMORY;
    parallel_for(call->team, call->tokens * slices, 4 * min64(SLICE, call->width), log_sum_exp_slices, &job);
    for (int64_t t = 0; t < call->tokens; t++) call->out[t] = log_sum_exp_of(job.results + t * slices, slices);
    free(job.results);
    return NULL;
}
