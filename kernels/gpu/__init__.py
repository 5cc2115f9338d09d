"""The Triton kernels, behind the signatures of `reference`. Importing this imports Triton; `cuda` decides when."""

from .paged import attention, store
from .products import dequantize, embedding, linear, sparse_linear
from .rowwise import altup_correct, altup_inject, altup_predict, gaussian_top_k, match_magnitude, rms_norm, rotate

__all__ = [
    "altup_correct",
    "altup_inject",
    "altup_predict",
    "attention",
    "dequantize",
    "embedding",
    "gaussian_top_k",
    "linear",
    "match_magnitude",
    "rms_norm",
    "rotate",
    "sparse_linear",
    "store",
]
