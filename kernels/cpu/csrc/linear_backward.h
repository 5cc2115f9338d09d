// A gradient times a matrix as it is stored, in float32: what a product's backward pass needs.
#pragma once
#include "unpack.h"

#define DEPTH 128  // rows that are unpacked at a time; with CHUNK columns, they stay in L2
#define STRIP (2 * WIDE)
#define BACKWARD_TOKENS 6
#define TOKENS_A_PIECE (64 * BACKWARD_TOKENS)

ARGUMENTS(LinearBackward, Out(float, out, tokens width) In(float, gradient, tokens rows) Weights(weight));

typedef struct {
    float weights[CHUNK / STRIP][DEPTH][STRIP];
    float sums[TOKENS_A_PIECE][CHUNK];
} BackwardScratch;

// Not inlined, so that it has all registers.
NOT_INLINE void backward_tile(float (*gradient)[DEPTH], float (*weights)[STRIP], int depth, float *out) {
#define EACH_CELL UNROLL for (int t = 0; t < BACKWARD_TOKENS; t++) UNROLL for (int v = 0; v < 2; v++)
    wide sums[BACKWARD_TOKENS][2] = {{{0}}};
    for (int r = 0; r < depth; r++)
        EACH_CELL {
            wide values = LOAD(wide, weights[r] + WIDE * v);
            sums[t][v] = wide_multiply_add(values, wide_splat(gradient[t][r]), sums[t][v]);
        }
    EACH_CELL STORE(out + t * CHUNK + WIDE * v, LOAD(wide, out + t * CHUNK + WIDE * v) + sums[t][v]);
#undef EACH_CELL
}

static void backward_piece(const LinearBackward *call, int64_t token, int64_t column, BackwardScratch *scratch) {
    const int64_t tokens = min64(TOKENS_A_PIECE, call->tokens - token);
    const int64_t columns = min64(CHUNK, call->width - column);
    const int64_t strips = round_up(columns, STRIP) / STRIP;
    const Matrix *m = &call->weight;
    float values[CHUNK] = {0}, gradient[BACKWARD_TOKENS][DEPTH];
    memset(scratch->sums, 0, round_up(tokens, BACKWARD_TOKENS) * sizeof *scratch->sums);
    for (int64_t row = 0; row < call->rows; row += DEPTH) {
        const int depth = min64(DEPTH, call->rows - row);
        for (int r = 0; r < depth; r++) {
            const uint8_t *ahead = m->bytes + (row + r + 8) * m->stride + row_offset(m->type, column);
            for (int64_t line = 0; line <= row_offset(m->type, columns); line += 64) __builtin_prefetch(ahead + line);
            dequantize_part(m, row + r, column, columns, values);
            for (int s = 0; s < strips; s++) memcpy(scratch->weights[s][r], values + s * STRIP, STRIP * sizeof *values);
        }
        for (int64_t t = 0; t < tokens; t += BACKWARD_TOKENS) {
            for (int i = 0; i < BACKWARD_TOKENS; i++) {
                const float *own = call->gradient + (token + min64(t + i, tokens - 1)) * call->rows + row;
                memcpy(gradient[i], own, depth * sizeof *own);
                for (int r = 0; r < DEPTH; r += 16) __builtin_prefetch(own + BACKWARD_TOKENS * call->rows + r, 0, 2);
            }
            for (int s = 0; s < strips; s++)
                backward_tile(gradient, scratch->weights[s], depth, scratch->sums[t] + s * STRIP);
        }
    }
    for (int64_t t = 0; t < tokens; t++)
        memcpy(call->out + (token + t) * call->width + column, scratch->sums[t], columns * sizeof(float));
}

static const char *backward_pieces(const void *context, int64_t begin, int64_t end) {
    const LinearBackward *call = context;
    const int64_t chunks = round_up(call->width, CHUNK) / CHUNK;
    BackwardScratch *scratch = allocate_aligned(sizeof *scratch);
    if (!scratch) return OUT_OF_MEMORY;
    for (int64_t i = begin; i < end; i++)
        backward_piece(call, i / chunks * TOKENS_A_PIECE, i % chunks * CHUNK, scratch);
    free_aligned(scratch);
    return NULL;
}

static const char *linear_backward(const void *context) {
    const LinearBackward *call = context;
    if (!matrix_fits(&call->weight, call->width) || call->weight.rows != call->rows) return BAD_ROW;
    const int64_t chunks = round_up(call->width, CHUNK) / CHUNK;
    const int64_t pieces = chunks * (round_up(call->tokens, TOKENS_A_PIECE) / TOKENS_A_PIECE);
    return parallel_for(call->team, pieces, call->rows * CHUNK, backward_pieces, call);
}
