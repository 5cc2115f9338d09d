"""Every kernel in plain torch: differentiable, for any device, and the definition that native code must match.

Activations are float32 throughout, because Gemma's residual streams overflow float16.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .columns import ColumnCopy
from .unpack import row_width, unpack

TILE_VALUES = 1 << 21  # how much of a weight matrix is unpacked at a time
Unpacker = Callable[[Tensor, str | None], Tensor]  # a version of `dequantize`


def row_tiles(weight: Tensor, packing: str | None) -> Iterator[slice]:
    values = TILE_VALUES if weight.is_cpu else 8 * TILE_VALUES  # a GPU pays for each launch, and not for each byte
    rows = max(1, values // row_width(weight, packing))
    return (slice(start, start + rows) for start in range(0, len(weight), rows))


def dequantize(weight: Tensor, packing: str | None) -> Tensor:
    """Dense or packed [..., stored width] -> at least float32 [..., width]"""
    if packing is None:
        return weight.to(torch.promote_types(weight.dtype, torch.float32))
    return unpack(weight, packing)


def embedding(ids: Tensor, weight: Tensor, packing: str | None) -> Tensor:
    """Rows `ids` [...] of a table -> [..., width]. The table may stay on another device."""
    return dequantize(F.embedding(ids.to(weight.device), weight).to(ids.device), packing)


def row_peaks(x: Tensor) -> Tensor:
    """[..., width] -> [..., 1]. Dividing by them keeps outliers inside float16's range."""
    return x.detach().abs().amax(-1, keepdim=True).clamp_min(1e-30)


def _product(x: Tensor, weight: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype == torch.float16:
        peak = row_peaks(x)
        return F.linear((x / peak).half(), weight.half()) * peak
    dtype = dtype or x.dtype
    return F.linear(x.to(dtype), weight.to(dtype)).to(x.dtype)


class _TiledProduct(torch.autograd.Function):
    """x @ weight.T for a frozen weight that never exists unpacked as a whole, not even for the backward pass."""

    @staticmethod
    def forward(
        x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None, unpacker: Unpacker
    ) -> Tensor:
        tiles = row_tiles(weight, packing)
        return torch.cat([_product(x, unpacker(weight[rows], packing), dtype) for rows in tiles], -1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        _, ctx.weight, ctx.packing, ctx.dtype, ctx.unpacker = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        weight, packing = ctx.weight.detach(), ctx.packing
        tiles = row_tiles(weight, packing)
        parts = (_product(grad[..., rows], ctx.unpacker(weight[rows], packing).T, ctx.dtype) for rows in tiles)
        return sum(parts), None, None, None, None


def linear(
    x: Tensor,
    weight: Tensor,
    packing: str | None,
    dtype: torch.dtype | None,
    gate: Tensor | None = None,
    unpacker: Unpacker = dequantize,
) -> Tensor:
    """x [..., in] times weight [out, in] transposed, times `gate` [..., out] if given.

    `dtype` is the least precision of the operands. None also lets `x` be rounded to int8 or to 16 bits.
    """
    trained = weight.requires_grad and torch.is_grad_enabled()
    if dtype is None and not (x.is_cpu or trained) and weight.element_size() < 4:  # for a GPU's tensor cores
        dtype = torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float16
    fragile = dtype == torch.float16 and x.requires_grad  # a gradient needs scaling too, which autograd would not do
    if trained or (weight.dtype == (dtype or x.dtype) and not fragile):
        y = _product(x, weight, dtype)
    else:
        y = _TiledProduct.apply(x, weight, packing, dtype, unpacker)
    return y if gate is None else y * gate


def sparse_linear(
    x: Tensor,
    weight: Tensor,
    packing: str | None,
    dtype: torch.dtype | None,
    copy: ColumnCopy,
    unpacker: Unpacker = dequantize,
) -> Tensor:
    """`linear`, for an x that is mostly zero. A native kernel keeps the weight by columns in `copy`."""
    return linear(x, weight, packing, dtype, unpacker=unpacker)


def log_sum_exp(x: Tensor) -> Tensor:
    """[..., width] -> [...]"""
    return x.logsumexp(-1)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """x [..., width] over its root mean square, times weight [width]."""
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return y if weight is None else y * weight


def match_magnitude(x: Tensor, target: Tensor) -> Tensor:
    """x [..., width], rescaled to the root mean square of target [..., width]."""
    return x * target.square().mean(-1, keepdim=True).sqrt() / x.square().mean(-1, keepdim=True).clamp_min(1e-5).sqrt()


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def silu(x: Tensor) -> Tensor:
    return F.silu(x)


def tanh(x: Tensor, limit: float = 1.0) -> Tensor:
    """Squashes x into (-limit, limit), with slope 1 at zero."""
    return torch.tanh(x) if limit == 1 else torch.tanh(x / limit) * limit


def gaussian_top_k(x: Tensor, quantile: float) -> Tensor:
    """How far each of x [..., width] lies above `quantile` standard deviations from its row's mean, or zero."""
    std, mean = torch.std_mean(x, -1, correction=0, keepdim=True) if x.numel() else (x, x)
    return F.relu(x - (mean + std * quantile))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Half-split RoPE of x [..., tokens, heads, dim] by angles [..., tokens, dim / 2]."""
    first, second = x.chunk(2, -1)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def altup_predict(streams: Tensor, mixing: Tensor) -> Tensor:
    """streams[i] + sum over j of mixing[i, j] * streams[j], for streams [n, ..., width] and mixing [..., n, n]."""
    return streams + torch.einsum("...ij,j...d->i...d", mixing, streams)


def altup_correct(predictions: Tensor, computed: Tensor, gains: Tensor, active: int) -> Tensor:
    """predictions[i] + (1 + gains[i]) * (computed - predictions[active]).

    predictions [n, ..., width], computed [..., width], gains [..., n].
    """
    return predictions + (1 + gains.movedim(-1, 0).unsqueeze(-1)) * (computed - predictions[active])


def altup_inject(streams: Tensor, update: Tensor) -> Tensor:
    """Adds update [..., width] to all of streams [n, ..., width] but the first."""
    return torch.cat([streams[:1], streams[1:] + update])


def store(x: Tensor, pool: Tensor, slots: Tensor) -> None:
    """Writes x [tokens, kv heads, dim] to the cells `slots` [tokens] of pool [cells, kv heads, dim]."""
    pool[slots] = x.to(pool.dtype)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Attention of q [batch, queries, heads, dim], already scaled, over k and v [batch, keys, kv heads, dim].

    visible: bool [batch, queries, keys].
    """
    if not q.is_cpu:  # there, torch would copy the keys for every head and then do the same
        return grouped_attention(q, k, v, visible)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, visible.unsqueeze(1), scale=1.0, enable_gqa=True).transpose(1, 2)


def grouped_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """`masked_attention` by two plain products."""
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, (k.shape[2], -1)), k)
    weights = scores.masked_fill(~visible[:, None, None], -torch.inf).softmax(-1)
    return torch.einsum("bhgqk,bkhd->bqhgd", weights, v).flatten(2, 3)


def attention(q: Tensor, k_pool: Tensor, v_pool: Tensor, slots: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """Paged attention: query t of q [tokens, heads, dim], already scaled, sees the cells slots[lo[t]:hi[t]].

    The pools are [cells, kv heads, dim].
    """
    if not len(q):
        return torch.empty_like(q)
    index = torch.arange(len(slots), device=q.device)
    visible = (index >= lo[:, None]) & (index < hi[:, None])
    k, v = k_pool[slots].to(q.dtype), v_pool[slots].to(q.dtype)
    # A mask does not stop NaN, and one sequence's must not reach another.
    broken = ~(k + v).isfinite().flatten(1).all(1)
    k, v = (x.masked_fill(broken[:, None, None], 0) for x in (k, v))
    out = masked_attention(q[None], k[None], v[None], visible[None])[0]
    return out.masked_fill((visible & broken).any(1)[:, None, None], torch.nan)


def fit_scales(x: Tensor, trials: Tensor, lowest: int, highest: int) -> Tensor:
    """For each group of x [groups, size], the scale and offset [groups, 2] that make it nearest scale * code + offset.

    Each of trials [n, 2] is a line that turns a value's place in its group into a code. A least-squares fit to those
    codes follows, in which large values count more, and the best fit wins. With codes from 0, the place runs from 0
    to 1 and the offset is at most 0. With signed codes, the place is the value over the peak, and the offset is 0.
    """
    peak = x.gather(1, x.abs().argmax(1, keepdim=True))
    empty, has_offset = peak.abs() < 1e-30, lowest == 0
    unit = (peak.abs() if has_offset else peak).masked_fill(empty, 1)
    place = x = x / unit
    if has_offset:
        low = x.amin(1, keepdim=True).clamp_max(0)
        place = (x - low) / (x.amax(1, keepdim=True) - low).clamp_min(1e-6)
    weights = x.abs() + x.abs().mean(1, keepdim=True) + 1e-6
    sum_w, sum_x = weights.sum(1), (weights * x).sum(1)
    best, fit = x.new_full([len(x)], -1), x.new_zeros(len(x), 2)
    for stretch, shift in trials:
        codes = (place * stretch + shift).clamp(lowest, highest).round()
        sum_c, sum_cc, sum_cx = ((weights * codes * other).sum(1) for other in (1, codes, x))
        scale, offset = sum_cx / sum_cc.clamp_min(1e-12), torch.zeros_like(best)
        if has_offset:
            variance, covariance = sum_cc - sum_c * sum_c / sum_w, sum_cx - sum_c * sum_x / sum_w
            slope = torch.where(variance > 1e-4 * sum_cc, covariance / variance, 0)
            offset = ((sum_x - slope * sum_c) / sum_w).clamp_max(0)
            scale = torch.where(offset < 0, slope, scale)
        explained = scale * sum_cx + offset * sum_x
        fit = torch.where((explained > best)[:, None], torch.stack([scale, offset], 1), fit)
        best = best.maximum(explained)
    return fit * unit.masked_fill(empty, 0)
