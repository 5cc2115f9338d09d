// Products in float32, and rows of a table.
//
// Here and in linear_int8.h, each result is summed in one fixed order. So a token's result is the same to the last
// bit whatever else is in its batch, and batching, prefix reuse and drafts never change the generated text.
#pragma once

#define TILE_ROWS 4
#define TILE_TOKENS 3
#define CACHED_BYTES (192 * 1024)  // of weights, kept in L2 while all tokens pass over them
#define MAX_CACHED_ROWS 64

// out [tokens, rows] = x [tokens, width] times weight [rows, row_bytes], times gate [tokens, rows] if there is one.
typedef struct {
    float *out;
    const float *x, *gate;
    const uint8_t *weight;
    int type;
    int64_t tokens, width, rows, row_bytes;
} Product;

#define PRODUCT_SIGNATURE "F:tn f:tk b:nr # f?tn"
INLINE Product product_of(const Call *call) {
    return (Product){call->data[0], call->data[1], call->data[4], call->data[2], (int)call->number[3],
                     SIZE('t'),     SIZE('k'),     SIZE('n'),     SIZE('r')};
}

INLINE float gate_of(const Product *p, int64_t token, int64_t row) {
    return p->gate ? p->gate[token * p->rows + row] : 1;
}

// The first row from `row` on whose gate is open for any token.
INLINE int64_t next_open_row(const Product *p, int64_t row, int64_t end) {
    for (; row < end; row++)
        for (int64_t t = 0; t < p->tokens; t++)
            if (gate_of(p, t, row) != 0) return row;
    return end;
}

INLINE void zero_gated_rows(const Product *p, int64_t begin, int64_t end) {
    for (int64_t t = 0; p->gate && t < p->tokens; t++) memset(p->out + t * p->rows + begin, 0, (end - begin) * 4);
}

// The rows numbered rows[0..TILE_ROWS), whose values are at w[...], times `tokens` tokens.
INLINE void float_tile(int type, int tokens, const Product *p, int64_t token, const int64_t *rows,
                       const uint8_t *const *w) {
    const float *x = p->x + token * p->width;
    f32x8 sums[TILE_ROWS][TILE_TOKENS] = {{{0}}};
#define EACH_CELL UNROLL for (int r = 0; r < TILE_ROWS; r++) UNROLL for (int t = 0; t < tokens; t++)
#define ACCUMULATE(n) \
    EACH_CELL sums[r][t] = multiply_add(load_some_dense(type, w[r], at, n), load_some(x + t * p->width + at, n), sums[r][t])
    int64_t at = 0;
    for (; at + 8 <= p->width; at += 8) {
        if (tokens < TILE_TOKENS && at % 16 == 0)
            UNROLL for (int r = 0; r < TILE_ROWS; r++)
                __builtin_prefetch(w[r] + TILE_ROWS * p->row_bytes + at * format_of(type).block_bytes);
        ACCUMULATE(8);
    }
    if (at < p->width) ACCUMULATE(p->width - at);
    EACH_CELL p->out[(token + t) * p->rows + rows[r]] = sum_lanes(sums[r][t]) * gate_of(p, token + t, rows[r]);
#undef ACCUMULATE
#undef EACH_CELL
}

INLINE void float_tiles(int type, const Product *p, int count, const int64_t *rows, const uint8_t *const *w) {
    for (int64_t token = 0; token < p->tokens; token += TILE_TOKENS) {
        for (int r = 0; r < count; r += TILE_ROWS) {
            if (p->tokens - token == 1) float_tile(type, 1, p, token, rows + r, w + r);
            else if (p->tokens - token == 2) float_tile(type, 2, p, token, rows + r, w + r);
            else float_tile(type, TILE_TOKENS, p, token, rows + r, w + r);
        }
    }
}

static const char *float_rows(const void *context, int64_t begin, int64_t end) {
    const Product *p = context;
    begin *= TILE_ROWS, end = min64(end * TILE_ROWS, p->rows);
    int type = is_dense(p->type) ? p->type : F32;
    int64_t bytes = p->width * format_of(type).block_bytes + 1;
    int64_t at_once = min64(round_up(CACHED_BYTES / bytes + 1, TILE_ROWS), p->tokens > TILE_TOKENS ? MAX_CACHED_ROWS : TILE_ROWS);
    float *unpacked = is_dense(p->type) ? NULL : malloc(at_once * bytes);
    if (!is_dense(p->type) && !unpacked) return OUT_OF_MEMORY;
    zero_gated_rows(p, begin, end);
    for (int64_t row = next_open_row(p, begin, end); row < end;) {
        int64_t rows[MAX_CACHED_ROWS];
        const uint8_t *w[MAX_CACHED_ROWS];
        int count = 0;
        for (; count < at_once && row < end; count++, row = next_open_row(p, row + 1, end)) {
            rows[count] = row, w[count] = p->weight + row * p->row_bytes;
            if (!unpacked) continue;
            dequantize_row(p->type, w[count], p->width, unpacked + count * p->width);
            w[count] = (const uint8_t *)(unpacked + count * p->width);
        }
        for (; count % TILE_ROWS; count++) rows[count] = rows[count - 1], w[count] = w[count - 1];
#define WITH_TYPE(T) float_tiles(T, p, count, rows, w)
        SPECIALIZE(DENSE_TYPES, type)
#undef WITH_TYPE
    }
    free(unpacked);
    return NULL;
}

static const char *linear_float(const Call *call) {
    Product p = product_of(call);
    if (!row_fits(p.type, p.width, p.row_bytes)) return BAD_ROW;
    int64_t tiles = p.tokens ? round_up(p.rows, TILE_ROWS) / TILE_ROWS : 0;
    return parallel_for(call->threads, tiles, TILE_ROWS * p.row_bytes * p.tokens, float_rows, &p);
}

#define EMBEDDING_SIGNATURE "F:tk l:t b:nr #"
static const char *embedding_rows(const void *context, int64_t begin, int64_t end) {
    const Call *call = context;
    for (int64_t t = begin; t < end; t++) {
        int64_t id = ((const int64_t *)call->data[1])[t];
        if (id < 0 || id >= SIZE('n')) return "an id is outside the table";
        const uint8_t *row = (const uint8_t *)call->data[2] + id * SIZE('r');
        dequantize_row((int)call->number[3], row, SIZE('k'), (float *)call->data[0] + t * SIZE('k'));
    }
    return NULL;
}

static const char *embedding(const Call *call) {
    if (!row_fits((int)call->number[3], SIZE('k'), SIZE('r'))) return BAD_ROW;
    return parallel_for(call->threads, SIZE('t'), SIZE('k'), embedding_rows, call);
}
