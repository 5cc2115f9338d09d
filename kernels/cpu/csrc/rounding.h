// Rounds activations to int8, with one scale for every 32, in the layout of a weight's Chunk.
#pragma once
#include "chunk.h"
#include "formats.h"
#include "product.h"

// The code that counts as zero in the integer sums. Centred sums stay small enough for AVX2's 16 bits.
INLINE int centre_of(Format f) {
    return f.bits == 8                    ? BYTE_CENTRE
           : f.bits <= 4 && f.has_minimum ? 0
                                          : 1 << (f.bits - 1);
}

// CHUNK activations of one token. They are stored as [blocks of tokens, chunks, tokens].
typedef struct {
    i32x8 codes[8];
    struct {
        f32x8 scales;
        union {
            i32x8 start;  // what the integer sums start from: minus the centre times the codes
            f32x8 sums;   // minus each group's sum, for the minimums
        };
    } groups[2];
} Rounded;

// The sums of groups[v] are kept in the other entry's union. No type needs more than two vectors of starts and sums
// together, so they never collide.
#define SUMS(v) groups[1 - (v)].sums

INLINE int64_t chunks_of(const Product *p) { return round_up(p->width, CHUNK) / CHUNK; }
INLINE Rounded *rounded_block(const Product *p, int64_t token) { return (Rounded *)p->rounded + token * chunks_of(p); }

// Tries 127, 125, 123 and 121 as the code of the largest of 32 values, and returns the one with the least rounding
// error over all 32. `inverse` is one over that largest value.
INLINE float best_top_code(const float *values, float inverse) {
    float best = 127, least = INFINITY;
    UNROLL for (int top = 127; top >= 121; top -= 2) {
        f32x8 squares = {0};
        UNROLL for (int i = 0; i < 32; i += 8) {
            f32x8 exact = LOAD(f32x8, values + i) * (top * inverse);
            f32x8 miss = exact - ((exact + ROUNDER) - ROUNDER);
            squares = multiply_add(miss, miss, squares);
        }
        float error = sum_lanes(squares) * (1.0f / (top * top));
        best = error < least ? top : best;
        least = error < least ? error : least;
    }
    return best;
}

// Rounds 32 values and returns their scale.
INLINE float round_group(int type, const float *values, uint8_t *codes) {
    // Compared as integers, NaN is the largest magnitude, so it reaches the result.
    int32_t peak = 0;
    for (int i = 0; i < 32; i++) {
        int32_t magnitude = LOAD(int32_t, values + i) & 0x7fffffff;
        peak = magnitude > peak ? magnitude : peak;
    }
    // The search pays only for Q8_0. With any other type, the weights' own error is the larger one.
    float largest = LOAD(float, &peak);
    float top = type == Q8_0 && largest > 1e-30f ? best_top_code(values, 1 / largest) : 127;
    float inverse = largest > 1e-30f ? top / largest : 0;
    i32x8 whole[4];
    UNROLL for (int i = 0; i < 4; i++) whole[i] = nearest(LOAD(f32x8, values + 8 * i) * inverse);
    STORE(codes, to_bytes(whole));
    return largest / top;
}

// The sum of each group of codes, times a code.
INLINE i32x8 times_constant(Format f, const i32x8 *codes, uint32_t constant) {
    i32x8 sums = {0};
    for (int i = 0; i < f.group / 4; i++)
        sums = add_products(sums, (i32x8)((u32x8){0} + constant * 0x01010101u), codes[i], f.bits);
    return sums;
}

static const char *round_tokens(const void *context, int64_t begin, int64_t end) {
    const Product *p = context;
    const Format f = format_of(p->weight.type);
    for (int64_t t = begin; t < end; t++) {
        int64_t first = t - t % BLOCK_TOKENS;
        int64_t tokens = min64(BLOCK_TOKENS, p->tokens - first);
        Rounded *x = rounded_block(p, first) + (t - first);
        for (int64_t at = 0; at < p->width; at += CHUNK, x += tokens) {
            uint8_t codes[CHUNK];
            float scales[16];
            for (int i = 0; i < CHUNK; i += 32) {
                static const float padding[32];
                const float *values = at + i < p->width ? p->x + t * p->width + at + i : padding;
                float scale = round_group(p->weight.type, values, codes + i);
                scales[i / f.group] = scales[(i + 16) / f.group] = scale;
            }
            for (int part = 0; part < 2; part++)
                load_by_lanes(codes + part_offset(f.group, part), f.group, x->codes + 4 * part);
            for (int v = 0; v < 32 / f.group; v++) {
                x->groups[v].scales = LOAD(f32x8, scales + 8 * v);
                if (centre_of(f))
                    x->groups[v].start = (i32x8)-(Sums)times_constant(f, x->codes + 4 * v, centre_of(f));
                if (f.has_minimum)
                    x->SUMS(v) = -x->groups[v].scales *
                                 to_floats(finish_products(times_constant(f, x->codes + 4 * v, 1), f.bits));
            }
        }
    }
    return NULL;
}
