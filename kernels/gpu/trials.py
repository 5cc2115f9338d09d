"""Random arguments on the CPU that select the same binaries as those of a real call."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..operation import Operation
from ..program import map_leaves
from ..runs.run import run_rows
from ..samples import random_blocks
from ..unpack import row_width

_ROWS, _CELLS = 75, 300  # enough for several tiles, and ragged. No kernel is compiled for either number


def lookalike(operation: Operation, args: tuple) -> tuple:
    """The real values could hide a fault, as zeros would, or be NaN through none of the kernel's."""
    generator = torch.Generator().manual_seed(0)

    def noise(like: Any, *shape: int) -> Any:
        if not isinstance(like, Tensor):
            return like
        if not like.is_floating_point():
            return torch.randperm(like.numel(), generator=generator, device="cpu").to(like.dtype).view(like.shape)
        return torch.randn(shape or like.shape, generator=generator, dtype=torch.float32, device="cpu").to(like.dtype)

    def matrix(weight: Tensor, packing: str | None) -> tuple[Tensor, str | None]:
        width = row_width(weight, packing)
        return random_blocks(packing, _ROWS, width, generator) if packing else noise(weight, _ROWS, width), packing

    if operation is run_rows:
        given, run = (args[0], *args[1]), args[2]
        cells = max((len(each) for each in given if not each.is_floating_point()), default=0)
        first, *others = (noise(x, cells, *x.shape[1:]) if i in run.pools else noise(x) for i, x in enumerate(given))
        return first, tuple(others), run
    if operation is ops.tanh:  # the logits of a whole prompt may take gigabytes
        return noise(args[0], 3, args[0].shape[-1]), *args[1:]
    if operation is ops.store:
        return noise(args[0]), noise(args[1], len(args[0]), *args[1].shape[1:]), noise(args[2])
    if operation is ops.attention:
        q, k_pool, v_pool = args[:3]
        slots = torch.randperm(_CELLS, generator=generator, dtype=torch.int32, device="cpu")
        lo, hi = torch.randint(_CELLS, [2, len(q)], generator=generator, dtype=torch.int32, device="cpu").aminmax(dim=0)
        lo[0], hi[0] = 1, _CELLS - 1
        pools = (noise(pool, _CELLS, *pool.shape[1:]) for pool in (k_pool, v_pool))
        return noise(q) * q.shape[2] ** -0.5, *pools, slots, lo, hi + 1
    if operation is ops.routed_linear:  # as three experts of one matrix each
        x, weight, packing, dtype, chosen = args[:5]
        return noise(x), *matrix(weight, packing), dtype, noise(chosen) % 3, 3, 0, 1
    named = dict(zip(operation.signature.parameters, args, strict=False))

    def in_place_of(name: str, arg: Any) -> Any:
        if name == "weights":
            return tuple(matrix(*each) for each in arg)
        if name == "weight" and "packing" in named:
            return matrix(arg, named["packing"])[0]
        if name == "ids":
            return (noise(arg) + _ROWS // 2) % _ROWS
        if name == "gate" and arg is not None:  # sparse, with a whole tile of dead units
            return noise(arg, *args[0].shape[:-1], _ROWS).relu() * (torch.arange(_ROWS, device="cpu") >= 16)
        return map_leaves(noise, (arg,))[0]

    return tuple(in_place_of(*each) for each in named.items())
