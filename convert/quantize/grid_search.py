"""Finds each group's step and offset, so that rounding to them gives the least weighted squared error."""

from itertools import product

import torch
from torch import Tensor

from .blocks import BlockFormat, Grid, Scaled

_VALUES_AT_ONCE = 1 << 17  # on the CPU, so that a search stays in its cache
_TINY = 1e-30
# How many levels a group's extremes may lie beyond the first and the last, with offsets.
_OVERHANGS = (-0.6, -0.25, 0.1, 0.45, 0.8)


def fit_grid(form: BlockFormat, values: Tensor, importance: Tensor) -> Grid:
    """For float32 values [..., columns]. Each one's error counts by its positive `importance`, which broadcasts."""
    rows = values.flatten(0, -2)
    weights = importance.expand(values.shape).flatten(0, -2)
    step = max(1, _VALUES_AT_ONCE // rows.shape[1]) if values.is_cpu else len(rows)
    grids = [_fit(form, *part) for part in zip(rows.split(step), weights.split(step), strict=True)]
    return Grid(_joined([grid.steps for grid in grids]), _joined([grid.mins for grid in grids]))


def inverse(x: Tensor) -> Tensor:
    """1 / x, or 0 where x is too small for any float16 to matter."""
    return torch.where(x.abs() < _TINY, 0, 1 / x)


def _joined(parts: list[Scaled]) -> Scaled:
    return Scaled(torch.cat([part.unit for part in parts]), torch.cat([part.multiples for part in parts]))


def _fit(form: BlockFormat, rows: Tensor, weights: Tensor) -> Grid:
    # From here on, the values of a group lie along the first axis, over which sums are fastest: [group, groups]
    x = rows.reshape(-1, form.group).T.contiguous()
    w = weights.reshape(-1, form.group).T.contiguous()
    w = w / w.sum(0)
    steps, mins = _search_with_offset(form, x, w) if form.has_offset else (_search(form, x, w), torch.zeros_like(x[0]))
    grid = Grid(_stored(form, steps), _stored(form, mins))
    return _best_multiples(form, grid, steps, mins, x, w) if form.multiples else grid


def _search(form: BlockFormat, x: Tensor, w: Tensor) -> Tensor:
    """Each trial puts the group's peak near an outermost level. A least-squares fit to the resulting levels follows."""
    low, high = x.aminmax(dim=0)
    place = x * inverse(torch.where(high > -low, high, low))
    weighted = w * x
    best = torch.zeros_like(low)
    steps = torch.zeros_like(low)
    for stretch in _peak_levels(form):
        levels = form.nearest_(place * stretch)
        sum_lx = (weighted * levels).sum(0)
        step = sum_lx / levels.square_().mul_(w).sum(0).clamp_min_(_TINY)
        explained = step * sum_lx  # the squared error is a constant minus this
        steps = torch.where(explained > best, step, steps)
        best = best.maximum(explained)
    return steps


def _peak_levels(form: BlockFormat) -> list[float]:
    spacing = 1 if form.is_uniform else 20  # between the outermost levels
    beyond = torch.linspace(-1, 1, 17).tolist()
    on_low_side = [form.lowest - spacing * each for each in beyond]
    return on_low_side + [form.highest + spacing * each for each in beyond[6:13:2]]


def _search_with_offset(form: BlockFormat, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """The steps and the mins. The weights of a group add up to 1."""
    low, high = x.aminmax(dim=0)
    low = low.clamp_max(0)
    place = (x - low) * inverse(high - low)
    mean_x = (w * x).sum(0)
    centred = w * (x - mean_x)
    best = torch.full_like(low, -1)
    steps = (high - low) / form.highest
    mins = -low
    for below, above in product(_OVERHANGS, repeat=2):
        levels = form.nearest_((place * (form.highest + below + above)).sub_(below))
        covariance = (centred * levels).sum(0)
        mean_level = (w * levels).sum(0)
        variance = levels.sub_(mean_level).square_().mul_(w).sum(0)
        step = covariance / variance.clamp_min(_TINY)
        own_min = step * mean_level - mean_x
        # The K types hold no positive offset. Where one level has all the weight, the fit has no meaning.
        explained = torch.where((own_min >= 0) & (variance > 1e-6), step * covariance, -1)
        is_better = explained > best
        steps = torch.where(is_better, step, steps)
        mins = torch.where(is_better, own_min, mins)
        best = best.maximum(explained)
    return steps, mins


def _stored(form: BlockFormat, wanted: Tensor) -> Scaled:
    """The largest of a block gets the outermost multiple."""
    wanted = wanted.view(-1, form.groups)
    if form.multiples is None:
        return Scaled(wanted.half(), torch.ones_like(wanted))
    peak = wanted.gather(1, wanted.abs().argmax(1, keepdim=True))
    unit = (peak / max(form.multiples, key=abs)).half()
    return Scaled(unit, (wanted * inverse(unit.float())).round().clamp(*form.multiples))


def _best_multiples(form: BlockFormat, grid: Grid, steps: Tensor, mins: Tensor, x: Tensor, w: Tensor) -> Grid:
    """The nearest multiple is not always the best. This tries those on either side of each wanted step and min."""
    min_trials = _neighbours(form, grid.mins, mins) if form.has_offset else [grid.mins]
    least = torch.full_like(grid.steps.multiples, torch.inf)
    for own_steps, own_mins in product(_neighbours(form, grid.steps, steps), min_trials):
        step = own_steps.values.flatten()
        shifted = x + own_mins.values.flatten()
        error = form.nearest_(shifted * inverse(step)).mul_(step).sub_(shifted).square_().mul_(w).sum(0).view_as(least)
        is_better = error < least
        grid.steps.multiples.copy_(torch.where(is_better, own_steps.multiples, grid.steps.multiples))
        grid.mins.multiples.copy_(torch.where(is_better, own_mins.multiples, grid.mins.multiples))
        least = least.minimum(error)
    return grid


def _neighbours(form: BlockFormat, stored: Scaled, wanted: Tensor) -> list[Scaled]:
    assert form.multiples is not None
    below = (wanted.view(-1, form.groups) * inverse(stored.unit.float())).floor()
    return [Scaled(stored.unit, each.clamp(*form.multiples)) for each in (below, below + 1)]
