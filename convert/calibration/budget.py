"""Chooses a type for each tensor, so that they fit a size and the predictions change least."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.unpack import block_size
from ..quantize.blocks import FORMATS, BlockFormat
from ..quantize.grid_search import fit_grid, inverse
from ..selection import Selection

_SAMPLED_ROWS = 32


class Choice(NamedTuple):
    kind: str
    size: int
    cost: float  # proportional to the KL divergence that it adds


def fitting_types(width: int) -> list[str]:
    return [kind for kind in FORMATS if width % block_size(kind)[0] == 0]


def rounding_costs(matrix: Selection, rows: Tensor, columns: Tensor) -> dict[str, float]:
    """For each type that fits: the squared errors, weighted by the Fisher information of the rows and columns.

    It rounds a sample of the rows, in which each is as likely as it is sensitive.
    """
    kinds = fitting_types(len(columns))
    total = rows.double().sum().item()
    if not total:
        return dict.fromkeys(kinds, 0.0)
    quantiles = (torch.arange(_SAMPLED_ROWS, dtype=torch.float64) + 0.5) / _SAMPLED_ROWS
    sample = torch.searchsorted(rows.double().cumsum(0), quantiles * total).tolist()
    values = torch.cat([matrix.read(slice(row, row + 1)).dequantize() for row in sample])
    shares = columns / columns.sum() + 1e-4 / len(columns)
    return {kind: total * (_errors(FORMATS[kind], values, shares).square() @ shares).mean().item() for kind in kinds}


def _errors(form: BlockFormat, values: Tensor, importance: Tensor) -> Tensor:
    steps, mins = (each.values.reshape(-1, 1) for each in fit_grid(form, values, importance))
    shifted = values.reshape(-1, form.group) + mins
    return (form.nearest_(shifted * inverse(steps)) * steps - shifted).view(values.shape)


def within_budget(choices: Mapping[str, list[Choice]], budget: int) -> dict[str, str]:
    """Every tensor starts at its smallest. The change that gains most for each byte comes next, while any fits."""
    chosen = {name: min(own, key=lambda choice: (choice.size, choice.cost)) for name, own in choices.items()}
    left = budget - sum(choice.size for choice in chosen.values())
    changes: list[tuple[float, str, Choice]] = []

    def offer_change(name: str) -> None:
        now = chosen[name]
        better = [each for each in choices[name] if 0 < each.size - now.size <= left and each.cost < now.cost]
        if better:
            heapq.heappush(
                changes, min(((each.cost - now.cost) / (each.size - now.size), name, each) for each in better)
            )

    for name in choices:
        offer_change(name)
    while changes:
        _, name, choice = heapq.heappop(changes)
        growth = choice.size - chosen[name].size
        if growth <= left:
            left -= growth
            chosen[name] = choice
        offer_change(name)
    return {name: choice.kind for name, choice in chosen.items()}
