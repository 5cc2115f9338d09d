// Products of many tokens in 16-bit integers, which x86 multiplies twice as fast as floats.
//
// A run of values is scaled to the length LENGTH. So no value leaves int16, and no dot product leaves int32.
#pragma once

#define RUN 256
#define LENGTH 32000.0f
#define PANEL (2 * WIDE)          // rows of a tile
#define BULK_TOKENS 6             // tokens of a tile
#define BULK_TILES 128            // that one rounding of the weights serves
#define STRIP_BYTES (224 * 1024)  // of rounded weights, kept in L2 while the tokens pass over them

VECTOR(wide_i32, int32_t, WIDE);

// A word holds two neighbouring values.
typedef struct { int32_t pairs[BULK_TOKENS][RUN / 2]; float steps[16]; } TokenRun;
typedef struct { int32_t pairs[RUN / 2][PANEL]; float steps[PANEL]; } PanelRun;

ARGUMENTS(BulkLinear, Out(float, out, tokens rows) In(float, x, tokens width) Weights(weight));

typedef struct {
    const BulkLinear *call;
    TokenRun *tokens;  // [tiles, runs]
    int64_t runs, tiles, panels, strips;  // panels: of one strip
} Bulk;

INLINE int64_t pairs_in_run(int64_t n) { return round_up(min64(n, RUN), 8) / 2; }  // zeros fill up

// Rounds the first min(n, RUN) values. Returns their step.
INLINE float round_run(const float *x, int64_t n, int32_t pairs[RUN / 2]) {
    n = min64(n, RUN);
    const float step = (sqrtf(moment(x, n, 0, 2) * n) + 1e-17f) / LENGTH, factor = 1 / step;
    for (int64_t i = 0; i < n; i += 8) STORE(pairs + i / 2, CONVERT(nearest(load_some(x + i, n - i) * factor), u16x8));
    return step;
}

static const char *round_token_tiles(const void *context, int64_t begin, int64_t end) {
    const Bulk *bulk = context;
    const BulkLinear *call = bulk->call;
    for (int64_t t = begin * BULK_TOKENS; t < end * BULK_TOKENS; t++) {
        const float *x = call->x + min64(t, call->tokens - 1) * call->width;
        TokenRun *run = bulk->tokens + t / BULK_TOKENS * bulk->runs;
        for (int64_t at = 0; at < call->width; at += RUN, run++)
            run->steps[t % BULK_TOKENS] = round_run(x + at, call->width - at, run->pairs[t % BULK_TOKENS]);
    }
    return NULL;
}

static void round_panel(const BulkLinear *call, int64_t first, PanelRun *run) {
    for (int64_t at = 0; at < call->width; at += RUN, run++) {
        const int64_t n = min64(call->width - at, RUN);
        int32_t pairs[PANEL][RUN / 2];
        for (int r = 0; r < PANEL; r++) {
            float values[RUN];
            dequantize_part(&call->weight, min64(first + r, call->rows - 1), at, n, values);
            run->steps[r] = round_run(values, n, pairs[r]);
        }
        for (int64_t i = 0; i < pairs_in_run(n); i += 4) {
            for (int r = 0; r < PANEL; r += 8) {
                i32x8 turned[4];
                load_by_lanes((const uint8_t *)(pairs[r] + i), sizeof *pairs, turned);
                UNROLL for (int j = 0; j < 4; j++) STORE(run->pairs[i + j] + r, turned[j]);
            }
        }
    }
}

NOT_INLINE void bulk_tile(const TokenRun *x, const PanelRun *w, int64_t width, wide totals[BULK_TOKENS][2]) {
#define EACH_CELL UNROLL for (int t = 0; t < BULK_TOKENS; t++) UNROLL for (int v = 0; v < 2; v++)
    EACH_CELL totals[t][v] = wide_splat(0);
    for (; width > 0; width -= RUN, x++, w++) {
        wide_i32 sums[BULK_TOKENS][2] = {{{0}}};
        for (int64_t at = 0, count = pairs_in_run(width); at < count; at += 4) {
            UNROLL for (int i = 0; i < 4; i++) {
                const wide_i32 rows[2] = {LOAD(wide_i32, w->pairs[at + i]), LOAD(wide_i32, w->pairs[at + i] + WIDE)};
                EACH_CELL sums[t][v] = SETTLED((wide_i32)add_short_products(sums[t][v], rows[v], x->pairs[t][at + i]));
            }
        }
        EACH_CELL totals[t][v] += CONVERT(sums[t][v], wide) * (LOAD(wide, w->steps + v * WIDE) * x->steps[t]);
    }
#undef EACH_CELL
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
    PanelRun *strip = allocate_aligned(bulk->panels * bulk->runs * sizeof *strip + 1);
    if (!strip) return OUT_OF_MEMORY;
    for (int64_t item = begin; item < end; item++) {
        const int64_t first_row = item % bulk->strips * bulk->panels * PANEL, first = item / bulk->strips * BULK_TILES;
        const int64_t panels = min64(bulk->panels, round_up(call->rows - first_row, PANEL) / PANEL);
        for (int64_t p = 0; p < panels; p++) round_panel(call, first_row + p * PANEL, strip + p * bulk->runs);
        for (int64_t tile = first; tile < min64(first + BULK_TILES, bulk->tiles); tile++) {
            for (int64_t p = 0, row = first_row; p < panels; p++, row += PANEL) {
                wide totals[BULK_TOKENS][2];
                bulk_tile(bulk->tokens + tile * bulk->runs, strip + p * bulk->runs, call->width, totals);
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
    Bulk bulk = {call, NULL, round_up(call->width, RUN) / RUN, round_up(call->tokens, BULK_TOKENS) / BULK_TOKENS};
    bulk.panels = STRIP_BYTES / ((bulk.runs + 1) * sizeof(PanelRun)) + 1;
    bulk.strips = round_up(call->rows, bulk.panels * PANEL) / (bulk.panels * PANEL);
    if (!(bulk.tokens = allocate_aligned(bulk.tiles * bulk.runs * sizeof(TokenRun) + 1))) return OUT_OF_MEMORY;
    const int64_t items = bulk.strips * (round_up(bulk.tiles, BULK_TILES) / BULK_TILES);
    const char *error = parallel_for(call->team, bulk.tiles, 4 * BULK_TOKENS * call->width, round_token_tiles, &bulk);
    if (!error) error = parallel_for(call->team, items, STRIP_BYTES * BULK_TOKENS, bulk_items, &bulk);
    free_aligned(bulk.tokens);
    return error;
}
