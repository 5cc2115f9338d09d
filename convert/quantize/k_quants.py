"""Q4_K, Q5_K and Q6_K without an importance matrix: as accurate as libgguf, which is too slow for a large model.

A kernel fits each group's step and offset. Here those are rounded to what a block can store.
"""

import numpy as np
import torch
from torch import Tensor

from ... import kernels
from .blocks import FORMATS, BlockFormat, Grid, Scaled

TYPES = ("Q4_K", "Q5_K", "Q6_K")
_OVERHANGS = (-0.45, -0.1, 0.25, 0.6)  # how many codes a group's extremes may lie beyond the first and the last


def quantize(values: Tensor, kind: str) -> Tensor:
    """Contiguous float32 [rows, columns] -> uint8 [rows, bytes]"""
    form = FORMATS[kind]
    groups = values.view(-1, form.groups, form.group)
    grid = _grid_with_offsets(form, groups) if form.has_offset else _signed_grid(form, groups)
    steps = grid.steps.values[..., None]
    levels = form.nearest_((groups + grid.mins.values[..., None]).div_(steps.masked_fill(steps == 0, torch.inf)))
    return form.pack(levels.view(values.shape), grid)


def _fit(form: BlockFormat, groups: Tensor, trials: list[tuple[float, float]]) -> tuple[Tensor, Tensor]:
    """The step and the offset [blocks, groups] that best fit each group."""
    fitted = kernels.fit_scales(groups.flatten(0, 1), torch.tensor(trials).float(), form.lowest, form.highest)
    steps, offsets = fitted.T.reshape(2, *groups.shape[:2])
    return steps, offsets


def _grid_with_offsets(form: BlockFormat, groups: Tensor) -> Grid:
    trials = [(form.highest + below + above, -below) for below in _OVERHANGS for above in _OVERHANGS]
    steps, offsets = _fit(form, groups, trials)
    return Grid(_six_bits(steps), _six_bits(0 - offsets))  # `-offsets` would turn 0.0 into -0.0, which has other bytes


def _signed_grid(form: BlockFormat, groups: Tensor) -> Grid:
    # A group's peak goes to the negative side, which has one code more.
    steps, offsets = _fit(form, groups, [(-stretch, 0.0) for stretch in np.linspace(32.5, 29, 16)])
    inverse_unit = _quotient(-128, steps.gather(1, steps.abs().argmax(1, keepdim=True)))
    unit = _quotient(1, inverse_unit).half()
    no_mins = Scaled(torch.zeros_like(unit), offsets)
    return Grid(Scaled(unit, (inverse_unit * steps).round().clamp(-128, 127)), no_mins)


def _six_bits(values: Tensor) -> Scaled:
    peak = values.amax(1, keepdim=True).clamp_min(0)
    return Scaled((peak / 63).half(), (_quotient(63, peak) * values).round().clamp(0, 63))


def _quotient(top: float, bottom: Tensor) -> Tensor:
    """top / bottom, or 0 where `bottom` is too small for any float16 to matter."""
    return torch.full_like(bottom, top) / bottom.masked_fill(bottom.abs() < 1e-30, torch.inf)
