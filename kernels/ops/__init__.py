"""The operations, each defined in plain torch. Activations are float32, since Gemma's overflow float16."""

from .attention import attention, edited_attention, masked_attention, store
from .fitting import fit_scales
from .fused import (
    activated_linear,
    add_then_rms_norm,
    gated,
    gated_linear,
    linears,
    rms_norm_then_add,
    separate_linears,
)
from .products import bulk_linear, dequantize, embedding, linear, linear_backward, sparse_linear, training_linear
from .routing import chosen_softmax, routed_linear, top_k, weighted_sum
from .rowwise import (
    add,
    altup_correct,
    altup_inject,
    altup_predict,
    gaussian_top_k,
    gelu,
    log_sum_exp,
    match_magnitude,
    multiply,
    rms_norm,
    rotate,
    silu,
    tanh,
)

__all__ = [
    "activated_linear",
    "add",
    "add_then_rms_norm",
    "altup_correct",
    "altup_inject",
    "altup_predict",
    "attention",
    "bulk_linear",
    "chosen_softmax",
    "dequantize",
    "edited_attention",
    "embedding",
    "fit_scales",
    "gated",
    "gated_linear",
    "gaussian_top_k",
    "gelu",
    "linear",
    "linear_backward",
    "linears",
    "log_sum_exp",
    "masked_attention",
    "match_magnitude",
    "multiply",
    "rms_norm",
    "rms_norm_then_add",
    "rotate",
    "routed_linear",
    "separate_linears",
    "silu",
    "sparse_linear",
    "store",
    "tanh",
    "top_k",
    "training_linear",
    "weighted_sum",
]
