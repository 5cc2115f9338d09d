"""Least-squares scales for quantizing."""

import torch
from torch import Tensor

from ..operation import operation
from ..samples import Sample


def _example(sample: Sample) -> tuple:
    return sample.normal(sample.tokens, 32), torch.tensor([[15.0, 0.0]], device="cpu"), 0, 15


@operation(_example)
def fit_scales(x: Tensor, trials: Tensor, lowest: int, highest: int) -> Tensor:
    """For each group of x [groups, size], the scale and offset [groups, 2] that make it nearest scale * code + offset.

    Each of trials [n, 2] is a line that turns a value's place in its group into a code. A least-squares fit to those
    codes follows, in which large values count more, and the best fit wins. With codes from 0, the place runs from 0
    to 1 and the offset is at most 0. With signed codes, the place is the value over the peak, and the offset is 0.
    """
    peak = x.gather(1, x.abs().argmax(1, keepdim=True))
    empty = peak.abs() < 1e-30
    has_offset = lowest == 0
    unit = (peak.abs() if has_offset else peak).masked_fill(empty, 1)
    x = x / unit
    place = x
    if has_offset:
        low = x.amin(1, keepdim=True).clamp_max(0)
        place = (x - low) / (x.amax(1, keepdim=True) - low).clamp_min(1e-6)
    weights = x.abs() + x.abs().mean(1, keepdim=True) + 1e-6
    # In the names of these weighted sums, w is a weight, c a code and x a value.
    sum_w = weights.sum(1)
    sum_x = (weights * x).sum(1)
    best = x.new_full([len(x)], -1)
    fit = x.new_zeros(len(x), 2)
    for stretch, shift in trials:
        codes = (place * stretch + shift).clamp(lowest, highest).round()
        sum_c = (weights * codes).sum(1)
        sum_cc = (weights * codes * codes).sum(1)
        sum_cx = (weights * codes * x).sum(1)
        scale = sum_cx / sum_cc.clamp_min(1e-12)
        offset = torch.zeros_like(best)
        if has_offset:
            variance = sum_cc - sum_c * sum_c / sum_w
            covariance = sum_cx - sum_c * sum_x / sum_w
            slope = torch.where(variance > 1e-4 * sum_cc, covariance / variance, 0)
            offset = ((sum_x - slope * sum_c) / sum_w).clamp_max(0)
            scale = torch.where(offset < 0, slope, scale)
        explained = scale * sum_cx + offset * sum_x  # the squared error is a constant minus this
        fit = torch.where((explained > best)[:, None], torch.stack([scale, offset], 1), fit)
        best = best.maximum(explained)
    return fit * unit.masked_fill(empty, 0)
