// Quantized weights times activations rounded to int8, with one scale for every 32 activations.
//
// A few tokens read each row straight from its blocks. More tokens share a panel: 16 rows, unpacked once and
// transposed so that a vector's lanes are rows, which leaves no sums across lanes in the inner loop.
#pragma once

#define PREFETCH_BYTES 2048
#define MAX_ROW_TOKENS 3
#define PANEL_ROWS 16
#define PANEL_TOKENS 4

// The rounded activations, in tiles of one token or of PANEL_TOKENS, with a tile's tokens interleaved.
typedef struct {
    Product p;
    int8_t *codes;         // [tiles, padded / 32, tile, 32]
    float *scales, *sums;  // [tiles, groups, tile], by the weight's groups; a sum is of the rounded values
    int64_t padded, groups, tile;
} Int8Product;

static const char *round_tokens(const void *context, int64_t begin, int64_t end) {
    const Int8Product *job = context;
    int halves = 32 / format_of(job->p.type).group;
    for (int64_t t = begin; t < end; t++) {
        const int64_t tile = job->tile, in_tile = t % tile, first_token = t - in_tile;
        for (int64_t at = 0; at < job->padded; at += 32) {
            f32x8 x[4] = {{0}};
            if (t < job->p.tokens && at < job->p.width)
                UNROLL for (int i = 0; i < 4; i++) x[i] = LOAD(f32x8, job->p.x + t * job->p.width + at + 8 * i);
            // Compared as integers, NaN is the largest magnitude, so it reaches the result.
            i32x8 peak = {0};
#define RAISE_TO(other) { i32x8 o = (other); peak = (i32x8)choose(o > peak, (f32x8)o, (f32x8)peak); }
            UNROLL for (int i = 0; i < 4; i++) RAISE_TO((i32x8)x[i] & 0x7fffffff)
            RAISE_TO(SHUFFLE(peak, peak, 4, 5, 6, 7, 0, 1, 2, 3))
            RAISE_TO(SHUFFLE(peak, peak, 2, 3, 0, 1, 6, 7, 4, 5))
            RAISE_TO(SHUFFLE(peak, peak, 1, 0, 3, 2, 5, 4, 7, 6))
#undef RAISE_TO
            float largest = ((f32x8)peak)[0], scale = largest / 127, inverse = largest > 1e-30f ? 127 / largest : 0;
            i32x8 codes[4];
            UNROLL for (int i = 0; i < 4; i++) codes[i] = nearest(x[i] * inverse);
            STORE(job->codes + first_token * job->padded + at * tile + 32 * in_tile, to_bytes(codes));
            f32x8 first = CONVERT(codes[0], f32x8) + CONVERT(codes[1], f32x8);
            f32x8 second = CONVERT(codes[2], f32x8) + CONVERT(codes[3], f32x8);
            int64_t group = first_token * job->groups + at / 32 * halves * tile + in_tile;
            job->scales[group] = job->scales[group + (halves - 1) * tile] = scale;
            job->sums[group] = scale * sum_lanes(halves == 1 ? first + second : first);
            if (halves == 2) job->sums[group + tile] = scale * sum_lanes(second);
        }
    }
    return NULL;
}

// Adds groups to running totals. Group g always goes to total g % 8.
INLINE f32x8 add_groups(int type, f32x8 totals, i32x8 dots, f32x8 scales, f32x8 minimums, f32x8 x_scales, f32x8 x_sums) {
    totals = multiply_add(CONVERT(dots, f32x8) * scales, x_scales, totals);
    return format_of(type).bits == 8 ? totals : multiply_add(-minimums, x_sums, totals);
}

// Lanes 0-3 are the sums of the low halves of x[0..4), lanes 4-7 those of their high halves.
INLINE i32x8 sum_halves(int bits, const i16x16 x[4]) {
#define ADD(a, b, narrow) ((narrow) ? (i32x8)((i16x16)(a) + (i16x16)(b)) : (a) + (b))
#define FOLD_WORDS(a, b) \
    ADD(SHUFFLE(a, b, 0, 8, 1, 9, 4, 12, 5, 13), SHUFFLE(a, b, 2, 10, 3, 11, 6, 14, 7, 15), bits <= 6)
    i32x8 v[4];  // still pairs of int16, for as long as their sums fit
    UNROLL for (int i = 0; i < 4; i++) v[i] = bits <= 6 ? (i32x8)x[i] : pair_sums(x[i]);
    i32x8 a = FOLD_WORDS(v[0], v[1]), b = FOLD_WORDS(v[2], v[3]);
    if (bits == 6) a = pair_sums((i16x16)a), b = pair_sums((i16x16)b);
    i32x8 sums = ADD(SHUFFLE(a, b, 0, 1, 8, 9, 4, 5, 12, 13), SHUFFLE(a, b, 2, 3, 10, 11, 6, 7, 14, 15), bits <= 5);
    return bits <= 5 ? pair_sums((i16x16)sums) : sums;
#undef FOLD_WORDS
#undef ADD
}

// `ahead` is the distance to the bytes that are fetched meanwhile.
INLINE float dot_int8(int type, const Int8Product *job, const uint8_t *row, int64_t token, int64_t ahead) {
    const Format f = format_of(type);
    const int chunk_bytes = row_offset(type, CHUNK);
    const int8_t *codes = job->codes + token * job->padded;
    const float *x_scales = job->scales + token * job->groups, *x_sums = job->sums + token * job->groups;
    const uint8_t *upcoming = row + ahead;
    f32x8 totals = {0};
    for (int64_t at = 0; at < job->p.width; at += CHUNK, upcoming += chunk_bytes) {
        UNROLL for (int line = 0; line < chunk_bytes; line += 64) __builtin_prefetch(upcoming + line);
        Chunk w;
        unpack(type, row, at, job->p.width, &w);
        i16x16 products[8];
        UNROLL for (int i = 0; i < 8; i++)
            products[i] = pair_products(w.codes[i], LOAD(i8x32, codes + at + 32 * i), f.bits == 8);
        i32x8 a = sum_halves(f.bits, products), b = sum_halves(f.bits, products + 4), dots[2];
        if (f.group == 32) dots[0] = SHUFFLE(a, b, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE(a, b, 4, 5, 6, 7, 12, 13, 14, 15);
        else dots[0] = SHUFFLE(a, a, 0, 4, 1, 5, 2, 6, 3, 7), dots[1] = SHUFFLE(b, b, 0, 4, 1, 5, 2, 6, 3, 7);
        UNROLL for (int v = 0; v < 32 / f.group; v++, x_scales += 8, x_sums += 8)
            totals = add_groups(type, totals, dots[v], w.scales[v], w.minimums[v], LOAD(f32x8, x_scales), LOAD(f32x8, x_sums));
    }
    return sum_lanes(totals);
}

INLINE void int8_rows_as(int type, const Int8Product *job, int64_t begin, int64_t end) {
    const Product *p = &job->p;
    zero_gated_rows(p, begin, end);
    int64_t lead = next_open_row(p, begin, end);  // the open row that is being prefetched
    for (int64_t i = 0; i < PREFETCH_BYTES; i += p->row_bytes + 1) lead = next_open_row(p, lead + 1, end);
    for (int64_t row = next_open_row(p, begin, end); row < end; row = next_open_row(p, row + 1, end)) {
        for (int64_t t = 0; t < p->tokens; t++) {
            float dot = dot_int8(type, job, p->weight + row * p->row_bytes, t, (lead - row) * p->row_bytes);
            p->out[t * p->rows + row] = gate_of(p, t, row) * dot;
        }
        lead = next_open_row(p, lead + 1, end);
    }
}

static const char *int8_rows(const void *context, int64_t begin, int64_t end) {
    const Int8Product *job = context;
#define WITH_TYPE(T) int8_rows_as(T, job, begin, end)
    SPECIALIZE(QUANTIZED_TYPES, job->p.type)
#undef WITH_TYPE
    return NULL;
}

// 32 values of each of a panel's rows. The last index is the half of the panel; each 32-bit lane is one row.
typedef struct {
    u8x32 codes[8][2];
    f32x8 factors[2][2][2];  // [group][scale, minimum]
} PanelStep;

INLINE void fill_panel(int type, const Product *p, int64_t first_row, PanelStep *panel) {
    for (int half = 0; half < 2; half++) {
        for (int64_t at = 0; at < p->width; at += CHUNK) {
            Chunk w[8];
            for (int i = 0; i < 8; i++) {
                const uint8_t *row = p->weight + min64(first_row + 8 * half + i, p->rows - 1) * p->row_bytes;
                unpack(type, row, at, p->width, &w[i]);
                const uint8_t *upcoming = row + 8 * p->row_bytes + row_offset(type, at);
                for (int line = 0; line < row_offset(type, CHUNK); line += 64) __builtin_prefetch(upcoming + line, 0, 2);
            }
            PanelStep *steps = panel + at / 32;
            for (int i = 0; i < 8; i++) transpose(&steps[i].codes[0][half], 64, &w[0].codes[i], sizeof *w);
            const int per_step = 32 / format_of(type).group;
            for (int v = 0; v < per_step; v++) {
                f32x8 factors[2][8];
                transpose(factors[0], 32, &w[0].scales[v], sizeof *w);
                transpose(factors[1], 32, &w[0].minimums[v], sizeof *w);
                UNROLL for (int i = 0; i < 16; i++) {
                    int group = 8 * v + i / 2;
                    steps[group / per_step].factors[group % per_step][i % 2][half] = factors[i % 2][i / 2];
                }
            }
        }
    }
}

#define EACH_CELL(first, count) \
    UNROLL for (int t = (first); t < (first) + (count); t++) UNROLL for (int half = 0; half < 2; half++)

// One group's integer sums, from its first four values (`quad`) on, for a tile of tokens.
INLINE void panel_dots(Format f, const PanelStep *w, const int8_t *codes, int quad, i32x8 dots[PANEL_TOKENS][2]) {
    const int depth = f.bits == 8 ? 1 : 128 >> f.bits;  // how many pair products fit an int16
    const int together = depth > 2 ? PANEL_TOKENS : 1;  // there are too few registers for both kinds of sums
    UNROLL for (int run = 0; run < f.group / 4; run += depth) {
        UNROLL for (int first = 0; first < PANEL_TOKENS; first += together) {
            i16x16 partial[PANEL_TOKENS][2];
            UNROLL for (int i = 0; i < depth; i++) EACH_CELL(first, together) {
                i8x32 x = (i8x32)((i32x8){0} + LOAD(int32_t, codes + 32 * t + 4 * (quad + run + i)));
                i16x16 sum = pair_products(w->codes[quad + run + i][half], x, f.bits == 8);
                if (i) sum += partial[t][half];
                SETTLE(sum);
                partial[t][half] = sum;
            }
            EACH_CELL(first, together) {
                i32x8 sum = pair_sums(partial[t][half]);
                if (run) sum += dots[t][half];
                if (together == 1) SETTLE(sum);
                dots[t][half] = sum;
            }
        }
    }
}

INLINE void multiply_panel(int type, const Int8Product *job, const PanelStep *w, int64_t row, int64_t token) {
    const Format f = format_of(type);
    const Product *p = &job->p;
    const int8_t *codes = job->codes + token * job->padded;
    const float *x_scales = job->scales + token * job->groups, *x_sums = job->sums + token * job->groups;
    f32x8 totals[8][PANEL_TOKENS][2];
    for (int g = 0; g < 8; g++) EACH_CELL(0, PANEL_TOKENS) {
        f32x8 zero = {0};
        SETTLE(zero);  // or this becomes a slow memset
        totals[g][t][half] = zero;
    }
    unsigned group = 0;
    for (const PanelStep *end = w + p->width / 32; w < end; w++, codes += 32 * PANEL_TOKENS) {
        UNROLL for (int g = 0; g < 32 / f.group; g++, group++, x_scales += PANEL_TOKENS, x_sums += PANEL_TOKENS) {
            i32x8 dots[PANEL_TOKENS][2];
            panel_dots(f, w, codes, g * f.group / 4, dots);
            f32x8(*total)[2] = totals[group % 8];
            EACH_CELL(0, PANEL_TOKENS)
                total[t][half] = add_groups(type, total[t][half], dots[t][half], w->factors[g][0][half],
                                            w->factors[g][1][half], splat(x_scales[t]), splat(x_sums[t]));
        }
    }
    EACH_CELL(0, PANEL_TOKENS) {
        int64_t at = (token + t) * p->rows + row + 8 * half, left = p->rows - row - 8 * half;
        if (token + t >= p->tokens || left <= 0) continue;
#define PAIR(g) (totals[g][t][half] + totals[g + 4][t][half])
        f32x8 sum = (PAIR(0) + PAIR(2)) + (PAIR(1) + PAIR(3));  // the order of sum_lanes
#undef PAIR
        store_some(p->out + at, p->gate ? sum * load_some(p->gate + at, left) : sum, left);
    }
}
#undef EACH_CELL

INLINE void int8_panels_as(int type, const Int8Product *job, PanelStep *panel, int64_t begin, int64_t end) {
    for (int64_t row = begin * PANEL_ROWS; row < end * PANEL_ROWS; row += PANEL_ROWS) {
        fill_panel(type, &job->p, row, panel);
        for (int64_t token = 0; token < job->p.tokens; token += PANEL_TOKENS) multiply_panel(type, job, panel, row, token);
    }
}

static const char *int8_panels(const void *context, int64_t begin, int64_t end) {
    const Int8Product *job = context;
    PanelStep *panel = aligned_alloc(64, (job->padded / 32 + 1) * sizeof *panel);
    if (!panel) return OUT_OF_MEMORY;
#define WITH_TYPE(T) int8_panels_as(T, job, panel, begin, end)
    SPECIALIZE(QUANTIZED_TYPES, job->p.type)
#undef WITH_TYPE
    free(panel);
    return NULL;
}

static const char *linear_int8(const Call *call) {
    Int8Product job = {product_of(call)};
    const Product *p = &job.p;
    if (!row_fits(p->type, p->width, p->row_bytes) || is_dense(p->type)) return BAD_ROW;
    if (!p->tokens) return NULL;
    int by_rows = p->tokens <= MAX_ROW_TOKENS;
    job.tile = by_rows ? 1 : PANEL_TOKENS;
    int64_t tokens = round_up(p->tokens, job.tile);
    job.padded = round_up(p->width, CHUNK);
    job.groups = job.padded / format_of(p->type).group;
    job.codes = aligned_alloc(64, tokens * (job.padded + 2 * job.groups * sizeof(float)) + 64);
    if (!job.codes) return OUT_OF_MEMORY;
    job.scales = (float *)(job.codes + tokens * job.padded);
    job.sums = job.scales + tokens * job.groups;
    parallel_for(call->threads, tokens, 4 * p->width, round_tokens, &job);
    int64_t cost = p->row_bytes * tokens, panels = round_up(p->rows, PANEL_ROWS) / PANEL_ROWS;
    const char *error = by_rows ? parallel_for(call->threads, p->rows, cost, int8_rows, &job)
                                : parallel_for(call->threads, panels, cost * PANEL_ROWS, int8_panels, &job);
    free(job.codes);
    return error;
}
