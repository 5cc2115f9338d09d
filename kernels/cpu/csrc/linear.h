// The matrix products that Python calls: one, several of one input, and the two of a gated FFN.
#pragma once
#include "linear_float.h"
#include "linear_int8.h"
#if defined(add_pair_products)
#include "linear_pairs.h"
#endif
#include "rowwise.h"

#define MAX_PRODUCTS 4
enum { EXACT, TO_INT8, TO_BF16 };  // the rounding of x that a caller allows

// Products of one input. They run in one `parallel_for`, and those of one type share the rounded input.
typedef struct {
    Product each[MAX_PRODUCTS];
    int count;
    void (*activate)(float *out, const float *x, int64_t width);  // if set, the first is the second's gate
} Products;

INLINE int64_t row_steps(const Product *p) { return round_up(p->rows, ROW_STEP) / ROW_STEP; }

// The items are the first product's row steps, then the second's, and so on.
static const char *compute_in_turn(const void *context, int64_t begin, int64_t end) {
    const Products *all = context;
    const char *error = NULL;
    for (const Product *p = all->each; !error && end > 0 && p < all->each + all->count; p++) {
        const int64_t steps = row_steps(p);
        if (begin < steps && steps) error = compute_blocks(p, begin > 0 ? begin : 0, min64(end, steps));
        begin -= steps;
        end -= steps;
    }
    return error;
}

static const char *compute_gated(const void *context, int64_t begin, int64_t end) {
    const Products *all = context;
    const Product *gate = &all->each[0];
    const char *error = compute_blocks(gate, begin, end);
    const int64_t first = begin * ROW_STEP;
    const int64_t rows = min64(end * ROW_STEP, gate->rows) - first;
    for (int64_t t = 0, at = first; !error && t < gate->tokens; t++, at += gate->rows)
        all->activate(gate->out + at, gate->out + at, rows);
    return error ? error : compute_blocks(&all->each[1], begin, end);
}

// How a product is computed. If x is rounded first, `round` does that, and writes `token_bytes` for each token.
typedef struct {
    const char *(*compute)(const Product *, const Block *);
    Work round;
    int64_t token_bytes;
} Method;

static Method method_for(const Product *p, int rounding) {
    if (MULTIPLIES_BF16 && rounding == TO_BF16 && p->weight.type == BF16 && p->width % 2 == 0)
        return (Method){bf16_block, round_to_bf16, 2 * p->width};
    if (rounding != TO_INT8 || is_dense(p->weight.type)) return (Method){float_block};
#if defined(add_pair_products)
    return (Method){pairs_block, round_tokens, chunks_of(p) * sizeof(Rounded)};
#else
    return (Method){int8_block, round_tokens, chunks_of(p) * sizeof(Rounded)};
#endif
}

static const char *run_products(Products *all, const Team *team, int rounding) {
    void *rounded[MAX_PRODUCTS] = {NULL};
    int64_t steps = 0, cost = 0;
    const char *error = NULL;
    for (int i = 0; !error && i < all->count; i++) {
        Product *p = &all->each[i];
        if (!matrix_fits(&p->weight, p->width) || p->weight.rows != p->rows) error = BAD_ROW;
        const Method method = method_for(p, rounding);
        p->compute = method.compute;
        for (int earlier = 0; earlier < i; earlier++)
            if (all->each[earlier].weight.type == p->weight.type) p->rounded = all->each[earlier].rounded;
        if (!error && method.round && !p->rounded) {
            p->rounded = rounded[i] = allocate_aligned(p->tokens * method.token_bytes + 1);
            if (p->rounded) error = parallel_for(team, p->tokens, 4 * p->width, method.round, p);
            else error = OUT_OF_MEMORY;
        }
        if (i == 0 || !all->activate) steps += row_steps(p);  // a gated pair shares its steps
        cost += p->rows * p->weight.row_bytes * p->tokens;
    }
    if (!error && steps)
        error = parallel_for(team, steps, cost / steps, all->activate ? compute_gated : compute_in_turn, all);
    for (int i = 0; i < all->count; i++) free_aligned(rounded[i]);
    return error;
}

#define PRODUCT(out, weight, rows, gate) (Product){out, call->x, gate, weight, call->tokens, call->width, rows}

ARGUMENTS(Linear, Out(float, out, tokens rows) In(float, x, tokens width) Integer(rounding) Weights(weight)
                  Maybe(float, gate, tokens rows));
static const char *linear(const void *context) {
    const Linear *call = context;
    Products one = {{PRODUCT(call->out, call->weight, call->rows, call->gate)}, 1};
    return run_products(&one, call->team, call->rounding);
}

// out has each product's [tokens, rows] in turn. A matrix may have no rows.
ARGUMENTS(Linears, Out(float, out, outputs) In(float, x, tokens width) Integer(rounding)
                   Weights(first) Weights(second) Weights(third) Weights(fourth));
static const char *linears(const void *context) {
    const Linears *call = context;
    const Matrix weights[MAX_PRODUCTS] = {call->first, call->second, call->third, call->fourth};
    Products all = {.count = 0};
    int64_t outputs = 0;
    for (const Matrix *weight = weights; weight < weights + MAX_PRODUCTS; weight++) {
        if (weight->rows * call->tokens > call->outputs - outputs) return "the output is too small";
        if (weight->rows) all.each[all.count++] = PRODUCT(call->out + outputs, *weight, weight->rows, NULL);
        outputs += weight->rows * call->tokens;
    }
    return run_products(&all, call->team, call->rounding);
}

// `gate` is scratch memory.
ARGUMENTS(GatedLinear, Out(float, out, tokens rows) Out(float, gate, tokens rows) In(float, x, tokens width)
                       Integer(rounding) Weights(gate_weight) Weights(up_weight) Integer(is_silu));
static const char *gated_linear(const void *context) {
    const GatedLinear *call = context;
    Products both = {{PRODUCT(call->gate, call->gate_weight, call->rows, NULL),
                      PRODUCT(call->out, call->up_weight, call->rows, call->gate)},
                     2, call->is_silu ? apply_silu : apply_gelu};
    return run_products(&both, call->team, call->rounding);
}

#undef PRODUCT
