// The small operations. Each works on one token's row at a time; reference.py defines them.
#pragma once

#define ROW(argument, row) ((float *)call->data[argument] + (row) * SIZE('d'))

// Defines the kernel `name` from the body that follows, which sees row `t`: its input x, its output and their width.
#define ROW_KERNEL(name)                                                                              \
    INLINE void name##_row(const Call *call, int64_t t, float *restrict out, const float *restrict x, \
                           int64_t width);                                                            \
    static const char *name##_rows(const void *context, int64_t begin, int64_t end) {                 \
        const Call *call = context;                                                                   \
        for (int64_t t = begin; t < end; t++) name##_row(call, t, ROW(0, t), ROW(1, t), SIZE('d'));   \
        return NULL;                                                                                  \
    }                                                                                                 \
    static const char *name(const Call *call) {                                                       \
        return parallel_for(call->threads, SIZE('t'), 4 * SIZE('d'), name##_rows, call);              \
    }                                                                                                 \
    INLINE void name##_row(const Call *call, int64_t t, float *restrict out, const float *restrict x, int64_t width)

// out = expression, of each vector v of x.
#define MAP(expression)                               \
    for (int64_t i = 0; i < width; i += 8) {          \
        f32x8 v = load_some(x + i, width - i);        \
        store_some(out + i, (expression), width - i); \
    }

// The mean of (x - centre)^power, for a power of 1 or 2.
INLINE float moment(const float *x, int64_t width, float centre, int power) {
    f32x8 sums[4] = {{0}};
    int64_t at = 0;
    for (; at + 32 <= width; at += 32)
        UNROLL for (int i = 0; i < 4; i++) {
            f32x8 v = LOAD(f32x8, x + at + 8 * i) - centre;
            sums[i] += power == 2 ? v * v : v;
        }
    float sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; at < width; at++) sum += (x[at] - centre) * (power == 2 ? x[at] - centre : 1);
    return sum / width;
}

ROW_KERNEL(rms_norm) {
    const float *weight = call->data[2], factor = 1 / sqrtf(moment(x, width, 0, 2) + (float)call->number[3]);
    for (int64_t i = 0; i < width; i++) out[i] = x[i] * factor * (weight ? weight[i] : 1);
}

ROW_KERNEL(match_magnitude) {
    float factor = sqrtf(moment(ROW(2, t), width, 0, 2) / fmaxf(moment(x, width, 0, 2), 1e-5f));
    MAP(v * factor)
}

ROW_KERNEL(gaussian_top_k) {
    float mean = moment(x, width, 0, 1), cutoff = mean + sqrtf(moment(x, width, mean, 2)) * (float)call->number[2];
    MAP(choose(LESS(v, splat(cutoff)), splat(0), v - cutoff))
}

INLINE f32x8 times_sigmoid(f32x8 x, f32x8 of) {
    return choose(LESS(of, splat(-60)), splat(0), x / (1 + exponential(-of)));
}

ROW_KERNEL(gelu) { MAP(times_sigmoid(v, 1.5957691216f * (v + 0.044715f * v * v * v))) }
ROW_KERNEL(silu) { MAP(times_sigmoid(v, v)) }

INLINE f32x8 hyperbolic_tangent(f32x8 x) {
    f32x8 grown = exp_minus(2 * x, 1);
    return grown / (grown + 2);
}

ROW_KERNEL(squash) {
    float limit = call->number[2];
    MAP(hyperbolic_tangent(v / limit) * limit)
}

static const char *log_sum_exp(const Call *call) {
    for (int64_t t = 0; t < SIZE('t'); t++) {
        const float *x = ROW(1, t);
        const int64_t width = SIZE('d'), whole = width / 8 * 8;
        f32x8 tail = splat(-INFINITY);
        for (int64_t i = whole; i < width; i++) tail[i - whole] = x[i];
        f32x8 peaks = tail;
        for (int64_t i = 0; i < whole; i += 8)
            peaks = choose(LESS(peaks, LOAD(f32x8, x + i)), LOAD(f32x8, x + i), peaks);
        float peak = peaks[0];
        for (int i = 1; i < 8; i++) peak = fmaxf(peak, peaks[i]);
        double total = sum_lanes(exponential(tail - peak));
        for (int64_t start = 0; start < whole; start += 512) {  // in runs, so that small terms are not rounded away
            f32x8 sums = {0};
            for (int64_t i = start; i < min64(start + 512, whole); i += 8)
                sums += exponential(LOAD(f32x8, x + i) - peak);
            total += sum_lanes(sums);
        }
        ((float *)call->data[0])[t] = isinf(peak) ? peak : peak + log(total);
    }
    return NULL;
}

ROW_KERNEL(add) { MAP(v + load_some(ROW(2, t) + i, width - i)) }
ROW_KERNEL(multiply) { MAP(v * load_some(ROW(2, t) + i, width - i)) }
ROW_KERNEL(multiply_by_row) { MAP(v * load_some(ROW(2, 0) + i, width - i)) }
ROW_KERNEL(scale) { MAP(v * (float)call->number[2]) }

// [tokens, heads, 2, width]
ROW_KERNEL(rotate_halves) {
    const float *cosines = ROW(2, t), *sines = ROW(3, t);
    for (int64_t head = t * SIZE('h'); head < (t + 1) * SIZE('h'); head++) {
        const float *restrict first = ROW(1, 2 * head), *restrict second = first + width;
        float *restrict to = ROW(0, 2 * head);
        for (int64_t i = 0; i < width; i++) {
            to[i] = first[i] * cosines[i] - second[i] * sines[i];
            to[width + i] = second[i] * cosines[i] + first[i] * sines[i];
        }
    }
}

static const char *rotate(const Call *call) { return SIZE('p') == 2 ? rotate_halves(call) : "a head has two halves"; }

// The AltUp kernels take [streams, tokens, width], so a token's streams lie `stride` floats apart.
ROW_KERNEL(altup_predict) {
    const int64_t n = SIZE('n'), stride = SIZE('t') * width;
    for (int64_t s = 0; s < n; s++) {
        const float *mixing = (const float *)call->data[2] + (t * n + s) * n;
        for (int64_t i = 0; i < width; i += 8) {
            f32x8 sum = {0};
            for (int64_t j = 0; j < n; j++) sum += mixing[j] * load_some(x + j * stride + i, width - i);
            store_some(out + s * stride + i, sum + load_some(x + s * stride + i, width - i), width - i);
        }
    }
}

ROW_KERNEL(correct_streams) {
    const int64_t n = SIZE('n'), stride = SIZE('t') * width;
    const float *computed = ROW(2, t), *predicted = x + (int64_t)call->number[4] * stride;
    for (int64_t s = 0; s < n; s++) {
        float gain = 1 + ((const float *)call->data[3])[t * n + s];
        for (int64_t i = 0; i < width; i++)
            out[s * stride + i] = x[s * stride + i] + gain * (computed[i] - predicted[i]);
    }
}

static const char *altup_correct(const Call *call) {
    return call->number[4] >= 0 && call->number[4] < SIZE('n') ? correct_streams(call) : "there is no such stream";
}

ROW_KERNEL(altup_inject) {
    const int64_t stride = SIZE('t') * width;
    const float *update = ROW(2, t);
    for (int64_t s = 0; s < SIZE('n'); s++)
        for (int64_t i = 0; i < width; i++) out[s * stride + i] = x[s * stride + i] + (s ? update[i] : 0);
}
