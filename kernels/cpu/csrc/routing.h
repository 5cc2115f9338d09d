// A mixture of experts. ops/routing.py defines these.
#pragma once
#include "linear.h"

static const char NO_SUCH_EXPERT[] = "a chosen expert does not exist";

ARGUMENTS(TopK, Out(int32_t, out, tokens choices) In(float, scores, tokens experts));
static const char *top_k(const void *context) {
    const TopK *call = context;
    if (call->choices > call->experts) return "there are fewer experts than choices";
    for (int64_t t = 0; t < call->tokens; t++) {
        const float *scores = call->scores + t * call->experts;
        int32_t *best = call->out + t * call->choices;
        for (int64_t e = 0; e < call->experts; e++) {  // an insertion sort that keeps only the best
            int64_t place = min64(e, call->choices);
            for (; place > 0 && scores[e] > scores[best[place - 1]]; place--)
                if (place < call->choices) best[place] = best[place - 1];
            if (place < call->choices) best[place] = e;
        }
    }
    return NULL;
}

ARGUMENTS(ChosenSoftmax, Out(float, out, tokens choices) In(float, scores, tokens experts)
                         In(int32_t, chosen, tokens choices) Maybe(float, scales, experts) Integer(among_all));
static const char *chosen_softmax(const void *context) {
    const ChosenSoftmax *call = context;
    const int64_t count = call->among_all ? call->experts : call->choices;
    for (int64_t t = 0; t < call->tokens; t++) {
        const float *scores = call->scores + t * call->experts;
        const int32_t *chosen = call->chosen + t * call->choices;
        for (int64_t i = 0; i < call->choices; i++)
            if (chosen[i] < 0 || chosen[i] >= call->experts) return NO_SUCH_EXPERT;
        float peak = -INFINITY, total = 0;
        for (int64_t i = 0; i < count; i++) peak = fmaxf(peak, scores[call->among_all ? i : chosen[i]]);
        for (int64_t i = 0; i < count; i++) total += expf(scores[call->among_all ? i : chosen[i]] - peak);
        for (int64_t i = 0; i < call->choices; i++)
            call->out[t * call->choices + i] =
                expf(scores[chosen[i]] - peak) / total * (call->scales ? call->scales[chosen[i]] : 1);
    }
    return NULL;
}

ARGUMENTS(WeightedSum, Out(float, out, tokens width) In(float, x, tokens choices width)
                       In(float, shares, tokens choices));
static const char *weighted_rows(const void *context, int64_t begin, int64_t end) {
    const WeightedSum *call = context;
    for (int64_t t = begin, width = call->width; t < end; t++)
        for (int64_t i = 0; i < width; i += 8) {
            f32x8 sum = {0};
            for (int64_t at = t * call->choices; at < (t + 1) * call->choices; at++)
                sum += call->shares[at] * load_some(call->x + at * width + i, width - i);
            store_some(call->out + t * width + i, sum, width - i);
        }
    return NULL;
}
static const char *weighted_sum(const void *context) {
    const WeightedSum *call = context;
    return parallel_for(call->team, call->tokens, 4 * call->choices * call->width, weighted_rows, call);
}

ARGUMENTS(RoutedLinear, Out(float, out, tokens choices rows) In(float, x, tokens inputs width) Integer(rounding)
                        Weights(weight) In(int32_t, chosen, tokens choices) Integer(part) Integer(parts));

// The choices of all tokens, sorted by expert and cut into groups of one expert. Threads take slices of a group's rows.
typedef struct {
    const RoutedLinear *call;
    int64_t *order;   // [tokens * choices]: indices into `chosen`
    int64_t *starts;  // [groups + 1]: where each group starts in `order`
    int64_t slices;   // of each group
} Routes;

// Slices [begin, end) of one group, as a product of its own.
static const char *compute_group(const Routes *routes, int64_t group, int64_t begin, int64_t end) {
    const RoutedLinear *call = routes->call;
    const int64_t *pairs = routes->order + routes->starts[group];
    const int64_t count = routes->starts[group + 1] - routes->starts[group];
    const int64_t steps = round_up(call->rows, ROW_STEP) / ROW_STEP;
    const int64_t first = steps * begin / routes->slices * ROW_STEP;
    const int64_t rows = min64(steps * end / routes->slices * ROW_STEP, call->rows) - first;
    Product p = {.weight = call->weight, .tokens = count, .width = call->width, .rows = rows};
    const int64_t matrix = call->chosen[pairs[0]] * call->parts + call->part;
    p.weight.bytes += (matrix * call->rows + first) * p.weight.stride;
    p.weight.rows = rows;
    const Method method = method_for(&p, call->rounding);
    const int64_t rounded_bytes = round_up(count * method.token_bytes, 64);
    // One allocation holds the rounded inputs, the gathered inputs and the outputs.
    p.rounded = allocate_aligned(rounded_bytes + count * (p.width + rows) * sizeof(float));
    if (!p.rounded) return OUT_OF_MEMORY;
    float *x = (float *)((char *)p.rounded + rounded_bytes);
    p.x = x;
    p.out = x + count * p.width;
    p.compute = method.compute;
    for (int64_t i = 0; i < count; i++)
        memcpy(x + i * p.width, call->x + pairs[i] / (call->choices / call->inputs) * p.width, p.width * sizeof *x);
    if (method.round) method.round(&p, 0, count);
    const char *error = compute_blocks(&p, 0, row_steps(&p));
    for (int64_t i = 0; i < count; i++)
        memcpy(call->out + pairs[i] * call->rows + first, p.out + i * rows, rows * sizeof *x);
    free_aligned(p.rounded);
    return error;
}

static const char *compute_routes(const void *context, int64_t begin, int64_t end) {
    const Routes *routes = context;
    const char *error = NULL;
    const int64_t slices = routes->slices;
    for (int64_t group = begin / slices; !error && group * slices < end; group++) {
        const int64_t first = group * slices;
        error = compute_group(routes, group, begin > first ? begin - first : 0, min64(end - first, slices));
    }
    return error;
}

static const char *routed_linear(const void *context) {
    const RoutedLinear *call = context;
    const int64_t pairs = call->tokens * call->choices;
    if (!pairs || !call->rows) return NULL;
    if (!matrix_fits(&call->weight, call->width)) return BAD_ROW;
    if (call->inputs != 1 && call->inputs != call->choices) return "a token needs one input, or one for each choice";
    if (call->part < 0 || call->part >= call->parts) return "there is no such part";
    const int64_t experts = call->weight.rows / call->rows / call->parts;
    for (int64_t i = 0; i < pairs; i++)
        if (call->chosen[i] < 0 || call->chosen[i] >= experts) return NO_SUCH_EXPERT;

    // A counting sort by expert. One allocation holds `places`, `order` and `starts`.
    int64_t *places = calloc((experts + 1) + pairs + (pairs + 1), sizeof *places);
    int64_t groups = 0;
    if (!places) return OUT_OF_MEMORY;
    Routes routes = {call, places + experts + 1, places + experts + 1 + pairs};
    for (int64_t i = 0; i < pairs; i++) places[call->chosen[i] + 1]++;
    for (int64_t e = 0; e < experts; e++) {
        places[e + 1] += places[e];
        for (int64_t at = places[e]; at < places[e + 1]; at += BLOCK_TOKENS) routes.starts[groups++] = at;
    }
    routes.starts[groups] = pairs;
    for (int64_t i = 0; i < pairs; i++) routes.order[places[call->chosen[i]]++] = i;
    // Each slice rounds its group's input again, so there are only enough for all threads to end together.
    routes.slices = min64(16 * call->team->threads / groups + 1, round_up(call->rows, ROW_STEP) / ROW_STEP);
    const int64_t items = groups * routes.slices;
    const int64_t cost = pairs * call->rows * call->weight.row_bytes / items;
    const char *error = parallel_for(call->team, items, cost, compute_routes, &routes);
    free(places);
    return error;
}
