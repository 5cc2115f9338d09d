"""Attention over the paged cache."""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..arithmetic import ceil_div, next_power_of_two
from . import target, tiles
from .target import kernel
from .tiles import Tile, Trial

MAX_DECODE_QUERIES = 64
_ENOUGH_PROGRAMS = 256
_MAX_SPLITS = 32
_SMALL_TILE = {"ROWS": 16, "KEYS": 16, "num_warps": 8}  # without tensor cores, operands pass through the registers
_DECODE_TILE = {"ROWS": 16, "KEYS": 32, "num_warps": 8}


@kernel
def attention_kernel(
    out: tensor, log_sums: tensor, q: tensor, k_pool: tensor, v_pool: tensor, slots: tensor, lo: tensor, hi: tensor,
    tokens: int, splits: int, KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, COLUMNS: constexpr,
    QUERIES: constexpr, ROWS: constexpr, KEYS: constexpr, OPERAND: constexpr,
) -> None:  # fmt: skip
    """Online softmax of a few queries' heads that share one KV head, over one split of the slots that they see.

    out is [tokens, heads, splits, dim], and log_sums [tokens, heads, splits].
    """
    split = tl.program_id(0) % splits
    kv_head = tl.program_id(0) // splits % KV_HEADS
    row = tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    token = tl.program_id(0) // splits // KV_HEADS * QUERIES + row // GROUP
    head = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    # A zero weight does not stop a NaN in another query's cell. So if the result has one, the queries are computed
    # again one by one, each over only its own slots.
    alone = -1  # the query that is being computed by itself, or -1 for all together
    while alone < QUERIES:
        is_active = (row >= alone * GROUP) & (row < tl.where(alone < 0, QUERIES, alone + 1) * GROUP) & (token < tokens)
        queries = tl.load(q + head[:, None] * DIM + column, is_active[:, None] & (column < DIM), 0.0).to(OPERAND)
        first = tl.load(lo + token, is_active, 2**30)
        last = tl.load(hi + token, is_active, 0)
        split_size = tl.maximum(tl.max(last) - tl.min(first) + splits * KEYS - 1, 0) // (splits * KEYS) * KEYS
        start = tl.min(first) + split * split_size
        end = tl.minimum(start + split_size, tl.max(last))

        peak = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
        for begin in range(start, end, KEYS):
            place = begin + tl.arange(0, KEYS)
            cell = tl.load(slots + place, place < end, 0).to(tl.int64)
            at = (cell[:, None] * KV_HEADS + kv_head) * DIM + column
            inside = (place[:, None] < end) & (column < DIM)
            scores = tl.dot(queries, tl.trans(tl.load(k_pool + at, inside, 0.0).to(OPERAND)), input_precision="ieee")
            is_seen = (place[None, :] >= first[:, None]) & (place[None, :] < last[:, None])
            scores = tl.where(is_seen, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp(scores - new_peak[:, None])
            rescale = tl.exp(peak - new_peak)
            values = tl.load(v_pool + at, inside, 0.0).to(OPERAND)
            mixed = tl.dot(weights.to(OPERAND), values, mixed * rescale[:, None], input_precision="ieee")
            peak = new_peak
            total = total * rescale + tl.sum(weights, 1)

        total = tl.where(total == 0, 1.0, total)  # an empty split, whose low peak keeps it out of the merge
        part = head * splits + split
        tl.store(out + part[:, None] * DIM + column, mixed / total[:, None], is_active[:, None] & (column < DIM))
        tl.store(log_sums + part, peak + tl.log(total), is_active)
        if QUERIES == 1 or (alone < 0 and tl.sum(mixed * 0.0) == 0):  # all of it is finite
            alone = QUERIES
        alone += 1


@kernel
def merge_kernel(
    out: tensor, parts: tensor, log_sums: tensor, splits: int, DIM: constexpr, COLUMNS: constexpr, SPLITS: constexpr
) -> None:
    """Joins the splits of one head, each weighted by its share of the softmax's denominator."""
    head = tl.program_id(0)
    split = tl.arange(0, SPLITS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    logs = tl.load(log_sums + head * splits + split, split < splits, -float("inf"))
    weights = tl.exp(logs - tl.max(logs))
    values = tl.load(parts + (head * splits + split) * DIM + column, (split < splits) & (column < DIM), 0.0)
    tl.store(out + head * DIM + column, tl.sum(values * weights, 0, keep_dims=True) / tl.sum(weights), column < DIM)


def attend(
    q: Tensor, k_pool: Tensor, v_pool: Tensor, slots: Tensor, lo: Tensor, hi: Tensor, tile: Tile | None = None
) -> Tensor:
    """Decoding gives each query programs of its own, split along its context. A prefill shares keys between queries."""
    tokens, heads, dim = q.shape
    kv_heads = k_pool.shape[1]
    group = heads // kv_heads
    operand = target.operand_type(k_pool.dtype, q.device)
    is_decoding = tokens <= MAX_DECODE_QUERIES
    if not target.has_tensor_cores(operand, q.device):
        tile = _SMALL_TILE
    elif is_decoding:
        tile = _DECODE_TILE
    elif tile is None:
        case = (heads, kv_heads, dim, k_pool.dtype)
        tile = tiles.tile("prefill attention", case, q.device, partial(_trials, *case, q.device))
    rows = max(tile["ROWS"], next_power_of_two(group))
    columns = max(16, next_power_of_two(dim))
    # The splits must not depend on the number of slots. A recording pads that, and would then round differently.
    if is_decoding:
        queries = 1
        splits = max(1, min(_MAX_SPLITS, _ENOUGH_PROGRAMS // next_power_of_two(tokens) // kv_heads))
    else:
        queries = rows // group
        splits = 1
    parts = q.new_empty(tokens, heads, splits, dim)
    log_sums = q.new_empty(tokens, heads, splits)
    target.launch(
        attention_kernel,
        ceil_div(tokens, queries) * kv_heads * splits,
        *(parts, log_sums, q, k_pool, v_pool, slots, lo, hi, tokens, splits),
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        COLUMNS=columns,
        QUERIES=queries,
        ROWS=rows,
        KEYS=tile["KEYS"],
        num_warps=tile["num_warps"],
        OPERAND=target.OPERANDS[operand],
        num_stages=1 if tile is _SMALL_TILE else 2,
    )
    if splits == 1:
        return parts.view(q.shape)
    out = torch.empty_like(q)
    target.launch(
        merge_kernel, tokens * heads, out, parts, log_sums, splits, DIM=dim, COLUMNS=columns, SPLITS=_MAX_SPLITS
    )
    return out


def _trials(heads: int, kv_heads: int, dim: int, dtype: torch.dtype, device: torch.device) -> list[Trial]:
    slots = torch.arange(1024, dtype=torch.int32, device=device)
    q = torch.zeros(len(slots), heads, dim, dtype=torch.float32, device=device)
    k_pool, v_pool = torch.zeros(2, len(slots), kv_heads, dim, dtype=dtype, device=device)
    return [partial(attend, q, k_pool, v_pool, slots, slots * 0, slots + 1)]
