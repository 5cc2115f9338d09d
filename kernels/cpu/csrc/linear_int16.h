// Products of many tokens in 16-bit integers, which x86 multiplies twice as fast as floats.
//
// Each group of values is scaled to the Euclidean norm TARGET_NORM. So no value leaves int16, and no dot product leaves
// int32. An outlier would leave the rest of its group only a few bits, so it is taken out and multiplied as a float.
#pragma once
#include "rowwise.h"
#include "unpack.h"

#define GROUP 256
#define TARGET_NORM 32000.0f
#define LEAST_SHARE (1.0f / 50)   // of a group's energy that its small values need, to be as exact as in bfloat16
#define PANEL (2 * WIDE)          // rows of a tile
#define BULK_TOKENS 6             // tokens of a tile
#define BULK_TILES 128            // tiles of tokens that one rounding of the weights serves
#define STRIP_BYTES (224 * 1024)  // of rounded weights, kept in L2 while the tokens pass over them

VECTOR(wide_i32, int32_t, WIDE);

// A bit for each value of a group.
typedef struct { uint64_t words[GROUP / 64]; } Mask;
// A loop in which `i` is the index of each set bit in turn.
#define EACH_BIT(mask, i)                            \
    for (int word = 0, i; word < GROUP / 64; word++) \
        for (uint64_t bits = (mask).words[word]; bits && (i = 64 * word + __builtin_ctzll(bits), 1); bits &= bits - 1)

// A word of `pairs` holds two neighbouring values. `with_outliers` has a bit for each token or row that has any.
typedef struct __attribute__((aligned(64))) {
    int32_t pairs[BULK_TOKENS][GROUP / 2];
    float steps[BULK_TOKENS];
    uint32_t with_outliers;
    Mask outliers[BULK_TOKENS];
} TokenGroup;
typedef struct __attribute__((aligned(64))) {
    int32_t pairs[GROUP / 2][PANEL];
    float steps[PANEL];
    uint32_t with_outliers;
    Mask outliers[PANEL];
} PanelGroup;
typedef float PanelValues[PANEL][GROUP + 16];  // the padding spreads a column over the cache's sets

ARGUMENTS(BulkLinear, Out(float, out, tokens rows) In(float, x, tokens width) Weights(weight));

typedef struct {
    const BulkLinear *call;
    TokenGroup *tokens;  // [tiles, groups]
    int64_t groups;      // in a row
    int64_t tiles;       // of tokens
    int64_t panels;      // in one strip
    int64_t strips;
} Bulk;

INLINE int64_t pairs_in_group(int64_t n) { return round_up(min64(n, GROUP), 8) / 2; }  // padded with zeros

// The energy (the sum of squares) of the values whose square is at most `bound`.
INLINE float energy_up_to(const float *x, int64_t n, float bound) {
    f32x8 sums[4] = {{0}};
    for (int64_t at = 0; at < n; at += 32) {
        UNROLL for (int i = 0; i < 4; i++) {
            if (at + 8 * i >= n) break;
            const f32x8 v = load_some(x + at + 8 * i, n - at - 8 * i);
            const f32x8 squares = v * v;
            sums[i] += choose(LESS(splat(bound), squares), splat(0), squares);
        }
    }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Rounds n values, less their outliers, and gives their step. Returns whether there are any outliers.
INLINE int round_to_int16(const float *x, int64_t n, int32_t pairs[GROUP / 2], float *step, Mask *outliers) {
    float rest[GROUP], energy = moment(x, n, 0, 2) * n;
    *outliers = (Mask){{0}};
    // While the values above the mean square have nearly all of the energy, they are outliers.
    for (;;) {
        const float bound = energy / n;
        const float small = energy_up_to(x, n, bound);
        if (!(0 < small && small < LEAST_SHARE * energy)) break;
        for (int64_t i = 0; i < n; i++) {
            const uint64_t is_outlier = x[i] * x[i] > bound;
            outliers->words[i / 64] |= is_outlier << i % 64;
            rest[i] = is_outlier ? 0 : x[i];
        }
        x = rest;
        energy = small;
    }
    *step = (sqrtf(energy) + 1e-17f) / TARGET_NORM;
    const float factor = 1 / *step;
    for (int64_t i = 0; i < n; i += 8) STORE(pairs + i / 2, CONVERT(nearest(load_some(x + i, n - i) * factor), u16x8));
    return x == rest;
}

static const char *round_token_tiles(const void *context, int64_t begin, int64_t end) {
    const Bulk *bulk = context;
    const BulkLinear *call = bulk->call;
    for (int64_t t = begin * BULK_TOKENS; t < end * BULK_TOKENS; t++) {
        const float *x = call->x + min64(t, call->tokens - 1) * call->width;
        TokenGroup *group = bulk->tokens + t / BULK_TOKENS * bulk->groups;
        const int place = t % BULK_TOKENS;
        for (int64_t at = 0; at < call->width; at += GROUP, group++) {
            const int64_t n = min64(call->width - at, GROUP);
            if (!place) group->with_outliers = 0;
            if (round_to_int16(x + at, n, group->pairs[place], &group->steps[place], &group->outliers[place]))
                group->with_outliers |= 1u << place;
        }
    }
    return NULL;
}

static void round_panel(const BulkLinear *call, int64_t first, PanelGroup *group, PanelValues *values) {
    for (int64_t at = 0; at < call->width; at += GROUP, group++, values++) {
        const int64_t n = min64(call->width - at, GROUP);
        int32_t pairs[PANEL][GROUP / 2];
        group->with_outliers = 0;
        for (int r = 0; r < PANEL; r++) {
            dequantize_part(&call->weight, min64(first + r, call->rows - 1), at, n, (*values)[r]);
            if (round_to_int16((*values)[r], n, pairs[r], &group->steps[r], &group->outliers[r]))
                group->with_outliers |= 1u << r;
        }
        for (int64_t i = 0; i < pairs_in_group(n); i += 4) {
            for (int r = 0; r < PANEL; r += 8) {
                i32x8 transposed[4];
                load_by_lanes((const uint8_t *)(pairs[r] + i), sizeof *pairs, transposed);
                UNROLL for (int j = 0; j < 4; j++) STORE(group->pairs[i + j] + r, transposed[j]);
            }
        }
    }
}

NOT_INLINE void bulk_tile(const TokenGroup *x, const PanelGroup *w, int64_t width, wide totals[BULK_TOKENS][2]) {
#define EACH_CELL UNROLL for (int t = 0; t < BULK_TOKENS; t++) UNROLL for (int v = 0; v < 2; v++)
    EACH_CELL totals[t][v] = wide_splat(0);
    for (; width > 0; width -= GROUP, x++, w++) {
        wide_i32 sums[BULK_TOKENS][2] = {{{0}}};
        for (int64_t at = 0, count = pairs_in_group(width); at < count; at += 4) {
            UNROLL for (int i = 0; i < 4; i++) {
                const wide_i32 rows[2] = {LOAD(wide_i32, w->pairs[at + i]), LOAD(wide_i32, w->pairs[at + i] + WIDE)};
                EACH_CELL sums[t][v] = SETTLED((wide_i32)add_short_products(sums[t][v], rows[v], x->pairs[t][at + i]));
            }
        }
        EACH_CELL totals[t][v] += CONVERT(sums[t][v], wide) * (LOAD(wide, w->steps + v * WIDE) * x->steps[t]);
    }
#undef EACH_CELL
}

// Adds the products that the integers left out: those in which the token's value or the weight is an outlier.
NOT_INLINE void add_outliers(const BulkLinear *call, int64_t token, int64_t at, const TokenGroup *x,
                             const PanelGroup *w, PanelValues weights, wide totals[BULK_TOKENS][2]) {
    for (int64_t t = 0; t < min64(BULK_TOKENS, call->tokens - token); t++) {
        const float *values = call->x + (token + t) * call->width + at;
        const Mask *own = &x->outliers[t];
        wide sums[2] = {totals[t][0], totals[t][1]};
        EACH_BIT(*own, i) {
            UNROLL for (int v = 0; v < 2; v++) {
                wide column;
                UNROLL for (int r = 0; r < WIDE; r++) column[r] = weights[v * WIDE + r][i];
                sums[v] += column * values[i];
            }
        }
        totals[t][0] = sums[0];
        totals[t][1] = sums[1];
        for (uint32_t rows = w->with_outliers; rows; rows &= rows - 1) {
            const int r = __builtin_ctz(rows);
            EACH_BIT(w->outliers[r], i) {
                const int is_counted = own->words[i / 64] >> i % 64 & 1;
                if (!is_counted) totals[t][r / WIDE][r % WIDE] += values[i] * weights[r][i];
            }
        }
    }
}

INLINE void write_tile(const BulkLinear *call, int64_t token, int64_t row, wide totals[BULK_TOKENS][2]) {
    for (int64_t t = 0; t < min64(BULK_TOKENS, call->tokens - token); t++)
        for (int64_t v = 0, at = row; v < 2 && at < call->rows; v++, at += WIDE)
            store_wide(call->out + (token + t) * call->rows + at, totals[t][v], call->rows - at);
}

// An item is a strip of the rows times BULK_TILES tiles of the tokens.
static const char *bulk_items(const void *context, int64_t begin, int64_t end) {
    const Bulk *bulk = context;
    const BulkLinear *call = bulk->call;
    const int64_t groups = bulk->groups;
    PanelGroup *strip = allocate_aligned(bulk->panels * groups * (sizeof(PanelGroup) + sizeof(PanelValues)) + 1);
    if (!strip) return OUT_OF_MEMORY;
    PanelValues *values = (PanelValues *)(strip + bulk->panels * groups);
    for (int64_t item = begin; item < end; item++) {
        const int64_t first_row = item % bulk->strips * bulk->panels * PANEL;
        const int64_t first = item / bulk->strips * BULK_TILES;
        const int64_t panels = min64(bulk->panels, round_up(call->rows - first_row, PANEL) / PANEL);
        for (int64_t p = 0; p < panels; p++)
            round_panel(call, first_row + p * PANEL, strip + p * groups, values + p * groups);
        for (int64_t tile = first; tile < min64(first + BULK_TILES, bulk->tiles); tile++) {
            for (int64_t p = 0, row = first_row; p < panels; p++, row += PANEL) {
                wide totals[BULK_TOKENS][2];
                const TokenGroup *x = bulk->tokens + tile * groups;
                const PanelGroup *w = strip + p * groups;
                bulk_tile(x, w, call->width, totals);
                for (int64_t i = 0; i < groups; i++)
                    if (x[i].with_outliers | w[i].with_outliers)
                        add_outliers(call, tile * BULK_TOKENS, i * GROUP, x + i, w + i, values[p * groups + i], totals);
                write_tile(call, tile * BULK_TOKENS, row, totals);
            }
        }
    }
    free_aligned(strip);
    return NULL;
}

static const char *bulk_linear(const void *context) {
    const BulkLinear *call = context;
    if (!matrix_fits(&call->weight, call->width) || call->weight.rows != call->rows) return BAD_ROW;
    Bulk bulk = {call, NULL, round_up(call->width, GROUP) / GROUP, round_up(call->tokens, BULK_TOKENS) / BULK_TOKENS};
    bulk.panels = STRIP_BYTES / ((bulk.groups + 1) * sizeof(PanelGroup)) + 1;
    bulk.strips = round_up(call->rows, bulk.panels * PANEL) / (bulk.panels * PANEL);
    bulk.tokens = allocate_aligned(bulk.tiles * bulk.groups * sizeof(TokenGroup) + 1);
    if (!bulk.tokens) return OUT_OF_MEMORY;
    const int64_t items = bulk.strips * (round_up(bulk.tiles, BULK_TILES) / BULK_TILES);
    const char *error = parallel_for(call->team, bulk.tiles, 4 * BULK_TOKENS * call->width, round_token_tiles, &bulk);
    if (!error) error = parallel_for(call->team, items, STRIP_BYTES * BULK_TOKENS, bulk_items, &bulk);
    free_aligned(bulk.tokens);
    return error;
}
