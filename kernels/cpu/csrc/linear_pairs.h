// The int8 product for Arm's matrix instruction, which multiplies eight bytes of two rows by eight of two tokens.
// Its sums are those of linear_int8.h, in the same order.
#pragma once
#include "linear_int8.h"

#define LEAST_PAIRED_TOKENS 8  // fewer do not repay the pairing of the rows

// A chunk of two rows or of two tokens. The last index is the lane that a group has in a Chunk.
typedef struct {
    i32x4 codes[4][8];
    f32x4 scales[2][8], offsets[2][8];  // for the four cells. Offsets are the rows' minimums and the tokens' sums
} Pair;

INLINE void pair_codes(const i32x8 *a, const i32x8 *b, int centre, Pair *out) {
    UNROLL for (int i = 0; i < 8; i += 2) {
        i32x8 v[4] = {a[i], a[i + 1], b[i], b[i + 1]};
        transpose(v);
        UNROLL for (int g = 0; g < 8; g++)
            out->codes[i / 2][g] = half_of((i32x8)((u8x32)v[g % 4] - (uint8_t)centre), g / 4);
    }
}

INLINE void pair_factors(f32x8 a, f32x8 b, int are_rows, f32x4 out[8]) {
    UNROLL for (int g = 0; g < 8; g++)
        out[g] = are_rows ? (f32x4){a[g], b[g], a[g], b[g]} : (f32x4){a[g], a[g], b[g], b[g]};
}

static void pair_tokens(Format f, const Rounded *a, const Rounded *b, Pair *out) {
    pair_codes(a->codes, b->codes, 0, out);
    for (int v = 0; v < 32 / f.group; v++) {
        pair_factors(a->groups[v].scales, b->groups[v].scales, 0, out->scales[v]);
        if (f.has_minimum) pair_factors(a->SUMS(v), b->SUMS(v), 0, out->offsets[v]);
    }
}

static void pair_rows(Format f, const Product *p, int64_t row, int64_t last, int64_t at, Pair *out) {
    Chunk a, b;
    unpack_any(&p->weight, min64(row, last), at, &a);
    unpack_any(&p->weight, min64(row + 1, last), at, &b);
    const float centre = centre_of(f);
    pair_codes(a.codes, b.codes, centre, out);
    for (int v = 0; v < 32 / f.group; v++) {
        pair_factors(a.scales[v], b.scales[v], 1, out->scales[v]);
        pair_factors(a.minimums[v] - a.scales[v] * centre, b.minimums[v] - b.scales[v] * centre, 1, out->offsets[v]);
    }
}

// Four pairs of rows times two pairs of tokens.
INLINE void pairs_tile(int group, int has_minimum, const Pair *w, const Pair *x, f32x4 (*totals)[4][8]) {
#define EACH_CELL UNROLL for (int r = 0; r < 4; r++) UNROLL for (int t = 0; t < 2; t++)
    for (int g = 0; g < 8; g++) {
        UNROLL for (int v = 0; v < 32 / group; v++) {
            i32x4 sums[2][4] = {{{0}}};
            UNROLL for (int i = 2 * v; i < 2 * v + group / 8; i++)
                EACH_CELL sums[t][r] = add_pair_products(sums[t][r], x[t].codes[i][g], w[r].codes[i][g]);
            EACH_CELL {
                f32x4 total = totals[t][r][g];
                f32x4 scales = w[r].scales[v][g] * x[t].scales[v][g];
                if (has_minimum) total = register_multiply_add(w[r].offsets[v][g], x[t].offsets[v][g], total);
                totals[t][r][g] = register_multiply_add(CONVERT(sums[t][r], f32x4), scales, total);
            }
        }
    }
#undef EACH_CELL
}

static void pairs_panel(const Product *p, const Block *block, int64_t row, const Pair *x, int64_t pairs) {
    const Format f = format_of(p->weight.type);
    f32x4 totals[BLOCK_TOKENS / 2][4][8];
    memset(totals, 0, pairs * sizeof *totals);
    for (int64_t at = 0; at < p->width; at += CHUNK) {
        Pair w[4];
        for (int r = 0; r < 4; r++) pair_rows(f, p, row + 2 * r, block->end - 1, at, w + r);
        for (int64_t t = 0; t < pairs; t += 2, x += 2) {
#define TILE(group, has_minimum) pairs_tile(group, has_minimum, w, x, totals + t)
            if (f.group == 32) {
                if (f.has_minimum) TILE(32, 1);
                else TILE(32, 0);
            } else {
                if (f.has_minimum) TILE(16, 1);
                else TILE(16, 0);
            }
#undef TILE
        }
    }
    for (int64_t t = 0; t < block->tokens; t += 2) {
        for (int r = 0; r < 8; r += 2) {
            const f32x4 *lane = totals[t / 2][r / 2];
            f32x4 dots = ((lane[0] + lane[4]) + (lane[2] + lane[6])) + ((lane[1] + lane[5]) + (lane[3] + lane[7]));
            UNROLL for (int cell = 0; cell < 4; cell++)
                if (t + cell / 2 < block->tokens && row + r + cell % 2 < block->end)
                    write_cell(p, block->token + t + cell / 2, row + r + cell % 2, dots[cell]);
        }
    }
}

static const char *pairs_block(const Product *p, const Block *block) {
    if (block->open || block->tokens < LEAST_PAIRED_TOKENS) return int8_block(p, block);
    const int64_t pairs = round_up(block->tokens, 4) / 2;
    const int64_t last = block->tokens - 1;
    Pair *paired = allocate_aligned((chunks_of(p) * pairs + 1) * sizeof(Pair));
    if (!paired) return OUT_OF_MEMORY;
    for (int64_t chunk = 0; chunk < chunks_of(p); chunk++) {
        const Rounded *x = rounded_block(p, block->token) + chunk * block->tokens;
        for (int64_t i = 0; i < pairs; i++)
            pair_tokens(format_of(p->weight.type), x + min64(2 * i, last), x + min64(2 * i + 1, last),
                        paired + chunk * pairs + i);
    }
    for (int64_t row = block->begin; row < block->end; row += 8) pairs_panel(p, block, row, paired, pairs);
    free_aligned(paired);
    return NULL;
}
