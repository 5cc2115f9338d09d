"""Attention, dense or over the cells of a paged cache, and the write to those cells."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..operation import is_transformed, operation
from ..samples import DENSE, Sample
from ..unpack import row_width, unpack

BLOCKS = torch.uint8  # a pool of this type holds each head as blocks of Q8_0
_CELL_TYPES = (*DENSE, "Q8_0")


def encode_cells(x: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., dim] -> [..., stored width], as a pool of that type holds it."""
    if dtype != BLOCKS:
        return x.to(dtype)
    groups = x.float().unflatten(-1, (x.shape[-1] // 32, 32))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    codes = (groups * (1 / scales)).nan_to_num(0, 0, 0).round().to(torch.int8)  # a NaN is kept by the scale
    return torch.cat([scales.half().view(BLOCKS), codes.view(BLOCKS)], -1).flatten(-2)


def cell_values(cells: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The reverse of `encode_cells`."""
    return (unpack(cells, "Q8_0") if cells.dtype == BLOCKS else cells).to(dtype)


def head_size(pool: Tensor) -> int:
    return row_width(pool, "Q8_0" if pool.dtype == BLOCKS else None)


def _store_example(sample: Sample) -> tuple:
    return sample.normal(sample.tokens, 2, 256), sample.pool(), sample.shuffled(sample.cells)[: sample.tokens]


@operation(_store_example, _CELL_TYPES, shape=lambda *_: None)
def store(x: Tensor, pool: Tensor, slots: Tensor) -> None:
    """Writes x [tokens, kv heads, dim] to the cells `slots` [tokens] of pool [cells, kv heads, dim]."""
    pool[slots] = encode_cells(x, pool.dtype)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Attention of q [batch, queries, heads, dim], already scaled, over k and v [batch, keys, kv heads, dim].

    visible: bool [batch, queries, keys], or [batch, heads, queries, keys].
    """
    # On a GPU, torch's function would copy the keys for every head, and then make the same two products.
    # On the CPU, it supports neither `vmap` nor `jvp`.
    if not q.is_cpu or is_transformed():
        return grouped_attention(q, k, v, visible)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, _by_head(visible), scale=1.0, enable_gqa=True).transpose(1, 2)


def grouped_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """`masked_attention` by two plain products."""
    return _weighted_values(_attention_scores(q, k, visible).softmax(-1), v)


def edited_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, edit: Callable[[Tensor], Tensor | None]
) -> Tensor | None:
    """`masked_attention` with the weights that `edit` makes of its scores [batch, heads, queries, keys], if any."""
    edited = edit(_attention_scores(q, k, visible))
    if edited is None:
        return None
    return _weighted_values(edited.masked_fill(~_by_head(visible), 0), v)


def _by_head(visible: Tensor) -> Tensor:
    return visible[:, None] if visible.ndim == 3 else visible


def _attention_scores(q: Tensor, k: Tensor, visible: Tensor) -> Tensor:
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, (k.shape[2], -1)), k).flatten(1, 2)
    return scores.masked_fill(~_by_head(visible), -torch.inf)


def _weighted_values(weights: Tensor, v: Tensor) -> Tensor:
    return torch.einsum("bhgqk,bkhd->bqhgd", weights.unflatten(1, (v.shape[2], -1)), v).flatten(2, 3)


def visible_slots(slots: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """bool [queries, slots], where query t sees slots[lo[t]:hi[t]]."""
    index = torch.arange(len(slots), device=lo.device)
    return (index >= lo[:, None]) & (index < hi[:, None])


def _attention_example(sample: Sample) -> tuple:
    q = sample.normal(sample.tokens, 8, 256) / 8
    lo = torch.arange(sample.tokens, dtype=torch.int32, device="cpu")
    hi = lo + (sample.cells - sample.tokens)
    return q, sample.pool(), sample.pool(), sample.shuffled(sample.cells), lo, hi


def _attention_shape(q: Tensor, k_pool: Tensor, v_pool: Tensor, *_: object) -> tuple[int, ...]:
    return *q.shape[:2], head_size(v_pool)


@operation(_attention_example, _CELL_TYPES, _attention_shape)
def attention(q: Tensor, k_pool: Tensor, v_pool: Tensor, slots: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """Paged attention: query t of q [tokens, heads, dim], already scaled, sees the cells slots[lo[t]:hi[t]].

    The pools are [cells, kv heads, dim]. The values' dim, and so the result's, may differ from the keys'.
    """
    if not len(q):
        return q.new_empty(_attention_shape(q, k_pool, v_pool))
    visible = visible_slots(slots, lo, hi)
    k = cell_values(k_pool[slots], q.dtype)
    v = cell_values(v_pool[slots], q.dtype)
    # A mask does not stop a NaN, which would so reach other sequences. Cells that are not finite are zeroed, and
    # the queries that really see one get NaN afterwards.
    broken = ~torch.cat([k, v], 2).isfinite().flatten(1).all(1)
    k, v = (x.masked_fill(broken[:, None, None], 0) for x in (k, v))
    out = masked_attention(q[None], k[None], v[None], visible[None])[0]
    return out.masked_fill((visible & broken).any(1)[:, None, None], torch.nan)
