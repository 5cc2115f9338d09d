// Attention over the cells of a paged cache, and the write to those cells.
#pragma once
#include "chunk.h"
#include "formats.h"

#define QUERY_BLOCK 4  // query heads that share one read of their KV head
#define KEY_BLOCK 32
#define KEYS_AHEAD 8   // how far ahead keys are prefetched
#define SEGMENT 128    // keys that are summed on their own, so that threads can share a long context

ARGUMENTS(Attention, Out(float, out, tokens heads width) In(float, q, tokens heads width)
                     In(uint8_t, keys, cells kv_heads row_bytes) In(uint8_t, values, cells kv_heads row_bytes)
                     Integer(type) In(int32_t, slots, slot_count) In(int32_t, lo, tokens) In(int32_t, hi, tokens));

#define CELL_TYPES(X) DENSE_TYPES(X) X(Q8_0)

INLINE int cell_fits(int type, int64_t width, int64_t bytes) {
    return (is_dense(type) || type == Q8_0) && row_fits(type, width, bytes);
}

// `load_wide` for a head in the cache. Blocks always hold a whole vector.
INLINE wide load_cell(int type, const uint8_t *head, uint64_t at, int64_t n) {
    if (type != Q8_0) return load_wide(type, head, at, n);
    const uint8_t *block = head + row_offset(Q8_0, at);
    return wide_from_bytes(block + 2 + at % 32) * wide_splat(splat_half(block)[0]);
}

// scores[h][j] = q[h] . keys[j], for an even number of keys.
// Meanwhile, it prefetches `cold_bytes` of their values and of later keys.
INLINE void score_keys(int type, const float *const *q, const uint8_t *const *keys, const uint8_t *const *values,
                       int count, int64_t dim, int64_t cold_bytes, float scores[QUERY_BLOCK][KEY_BLOCK]) {
    for (int j = 0; j < count; j += 2) {
        for (int64_t line = 0; line < cold_bytes; line += 64)
            UNROLL for (int i = j; i < j + 2; i++) {
                __builtin_prefetch(values[i] + line, 0, 2);
                __builtin_prefetch(keys[i + KEYS_AHEAD] + line, 0, 2);
            }
        wide sums[8] = {{0}};
#define ACCUMULATE(at, n)              \
    UNROLL for (int i = 0; i < 8; i++) \
        sums[i] += load_cell(type, keys[j + i % 2], at, n) * load_wide(F32, q[i / 2], at, n)
        int64_t d = 0;
        // Q8_0 goes by blocks, so that a scale is converted once. `& -32` shows the compiler that d starts a block.
        for (; type == Q8_0 && d < dim; d += 32)
            UNROLL for (int part = 0; part < 32; part += WIDE) ACCUMULATE((d & -32) + part, WIDE);
        for (; type != Q8_0 && d + WIDE <= dim; d += WIDE) ACCUMULATE(d, WIDE);
        if (type != Q8_0 && WIDE > 8 && d < dim) ACCUMULATE(d, 8);
#undef ACCUMULATE
        f32x8 folded[8];
        UNROLL for (int i = 0; i < 8; i++) folded[i] = fold_wide(sums[i]);
        f32x8 dots = sum_each(folded);
        UNROLL for (int i = 0; i < 8; i++) scores[i / 2][j + i % 2] = dots[i];
    }
}

// out[h][d...] = out[h][d...] * decay[h] + sum over j of weights[h][j] * values[j][d...], for `width` values.
INLINE void mix_values(int type, int width, float *out, int64_t dim, int64_t d, const float *decay,
                       float weights[QUERY_BLOCK][KEY_BLOCK], const uint8_t *const *values, int count) {
    wide sums[QUERY_BLOCK][2] = {{{0}}};
    for (int j = 0; j < count; j++)
        UNROLL for (int v = 0; v * WIDE < width; v++)
            UNROLL for (int h = 0; h < QUERY_BLOCK; h++)
                sums[h][v] += load_cell(type, values[j], (d & -width) + WIDE * v, width) * weights[h][j];
    UNROLL for (int h = 0; h < QUERY_BLOCK; h++)
        UNROLL for (int v = 0; v * WIDE < width; v++) {
            float *at = out + h * dim + d + WIDE * v;
            store_wide(at, load_wide(F32, at, 0, width) * decay[h] + sums[h][v], width);
        }
}

// Up to QUERY_BLOCK query heads that read the same keys.
typedef struct {
    int64_t start, stride;  // the first is at q[start], and the others follow `stride` floats apart
    int64_t kv_head;
    int64_t heads;
    int64_t lo, hi;         // they see slots[lo:hi]
    int64_t is_cold;        // false if the token before has just read those cells, so that they need no prefetching
} QueryBlock;

// The softmax of some keys: by query head, the highest score, the sum of the weights and the weighted values.
typedef struct { float peak[QUERY_BLOCK], total[QUERY_BLOCK], values[]; } Partial;

typedef struct {
    const Attention *call;
    char *partials;  // [query blocks, segments] where there are too few blocks for the threads; otherwise NULL
    int64_t segments, partial_bytes;
} AttentionJob;

INLINE QueryBlock query_block(const Attention *call, int64_t number) {
    // Tokens are innermost: neighbours read nearly the same cells.
    int64_t group = call->heads / call->kv_heads;
    int64_t token = number % call->tokens;
    int64_t kv_head = number / call->tokens % call->kv_heads;
    int64_t in_group = number / call->tokens / call->kv_heads * QUERY_BLOCK;
    const int32_t *lo = call->lo, *hi = call->hi;
    QueryBlock block = {
        .start = (token * call->heads + kv_head * group + in_group) * call->width,
        .stride = call->width,
        .kv_head = kv_head,
        .heads = min64(QUERY_BLOCK, group - in_group),
        .lo = lo[token],
        .hi = hi[token],
        .is_cold = token == 0 || lo[token] >= hi[token - 1],
    };
    if (group > 1) return block;
    // With one query head for each KV head, the block would be nearly empty. So neighbouring tokens that see the same
    // slots, as in an encoder, share the block of the first of them, and their own blocks are left empty.
    int64_t first = token - token % QUERY_BLOCK;
    int64_t end = first + 1;
    int64_t most = min64(first + QUERY_BLOCK, call->tokens);
    while (end < most && lo[end] == lo[first] && hi[end] == hi[first]) end++;
    if (token == first) {
        block.heads = end - first;
        block.stride = call->heads * call->width;
    } else if (token < end) {
        block.heads = 0;
        block.hi = block.lo;
    }
    return block;
}

// The online softmax over one segment of the slots, from `lo` on.
INLINE void attend_as(int type, const Attention *call, QueryBlock block, int64_t lo, Partial *out) {
    const int64_t dim = call->width;
    const int64_t cell_bytes = call->kv_heads * call->row_bytes;
    const int64_t hi = min64(lo + SEGMENT, block.hi);
    const int32_t *slots = call->slots;
    const float *q[QUERY_BLOCK];
    float decay[QUERY_BLOCK], scores[QUERY_BLOCK][KEY_BLOCK];
    memset(out->values, 0, QUERY_BLOCK * dim * sizeof(float));
    for (int h = 0; h < QUERY_BLOCK; h++) {
        q[h] = call->q + block.start + min64(h, block.heads - 1) * block.stride;
        out->peak[h] = -INFINITY;
        out->total[h] = 0;
    }
    for (int64_t first = lo; first < hi; first += KEY_BLOCK) {
        int count = min64(KEY_BLOCK, hi - first);
        const uint8_t *keys[KEY_BLOCK + KEYS_AHEAD], *values[KEY_BLOCK + KEYS_AHEAD];
        for (int j = 0; j < KEY_BLOCK + KEYS_AHEAD; j++) {
            int64_t offset = slots[min64(first + j, block.hi - 1)] * cell_bytes + block.kv_head * call->row_bytes;
            keys[j] = call->keys + offset;
            values[j] = call->values + offset;
        }
        score_keys(type, q, keys, values, count, dim, block.is_cold ? call->row_bytes : 0, scores);
        for (int h = 0; h < QUERY_BLOCK; h++) {
            float highest = out->peak[h];
            for (int j = count; j < KEY_BLOCK; j++) scores[h][j] = -INFINITY;
            for (int j = 0; j < count; j++) highest = scores[h][j] > highest ? scores[h][j] : highest;
            f32x8 sum = {0};
            for (int j = 0; j < count; j += 8) {
                f32x8 weights = exponential(LOAD(f32x8, scores[h] + j) - highest);
                STORE(scores[h] + j, weights);
                sum += weights;
            }
            decay[h] = exponential(splat(out->peak[h] - highest))[0];
            out->total[h] = out->total[h] * decay[h] + sum_lanes(sum);
            out->peak[h] = highest;
        }
        int64_t d = 0;
        for (; d + 2 * WIDE <= dim; d += 2 * WIDE)
            mix_values(type, 2 * WIDE, out->values, dim, d, decay, scores, values, count);
        // The blocks of Q8_0 leave no remainder.
        for (; type != Q8_0 && d < dim; d += 8) mix_values(type, 8, out->values, dim, d, decay, scores, values, count);
    }
}

// Not inlined, so that both of its callers round alike.
NOT_INLINE void attend_segment(const Attention *call, QueryBlock block, int64_t lo, Partial *out) {
#define WITH_TYPE(T) attend_as(T, call, block, lo, out)
    SPECIALIZE(CELL_TYPES, call->type)
#undef WITH_TYPE
}

static const char *attend_segments(const void *context, int64_t begin, int64_t end) {
    const AttentionJob *job = context;
    for (int64_t i = begin; i < end; i++) {
        QueryBlock block = query_block(job->call, i / job->segments);
        int64_t lo = block.lo + i % job->segments * SEGMENT;
        if (lo < block.hi) attend_segment(job->call, block, lo, (Partial *)(job->partials + i * job->partial_bytes));
    }
    return NULL;
}

// Merges each query block's segments in order. It computes them too, unless `partials` already has them.
static const char *attend_query_blocks(const void *context, int64_t begin, int64_t end) {
    const AttentionJob *job = context;
    const Attention *call = job->call;
    const int64_t dim = call->width;
    Partial *own = allocate_aligned(job->partial_bytes);
    Partial *part = own;
    if (!own) return OUT_OF_MEMORY;
    for (int64_t number = begin; number < end; number++) {
        QueryBlock block = query_block(call, number);
        float *out = call->out + block.start;
        float peak[QUERY_BLOCK];
        float total[QUERY_BLOCK] = {0};
        for (int h = 0; h < block.heads; h++) memset(out + h * block.stride, 0, dim * sizeof *out);
        for (int h = 0; h < QUERY_BLOCK; h++) peak[h] = -INFINITY;
        for (int64_t lo = block.lo, i = number * job->segments; lo < block.hi; lo += SEGMENT, i++) {
            if (job->partials) part = (Partial *)(job->partials + i * job->partial_bytes);
            else attend_segment(call, block, lo, own);
            for (int h = 0; h < block.heads; h++) {
                float highest = part->peak[h] > peak[h] ? part->peak[h] : peak[h];
                f32x8 shares = exponential((f32x8){peak[h], part->peak[h]} - highest);
                float *sums = out + h * block.stride;
                for (int64_t d = 0; d < dim; d += 8)
                    STORE(sums + d, multiply_add(LOAD(f32x8, part->values + h * dim + d), splat(shares[1]),
                                                 LOAD(f32x8, sums + d) * shares[0]));
                total[h] = multiply_add(splat(part->total[h]), splat(shares[1]), splat(total[h] * shares[0]))[0];
                peak[h] = highest;
            }
        }
        for (int h = 0; h < block.heads; h++)
            for (int64_t d = 0; d < dim; d++) out[h * block.stride + d] *= 1 / total[h];
    }
    free_aligned(own);
    return NULL;
}

static const char *check_slots(const int32_t *slots, int64_t count, int64_t cells) {
    int outside = 0;
    for (int64_t i = 0; i < count; i++) outside |= slots[i] < 0 || slots[i] >= cells;
    return outside ? "a slot is outside the pool" : NULL;
}

static const char *attention(const void *context) {
    const Attention *call = context;
    int type = call->type;
    if (!cell_fits(type, call->width, call->row_bytes) || call->width % 8) return BAD_ROW;
    if (!call->kv_heads || call->heads % call->kv_heads) return "the query heads do not divide among the KV heads";
    const int32_t *lo = call->lo, *hi = call->hi;
    int64_t longest = 0, used = 0;
    for (int64_t t = 0; t < call->tokens; t++) {
        if (lo[t] < 0 || lo[t] >= hi[t] || hi[t] > call->slot_count) return "a range is empty or outside the slots";
        if (hi[t] - lo[t] > longest) longest = hi[t] - lo[t];
        if (hi[t] > used) used = hi[t];
    }
    const char *error = check_slots(call->slots, used, call->cells);
    int64_t blocks_per_group = round_up(call->heads / call->kv_heads, QUERY_BLOCK) / QUERY_BLOCK;
    int64_t query_blocks = call->tokens * call->kv_heads * blocks_per_group;
    if (error) return error;
    AttentionJob job = {call, NULL, round_up(longest, SEGMENT) / SEGMENT,
                        sizeof(Partial) + QUERY_BLOCK * call->width * sizeof(float)};
    int64_t cost = call->width * QUERY_BLOCK;
    if (query_blocks < 2 * call->team->threads && job.segments > 1) {
        job.partials = allocate_aligned(query_blocks * job.segments * job.partial_bytes);
        if (!job.partials) return OUT_OF_MEMORY;
        parallel_for(call->team, query_blocks * job.segments, SEGMENT * cost, attend_segments, &job);
    }
    const int64_t block_cost = (job.partials ? job.segments : longest) * cost;
    error = parallel_for(call->team, query_blocks, block_cost, attend_query_blocks, &job);
    free_aligned(job.partials);
    return error;
}

// 32 values as a block of Q8_0.
INLINE void store_block(uint8_t *block, const float *x) {
    int32_t peak = 0;  // compared as integers, NaN is the largest magnitude, so it reaches the scale
    for (int i = 0; i < 32; i++) {
        int32_t magnitude = LOAD(int32_t, x + i) & 0x7fffffff;
        peak = magnitude > peak ? magnitude : peak;
    }
    float scale = LOAD(float, &peak) / 127, inverse = 1 / scale;
    i32x8 codes[4] = {{0}};
    if (isfinite(inverse) && isfinite(scale))
        for (int i = 0; i < 4; i++) codes[i] = nearest(LOAD(f32x8, x + 8 * i) * inverse);
    uint16_t half = to_halves(splat(scale))[0];
    STORE(block, half);
    STORE(block + 2, to_bytes(codes));
}

ARGUMENTS(Store, Out(uint8_t, pool, cells kv_heads row_bytes) Integer(type) In(float, x, tokens kv_heads width)
                 In(int32_t, slots, tokens));
static const char *store(const void *context) {
    const Store *call = context;
    int type = call->type;
    if (!cell_fits(type, call->width, call->row_bytes)) return BAD_ROW;
    const int32_t *slots = call->slots;
    const char *error = check_slots(slots, call->tokens, call->cells);
    int64_t width = call->kv_heads * call->width;
    for (int64_t t = 0; !error && t < call->tokens; t++) {
        const float *x = call->x + t * width;
        uint8_t *cell = call->pool + slots[t] * call->kv_heads * call->row_bytes;
        if (type == F32) memcpy(cell, x, width * sizeof *x);
        if (type == Q8_0)
            for (int64_t i = 0; i < width; i += 32) store_block(cell + row_offset(Q8_0, i), x + i);
        if (type == F16 || type == BF16) store_halves_as(type, cell, x, width);
    }
    return error;
}
