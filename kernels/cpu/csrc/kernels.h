// Every kernel. Each isa_*.c defines its primitives, and then includes this. call.h explains the signatures.
#include "unpack.h"
#include "attention.h"
#include "rowwise.h"
#include "logits.h"
#include "product.h"
#include "rounding.h"
#include "linear.h"
#if defined(add_short_products)
#include "linear_int16.h"
#endif
#include "linear_backward.h"
#include "linear_sparse.h"
#include "routing.h"
#include "fitting.h"

#define ENTRY(name, Arguments) {#name, Arguments##_signature, name}
#define ROW_ENTRY(name) {#name, name##_signature, name}
const Kernel KERNELS[] = {
    ENTRY(linear, Linear),
    ENTRY(linears, Linears),
    ENTRY(gated_linear, GatedLinear),
#if defined(add_short_products)
    ENTRY(bulk_linear, BulkLinear),
#endif
    ENTRY(linear_backward, LinearBackward),
    ENTRY(sparse_linear, SparseLinear),
    ENTRY(routed_linear, RoutedLinear),
    ENTRY(top_k, TopK),
    ENTRY(chosen_softmax, ChosenSoftmax),
    ENTRY(weighted_sum, WeightedSum),
    ENTRY(embedding, Embedding),
    ENTRY(attention, Attention),
    ENTRY(store, Store),
    ENTRY(squash, Squash),
    ENTRY(log_sum_exp, LogSumExp),
    ENTRY(fit_scales, FitScales),
    ROW_ENTRY(rms_norm),
    ROW_ENTRY(rms_norm_then_add),
    ROW_ENTRY(add_then_rms_norm),
    ROW_ENTRY(match_magnitude),
    ROW_ENTRY(gaussian_top_k),
    ROW_ENTRY(gelu),
    ROW_ENTRY(silu),
    ROW_ENTRY(add),
    ROW_ENTRY(multiply),
    ROW_ENTRY(multiply_by_row),
    ROW_ENTRY(multiply_by_one),
    ROW_ENTRY(scale),
    ROW_ENTRY(rotate),
    ROW_ENTRY(altup_predict),
    ROW_ENTRY(altup_correct),
    ROW_ENTRY(altup_inject),
    {NULL},
};
