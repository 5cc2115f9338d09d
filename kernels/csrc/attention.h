// Attention over the cells of a paged cache, and the write to those cells.
#pragma once

#define QUERY_BLOCK 4  // query heads that share one read of their KV head
#define KEY_BLOCK 32

#define ATTENTION_SIGNATURE "F:thd f:thd b:cgr b:cgr # i:s i:t i:t"

// scores[h][j] = q[h] . keys[j], for an even number of keys.
INLINE void score_keys(int type, const float *const *q, const uint8_t *const *keys, int count, int64_t dim,
                       float scores[QUERY_BLOCK][KEY_BLOCK]) {
    for (int j = 0; j < count; j += 2) {
        f32x8 sums[8] = {{0}};
        for (int64_t d = 0; d < dim; d += 8) {
            f32x8 first = load_dense(type, keys[j], d), second = load_dense(type, keys[j + 1], d);
            UNROLL for (int h = 0; h < QUERY_BLOCK; h++) {
                sums[2 * h] += first * LOAD(f32x8, q[h] + d);
                sums[2 * h + 1] += second * LOAD(f32x8, q[h] + d);
            }
        }
        f32x8 dots = sum_each(sums);
        UNROLL for (int i = 0; i < 8; i++) scores[i / 2][j + i % 2] = dots[i];
    }
}

// out[h][d...] = out[h][d...] * decay[h] + sum over j of weights[h][j] * values[j][d...], `vectors` vectors wide.
INLINE void mix_values(int type, int vectors, float *out, int heads, int64_t dim, int64_t d, const float *decay,
                       float weights[QUERY_BLOCK][KEY_BLOCK], const uint8_t *const *values, int count) {
    f32x8 sums[QUERY_BLOCK][2] = {{{0}}};
    for (int j = 0; j < count; j++)
        UNROLL for (int v = 0; v < vectors; v++)
            UNROLL for (int h = 0; h < QUERY_BLOCK; h++)
                sums[h][v] += load_dense(type, values[j], d + 8 * v) * weights[h][j];
    UNROLL for (int h = 0; h < QUERY_BLOCK; h++)
        UNROLL for (int v = 0; v < vectors; v++) {
            float *at = out + h * dim + d + 8 * v;
            if (h < heads) STORE(at, LOAD(f32x8, at) * decay[h] + sums[h][v]);
        }
}

// One token's `heads` query heads from `head` on, with a running softmax over blocks of keys.
INLINE void attend_as(int type, const Call *call, int64_t token, int64_t kv_head, int64_t head, int heads) {
    const int64_t dim = SIZE('d'), cell_bytes = SIZE('g') * SIZE('r'), start = (token * SIZE('h') + head) * dim;
    const int32_t *slots = call->data[5], lo = ((int32_t *)call->data[6])[token], hi = ((int32_t *)call->data[7])[token];
    float *out = memset((float *)call->data[0] + start, 0, heads * dim * sizeof *out);
    const float *q[QUERY_BLOCK];
    float peak[QUERY_BLOCK], total[QUERY_BLOCK] = {0}, decay[QUERY_BLOCK], scores[QUERY_BLOCK][KEY_BLOCK];
    for (int h = 0; h < QUERY_BLOCK; h++) {
        q[h] = (const float *)call->data[1] + start + min64(h, heads - 1) * dim;
        peak[h] = -INFINITY;
    }
    for (int64_t first = lo; first < hi; first += KEY_BLOCK) {
        int count = min64(KEY_BLOCK, hi - first);
        const uint8_t *keys[KEY_BLOCK], *values[KEY_BLOCK];
        for (int j = 0; j < round_up(count, 2); j++) {
            int64_t offset = slots[first + min64(j, count - 1)] * cell_bytes + kv_head * SIZE('r');
            keys[j] = (const uint8_t *)call->data[2] + offset;
            values[j] = (const uint8_t *)call->data[3] + offset;
        }
        score_keys(type, q, keys, count, dim, scores);
        for (int h = 0; h < QUERY_BLOCK; h++) {
            float highest = peak[h];
            for (int j = count; j < KEY_BLOCK; j++) scores[h][j] = -INFINITY;
            for (int j = 0; j < count; j++) highest = scores[h][j] > highest ? scores[h][j] : highest;
            f32x8 sum = {0};
            for (int j = 0; j < count; j += 8) {
                f32x8 weights = exponential(LOAD(f32x8, scores[h] + j) - highest);
                STORE(scores[h] + j, weights);
                sum += weights;
            }
            decay[h] = exponential(splat(peak[h] - highest))[0];
            total[h] = total[h] * decay[h] + sum_lanes(sum);
            peak[h] = highest;
        }
        int64_t d = 0;
        for (; d + 16 <= dim; d += 16) mix_values(type, 2, out, heads, dim, d, decay, scores, values, count);
        if (d < dim) mix_values(type, 1, out, heads, dim, d, decay, scores, values, count);
    }
    for (int h = 0; h < heads; h++)
        for (int64_t d = 0; d < dim; d++) out[h * dim + d] *= 1 / total[h];
}

static const char *attend_units(const void *context, int64_t begin, int64_t end) {
    const Call *call = context;
    int64_t group = SIZE('h') / SIZE('g');
    for (int64_t unit = begin; unit < end; unit++) {
        // Tokens are innermost: neighbours read nearly the same cells.
        int64_t token = unit % SIZE('t'), kv_head = unit / SIZE('t') % SIZE('g');
        int64_t in_group = unit / SIZE('t') / SIZE('g') * QUERY_BLOCK;
#define WITH_TYPE(T) attend_as(T, call, token, kv_head, kv_head * group + in_group, min64(QUERY_BLOCK, group - in_group))
        SPECIALIZE(DENSE_TYPES, (int)call->number[4])
#undef WITH_TYPE
    }
    return NULL;
}

static const char *check_slots(const int32_t *slots, int64_t count, int64_t cells) {
    int outside = 0;
    for (int64_t i = 0; i < count; i++) outside |= slots[i] < 0 || slots[i] >= cells;
    return outside ? "a slot is outside the pool" : NULL;
}

static const char *attention(const Call *call) {
    int type = (int)call->number[4];
    if (!is_dense(type) || !row_fits(type, SIZE('d'), SIZE('r')) || SIZE('d') % 8) return BAD_ROW;
    if (!SIZE('g') || SIZE('h') % SIZE('g')) return "the query heads do not divide among the KV heads";
    const int32_t *lo = call->data[6], *hi = call->data[7];
    int64_t longest = 0, used = 0;
    for (int64_t t = 0; t < SIZE('t'); t++) {
        if (lo[t] < 0 || lo[t] >= hi[t] || hi[t] > SIZE('s')) return "a range is empty or outside the slots";
        if (hi[t] - lo[t] > longest) longest = hi[t] - lo[t];
        if (hi[t] > used) used = hi[t];
    }
    const char *error = check_slots(call->data[5], used, SIZE('c'));
    int64_t units = SIZE('t') * SIZE('g') * (round_up(SIZE('h') / SIZE('g'), QUERY_BLOCK) / QUERY_BLOCK);
    return error ? error : parallel_for(call->threads, units, longest * SIZE('d') * QUERY_BLOCK, attend_units, call);
}

INLINE u16x8 to_brain_halves(f32x8 x) {
    u32x8 bits = (u32x8)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return CONVERT((u32x8)choose(x == x, (f32x8)rounded, splat(NAN)) >> 16, u16x8);
}

#define STORE_SIGNATURE "B:cgr # f:tgd i:t"
static const char *store(const Call *call) {
    int type = (int)call->number[1];
    if (!is_dense(type) || !row_fits(type, SIZE('d'), SIZE('r'))) return BAD_ROW;
    const int32_t *slots = call->data[3];
    const char *error = check_slots(slots, SIZE('t'), SIZE('c'));
    int64_t width = SIZE('g') * SIZE('d');
    for (int64_t t = 0; !error && t < SIZE('t'); t++) {
        const float *x = (const float *)call->data[2] + t * width;
        uint8_t *cell = (uint8_t *)call->data[0] + slots[t] * SIZE('g') * SIZE('r');
        if (type == F32) memcpy(cell, x, width * sizeof *x);
        for (int64_t i = 0; type != F32 && i < width; i += 8) {
            f32x8 values = load_some(x + i, width - i);
            u16x8 halves = type == F16 ? to_halves(values) : to_brain_halves(values);
            if (width - i >= 8) STORE(cell + 2 * i, halves);
            else memcpy(cell + 2 * i, &halves, 2 * (width - i));
        }
    }
    return error;
}
