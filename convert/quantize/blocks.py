"""GGML's block formats as a quantizer sees them: which values a group can hold, and how a block is packed.

A value is `step * level + offset`. The values of a group share the step and the offset. In the K types and IQ4_XS,
those are small multiples of a float16 unit that a block of 256 values shares.
Packing is the inverse of kernels/unpack.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.unpack import IQ4_LEVELS


class Scaled(NamedTuple):
    """A number for each group, as a block stores it."""

    unit: Tensor  # float16 [blocks, 1]
    multiples: Tensor  # whole numbers [blocks, groups]; all 1 where a block is one group

    @property
    def values(self) -> Tensor:
        """As a reader computes them: float32 [blocks, groups]"""
        return self.unit.float() * self.multiples


class Grid(NamedTuple):
    steps: Scaled
    mins: Scaled  # the negative of each offset; zeros in a type without offsets


@dataclass(frozen=True)
class BlockFormat:
    group: int  # values
    lowest: int  # level
    highest: int
    fields: Callable[[Tensor, Grid], list[Tensor]]  # of the blocks, in their stored order, from codes [blocks, values]
    multiples: tuple[int, int] | None = None  # their range, if a block has several groups
    is_uniform: bool = True  # whether every whole number is a level, or only those of IQ4_LEVELS

    @property
    def has_offset(self) -> bool:
        return self.lowest == 0

    @property
    def groups(self) -> int:
        """In a block."""
        return 256 // self.group if self.multiples else 1

    def nearest_(self, x: Tensor) -> Tensor:
        """The nearest level of each value. It overwrites `x`."""
        x = x.clamp_(self.lowest, self.highest)
        if self.is_uniform:
            return x.round_()
        halves = x.sub_(self.lowest).mul_(2).int()
        return _iq4_by_halves(x.device).index_select(0, halves.flatten()).view(x.shape)

    def pack(self, levels: Tensor, grid: Grid) -> Tensor:
        """levels [rows, columns] -> uint8 [rows, bytes]"""
        if self.is_uniform:
            codes = (levels - self.lowest).short()
        else:
            codes = torch.bucketize(levels.contiguous(), levels.new_tensor(IQ4_LEVELS), out_int32=True)
        fields = self.fields(codes.to(torch.uint8).reshape(-1, self.groups * self.group), grid)
        return torch.cat([field.contiguous().view(torch.uint8) for field in fields], 1).view(len(levels), -1)


@cache
def _iq4_by_halves(device: torch.device) -> Tensor:
    """The nearest level in each interval of 1/2, from the lowest level up. No interval spans a boundary."""
    levels = torch.tensor(IQ4_LEVELS, dtype=torch.float32)
    middles = torch.arange(IQ4_LEVELS[0] + 0.25, IQ4_LEVELS[-1] + 0.5, 0.5)
    return levels[(middles[:, None] - levels).abs().argmin(1)].to(device)


def _packed(codes: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold `run` codes in their lowest `bits`, the next `run` codes above those, and so on."""
    fields = codes.reshape(len(codes), -1, 8 // bits, run)
    packed = fields[:, :, 0]
    for field in range(1, 8 // bits):
        packed = packed | (fields[:, :, field] << (field * bits))
    return packed.reshape(len(codes), -1)


def _four_bits(codes: Tensor) -> list[Tensor]:
    return [_packed(codes, 4, 16)]


def _five_bits(codes: Tensor) -> list[Tensor]:
    return [_packed(codes >> 4, 1, 1), _packed(codes & 15, 4, 16)]


def _bytes(scaled: Scaled, bias: int = 0) -> Tensor:
    return (scaled.multiples + bias).to(torch.uint8)


def _q2_k(codes: Tensor, grid: Grid) -> list[Tensor]:
    return [_bytes(grid.steps) | (_bytes(grid.mins) << 4), _packed(codes, 2, 32), grid.steps.unit, grid.mins.unit]


def _q3_k(codes: Tensor, grid: Grid) -> list[Tensor]:
    steps = _bytes(grid.steps, bias=32)
    packed_codes = [_packed(codes >> 2, 1, 32), _packed(codes & 3, 2, 32)]
    return [*packed_codes, _packed(steps & 15, 4, 8), _packed(steps >> 4, 2, 4), grid.steps.unit]


def _six_bit_scales(grid: Grid) -> list[Tensor]:
    """The first 4 groups have a byte for each number. Its 2 spare bits hold the top bits of the last 4 groups'."""
    steps = _bytes(grid.steps)
    mins = _bytes(grid.mins)
    return [
        grid.steps.unit,
        grid.mins.unit,
        steps[:, :4] | ((steps[:, 4:] >> 4) << 6),
        mins[:, :4] | ((mins[:, 4:] >> 4) << 6),
        (steps[:, 4:] & 15) | (mins[:, 4:] << 4),
    ]


def _q4_k(codes: Tensor, grid: Grid) -> list[Tensor]:
    return [*_six_bit_scales(grid), _packed(codes, 4, 32)]


def _q5_k(codes: Tensor, grid: Grid) -> list[Tensor]:
    return [*_six_bit_scales(grid), _packed(codes >> 4, 1, 32), _packed(codes & 15, 4, 32)]


def _q6_k(codes: Tensor, grid: Grid) -> list[Tensor]:
    steps = grid.steps.multiples.to(torch.int8)
    return [_packed(codes & 15, 4, 64), _packed(codes >> 4, 2, 32), steps, grid.steps.unit]


def _q8_0(codes: Tensor, grid: Grid) -> list[Tensor]:
    return [grid.steps.unit, codes - 127]  # which wraps around, to the bytes of int8


def _iq4_xs(codes: Tensor, grid: Grid) -> list[Tensor]:
    steps = _bytes(grid.steps, bias=32)
    return [grid.steps.unit, _packed(steps >> 4, 2, 1), _packed(steps & 15, 4, 1), *_four_bits(codes)]


FORMATS = {
    "Q4_0": BlockFormat(32, -8, 7, lambda codes, grid: [grid.steps.unit, *_four_bits(codes)]),
    "Q4_1": BlockFormat(32, 0, 15, lambda codes, grid: [grid.steps.unit, -grid.mins.unit, *_four_bits(codes)]),
    "Q5_0": BlockFormat(32, -16, 15, lambda codes, grid: [grid.steps.unit, *_five_bits(codes)]),
    "Q5_1": BlockFormat(32, 0, 31, lambda codes, grid: [grid.steps.unit, -grid.mins.unit, *_five_bits(codes)]),
    "Q8_0": BlockFormat(32, -127, 127, _q8_0),
    "Q2_K": BlockFormat(16, 0, 3, _q2_k, multiples=(0, 15)),
    "Q3_K": BlockFormat(16, -4, 3, _q3_k, multiples=(-32, 31)),
    "Q4_K": BlockFormat(32, 0, 15, _q4_k, multiples=(0, 63)),
    "Q5_K": BlockFormat(32, 0, 31, _q5_k, multiples=(0, 63)),
    "Q6_K": BlockFormat(16, -32, 31, _q6_k, multiples=(-128, 127)),
    "IQ4_NL": BlockFormat(32, -127, 113, lambda codes, grid: [grid.steps.unit, *_four_bits(codes)], is_uniform=False),
    "IQ4_XS": BlockFormat(32, -127, 113, _iq4_xs, multiples=(-32, 31), is_uniform=False),
}
