// Every kernel, compiled once by each isa_*.c after its primitives. call.h explains the signatures.
#include "call.h"
#include "wide.h"
#include "formats.h"
#include "attention.h"
#include "product.h"
#include "rounding.h"
#include "linear_float.h"
#include "linear_int8.h"
#include "linear_sparse.h"
#include "rowwise.h"
#include "fitting.h"

const Kernel KERNELS[] = {
    {"linear_int8", PRODUCT_SIGNATURE, linear_int8},
    {"linear_float", PRODUCT_SIGNATURE, linear_float},
    {"linear_sparse", SPARSE_SIGNATURE, linear_sparse},
    {"embedding", EMBEDDING_SIGNATURE, embedding},
    {"attention", ATTENTION_SIGNATURE, attention},
    {"store", STORE_SIGNATURE, store},
    {"rms_norm", "F:td f:td f?d #", rms_norm},
    {"match_magnitude", "F:td f:td f:td", match_magnitude},
    {"gaussian_top_k", "F:td f:td #", gaussian_top_k},
    {"log_sum_exp", "F:t f:td", log_sum_exp},
    {"gelu", "F:td f:td", gelu},
    {"silu", "F:td f:td", silu},
    {"tanh", "F:td f:td #", squash},
    {"add", "F:td f:td f:td", add},
    {"multiply", "F:td f:td f:td", multiply},
    {"multiply_by_row", "F:td f:td f:d", multiply_by_row},
    {"scale", "F:td f:td #", scale},
    {"rotate", "F:thpd f:thpd f:td f:td", rotate},
    {"altup_predict", "F:ntd f:ntd f:tnn", altup_predict},
    {"altup_correct", "F:ntd f:ntd f:td f:tn #", altup_correct},
    {"altup_inject", "F:ntd f:ntd f:td", altup_inject},
    {"fit_scales", FIT_SIGNATURE, fit_scales},
    {NULL},
};
