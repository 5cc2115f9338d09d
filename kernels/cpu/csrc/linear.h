// The matrix products that Python calls: one, several of one input, and the two of a gated FFN.
#pragma once

#define MAX_PRODUCTS 4

// Products of one input. They take one turn of the threads, and those of one type share the rounded input.
typedef struct {
    Product each[MAX_PRODUCTS];
    int count;
    void (*activate)(float *out, const float *x, int64_t width);  // if set, the first is the second's gate
} Products;

INLINE int64_t row_steps(const Product *p) { return round_up(p->rows, ROW_STEP) / ROW_STEP; }

static const char *compute_in_turn(const void *context, int64_t begin, int64_t end) {
    const Products *all = context;
    const char *error = NULL;
    for (const Product *p = all->each; !error && end > 0 && p < all->each + all->count; p++) {
        const int64_t steps = row_steps(p);
        if (begin < steps && steps) error = compute_blocks(p, begin > 0 ? begin : 0, min64(end, steps));
        begin -= steps, end -= steps;
    }
    return error;
}

static const char *compute_gated(const void *context, int64_t begin, int64_t end) {
    const Products *all = context;
    const Product *gate = &all->each[0];
    const char *error = compute_blocks(gate, begin, end);
    const int64_t first = begin * ROW_STEP, rows = min64(end * ROW_STEP, gate->rows) - first;
    for (int64_t t = 0, at = first; !error && t < gate->tokens; t++, at += gate->rows)
        all->activate(gate->out + at, gate->out + at, rows);
    return error ? error : compute_blocks(&all->each[1], begin, end);
}

static const char *run_products(Products *all, int threads, int may_round) {
    void *rounded[MAX_PRODUCTS] = {NULL};
    int64_t steps = 0, cost = 0;
    const char *error = NULL;
    for (int i = 0; !error && i < all->count; i++) {
        Product *p = &all->each[i];
        if (!matrix_fits(&p->weight, p->width) || p->weight.rows != p->rows) error = BAD_ROW;
        p->compute = may_round && !is_dense(p->weight.type) ? int8_block : float_block;
        for (int earlier = 0; earlier < i; earlier++)
            if (all->each[earlier].weight.type == p->weight.type) p->rounded = all->each[earlier].rounded;
        if (!error && p->compute == int8_block && !p->rounded) {
            p->rounded = rounded[i] = allocate_aligned((p->tokens * chunks_of(p) + 1) * sizeof(Rounded));
            error = p->rounded ? parallel_for(threads, p->tokens, 4 * p->width, round_tokens, p) : OUT_OF_MEMORY;
        }
        steps += all->activate && i ? 0 : row_steps(p);
        cost += p->rows * p->weight.row_bytes * p->tokens;
    }
    if (!error && steps)
        error = parallel_for(threads, steps, cost / steps, all->activate ? compute_gated : compute_in_turn, all);
    for (int i = 0; i < all->count; i++) free_aligned(rounded[i]);
    return error;
}

#define PRODUCT(out, weight, rows, gate) (Product){out, call->x, gate, weight, call->tokens, call->width, rows}

ARGUMENTS(Linear, Out(float, out, tokens rows) In(float, x, tokens width) Integer(may_round) Weights(weight)
                  Maybe(float, gate, tokens rows));
static const char *linear(const void *context) {
    const Linear *call = context;
    Products one = {{PRODUCT(call->out, call->weight, call->rows, call->gate)}, 1};
    return run_products(&one, call->threads, call->may_round);
}

// out has each product's [tokens, rows] in turn. A matrix may have no rows.
ARGUMENTS(Linears, Out(float, out, outputs) In(float, x, tokens width) Integer(may_round)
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
    return run_products(&all, call->threads, call->may_round);
}

// gate is room to work in.
ARGUMENTS(GatedLinear, Out(float, out, tokens rows) Out(float, gate, tokens rows) In(float, x, tokens width)
                       Integer(may_round) Weights(gate_weight) Weights(up_weight) Integer(is_silu));
static const char *gated_linear(const void *context) {
    const GatedLinear *call = context;
    Products both = {{PRODUCT(call->gate, call->gate_weight, call->rows, NULL),
                      PRODUCT(call->out, call->up_weight, call->rows, call->gate)},
                     2, call->is_silu ? apply_silu : apply_gelu};
    return run_products(&both, call->threads, call->may_round);
}

#undef PRODUCT
