"""Tensor functions. Each runs C or Triton where it can, and its definition in `reference` elsewhere."""

from collections.abc import Callable
from functools import partial, wraps
from typing import ParamSpec, TypeVar

from . import cuda, native, reference
from .columns import ColumnCopy
from .reference import masked_attention
from .unpack import row_width

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _either(definition: Callable[_P, _R], fast: Callable[_P, _R]) -> Callable[_P, _R]:
    name = fast.__name__
    has_triton = name in cuda.KERNELS

    @wraps(fast)
    def kernel(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if native.accepts(*args, *kwargs.values()):
            return fast(*args, **kwargs)
        if has_triton and cuda.accepts(*args, *kwargs.values()):
            return cuda.run(name, definition, *args, **kwargs)
        return definition(*args, **kwargs)

    return kernel


altup_correct = _either(reference.altup_correct, native.altup_correct)
altup_inject = _either(reference.altup_inject, native.altup_inject)
altup_predict = _either(reference.altup_predict, native.altup_predict)
attention = _either(reference.attention, native.attention)
dequantize = _either(reference.dequantize, native.dequantize)
embedding = _either(reference.embedding, native.embedding)
fit_scales = _either(reference.fit_scales, native.fit_scales)
gaussian_top_k = _either(reference.gaussian_top_k, native.gaussian_top_k)
gelu = _either(reference.gelu, native.gelu)
linear = _either(partial(reference.linear, unpacker=dequantize), native.linear)
log_sum_exp = _either(reference.log_sum_exp, native.log_sum_exp)
match_magnitude = _either(reference.match_magnitude, native.match_magnitude)
rms_norm = _either(reference.rms_norm, native.rms_norm)
rotate = _either(reference.rotate, native.rotate)
silu = _either(reference.silu, native.silu)
sparse_linear = _either(partial(reference.sparse_linear, unpacker=dequantize), native.sparse_linear)
store = _either(reference.store, native.store)
tanh = _either(reference.tanh, native.tanh)

__all__ = [
    "ColumnCopy",
    "altup_correct",
    "altup_inject",
    "altup_predict",
    "attention",
    "dequantize",
    "embedding",
    "fit_scales",
    "gaussian_top_k",
    "gelu",
    "linear",
    "log_sum_exp",
    "masked_attention",
    "match_magnitude",
    "rms_norm",
    "rotate",
    "row_width",
    "silu",
    "sparse_linear",
    "store",
    "tanh",
]
