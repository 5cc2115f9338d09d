"""Attention over the paged cache, and the write to it."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .. import ops
from . import NAME, target
from .target import ceil_div, power_of_two

MAX_DECODE_QUERIES = 64
_ENOUGH_PROGRAMS, _MAX_SPLITS = 256, 32
_OPERANDS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def store_kernel(pool: tensor, x: tensor, slots: tensor, WIDTH: constexpr, COLUMNS: constexpr) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    values = tl.load(x + token * WIDTH + column, column < WIDTH)
    tl.store(pool + tl.load(slots + token).to(tl.int64) * WIDTH + column, values, column < WIDTH)


@triton.jit(do_not_specialize=["tokens", "splits"])
def attention_kernel(
    out: tensor, log_sums: tensor, q: tensor, k_pool: tensor, v_pool: tensor, slots: tensor, lo: tensor, hi: tensor,
    tokens: int, splits: int, KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, COLUMNS: constexpr,
    QUERIES: constexpr, ROWS: constexpr, KEYS: constexpr, OPERAND: constexpr,
) -> None:  # fmt: skip
    """Online softmax of a few queries' heads that share one KV head, over one share of the slots that they see.

    out is [tokens, heads, splits, dim], and log_sums [tokens, heads, splits].
    """
    split, kv_head = tl.program_id(0) % splits, tl.program_id(0) // splits % KV_HEADS
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    token = tl.program_id(0) // splits // KV_HEADS * QUERIES + row // GROUP
    real = (row < QUERIES * GROUP) & (token < tokens)
    head = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    queries = tl.load(q + head[:, None] * DIM + column, real[:, None] & (column < DIM), 0.0).to(OPERAND)
    first, last = tl.load(lo + token, real, 2**31 - 1), tl.load(hi + token, real, 0)
    share = (tl.max(last) - tl.min(first) + splits * KEYS - 1) // (splits * KEYS) * KEYS
    start = tl.min(first) + split * share
    end = tl.minimum(start + share, tl.max(last))

    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
    while start < end:
        place = start + tl.arange(0, KEYS)
        cell = tl.load(slots + place, place < end, 0).to(tl.int64)
        at, inside = (cell[:, None] * KV_HEADS + kv_head) * DIM + column, (place[:, None] < end) & (column < DIM)
        keys, values = tl.load(k_pool + at, inside, 0.0).to(OPERAND), tl.load(v_pool + at, inside, 0.0).to(OPERAND)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if QUERIES > 1:  # a zero weight does not stop NaN, so move it to the scores, where the mask does
            scores += tl.sum(values.to(tl.float32) * 0.0, 1)[None, :]
            values = tl.where(tl.abs(values.to(tl.float32)) < float("inf"), values, 0.0).to(OPERAND)
        scores = tl.where((place[None, :] >= first[:, None]) & (place[None, :] < last[:, None]), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mixed = tl.dot(weights.to(OPERAND), values, mixed * fading[:, None], input_precision="ieee")
        peak, total = higher, total * fading + tl.sum(weights, 1)
        start += KEYS

    total = tl.where(total == 0, 1.0, total)  # an empty share, which its peak keeps out of the merge
    part = head * splits + split
    tl.store(out + part[:, None] * DIM + column, mixed / total[:, None], real[:, None] & (column < DIM))
    tl.store(log_sums + part, peak + tl.log(total), real)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    out: tensor, parts: tensor, log_sums: tensor, splits: int, DIM: constexpr, COLUMNS: constexpr, SPLITS: constexpr
) -> None:
    head, split, column = tl.program_id(0), tl.arange(0, SPLITS)[:, None], tl.arange(0, COLUMNS)[None, :]
    logs = tl.load(log_sums + head * splits + split, split < splits, -float("inf"))
    weights = tl.exp(logs - tl.max(logs))
    values = tl.load(parts + (head * splits + split) * DIM + column, (split < splits) & (column < DIM), 0.0)
    tl.store(out + head * DIM + column, tl.sum(values * weights, 0, keep_dims=True) / tl.sum(weights), column < DIM)


def _require_cells(pool: Tensor, heads: int, dim: int) -> None:
    if pool.shape[1:] != (heads, dim) or not pool.is_contiguous():
        raise ValueError(f"the pool must be contiguous [cells, {heads}, {dim}], not {list(pool.shape)}")


@ops.store.register(NAME)
def store(x: Tensor, pool: Tensor, slots: Tensor) -> None:
    tokens, heads, dim = x.shape
    _require_cells(pool, heads, dim)
    arguments = (pool, x.float().contiguous(), slots.expand(tokens).contiguous())
    target.launch(store_kernel, tokens, *arguments, heads * dim, power_of_two(heads * dim))


@ops.attention.register(NAME)
def attention(q: Tensor, k_pool: Tensor, v_pool: Tensor, slots: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
    """Decoding gives each query programs of its own, split along its context. A prefill shares keys between queries."""
    (tokens, heads, dim), kv_heads = q.shape, k_pool.shape[1]
    if v_pool.shape[2] != k_pool.shape[2]:
        return ops.attention.reference(q, k_pool, v_pool, slots, lo, hi)
    for pool in (k_pool, v_pool):
        _require_cells(pool, kv_heads, dim)
    q, group, operand = q.float().contiguous(), heads // kv_heads, target.operand_type(k_pool.dtype, q.device)
    small = operand == torch.float32 or target.capability(q.device) < 80  # for want of shared memory
    rows, keys = max(16, power_of_two(group)), 16 if small else 32
    if tokens <= MAX_DECODE_QUERIES:
        # Not by the number of slots, which a graph pads: that would round otherwise than an eager step.
        queries, splits = 1, min(_MAX_SPLITS, _ENOUGH_PROGRAMS // power_of_two(tokens) // kv_heads)
    else:
        rows = rows if small else max(rows, 64)
        queries, splits = rows // group, 1
    splits, columns = max(1, splits), max(16, power_of_two(dim))
    parts, log_sums = q.new_empty(tokens, heads, splits, dim), q.new_empty(tokens, heads, splits)
    target.launch(
        attention_kernel,
        ceil_div(tokens, queries) * kv_heads * splits,
        *(parts, log_sums, q, k_pool, v_pool, slots.contiguous()),
        *(bound.expand(tokens).contiguous() for bound in (lo, hi)),
        *(tokens, splits, kv_heads, group, dim, columns, queries, rows, keys, _OPERANDS[operand]),
        num_warps=8 if small or rows > 16 else 4,
    )
    if splits == 1:
        return parts.view(q.shape)
    out = torch.empty_like(q)
    target.launch(merge_kernel, tokens * heads, out, parts, log_sums, splits, dim, columns, _MAX_SPLITS)
    return out
