"""Q4_K, Q5_K and Q6_K without an importance matrix: as accurate as libgguf, which is too slow for a large model.

A kernel fits each group's scale. Here the scales are rounded and packed, as the inverse of kernels/unpack.py.
"""

from functools import reduce
from operator import or_

import numpy as np
import torch

from ... import kernels

BITS = {"Q4_K": 4, "Q5_K": 5, "Q6_K": 6}
_OVERHANGS = (-0.45, -0.1, 0.25, 0.6)  # how many codes a group's extremes may lie beyond the first and the last


def quantize(values: np.ndarray, kind: str) -> np.ndarray:
    """Contiguous float32 [rows, columns] -> uint8 [rows, bytes]"""
    bits = BITS[kind]
    if bits == 6:  # the peak goes to the negative side, which has one code more
        groups, lowest, highest = values.reshape(-1, 16, 16), -32, 31
        trials = [(-stretch, 0.0) for stretch in np.linspace(32.5, 29, 16)]
    else:
        groups, lowest, highest = values.reshape(-1, 8, 32), 0, 2**bits - 1
        trials = [(highest + below + above, -below) for below in _OVERHANGS for above in _OVERHANGS]
    fitted = kernels.fit_scales(torch.from_numpy(groups).flatten(0, 1), torch.tensor(trials).float(), lowest, highest)
    scales, offsets = fitted.numpy().T.reshape(2, *groups.shape[:2]).copy()
    parts = _signed_block(groups, scales) if bits == 6 else _offset_block(groups, scales, 0 - offsets, bits)
    return np.concatenate([part.view(np.uint8) for part in parts], 1).reshape(len(values), -1)


def _offset_block(groups: np.ndarray, scales: np.ndarray, mins: np.ndarray, bits: int) -> list[np.ndarray]:
    (scale_unit, scales), (min_unit, mins) = _six_bits(scales), _six_bits(mins)
    codes = _codes(groups + _product(min_unit, mins), _product(scale_unit, scales), 0, 2**bits - 1).view(np.uint8)
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, mins)]
    head = [scale_unit, min_unit, *firsts, scales[:, 4:] & 15 | mins[:, 4:] << 4]
    fifth_bits = [_packed(codes >> 4, 1, 32)] if bits == 5 else []
    return [*head, *fifth_bits, _packed(codes & 15, 4, 32)]


def _signed_block(groups: np.ndarray, scales: np.ndarray) -> list[np.ndarray]:
    peak = np.take_along_axis(scales, np.abs(scales).argmax(1, keepdims=True), 1)
    density = _quotient(np.float32(-128), peak)
    unit = _quotient(np.float32(1), density).astype(np.float16)
    scales = np.rint(density * scales).clip(-128, 127).astype(np.int8)
    codes = (_codes(groups, _product(unit, scales), -32, 31) + 32).view(np.uint8)
    return [_packed(codes & 15, 4, 64), _packed(codes >> 4, 2, 32), scales, unit]


def _six_bits(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[blocks, 8] as a float16 unit [blocks, 1] and multiples of it from 0 to 63."""
    peak = values.max(1, keepdims=True, initial=0)
    multiples = np.rint(_quotient(np.float32(63), peak) * values).clip(0, 63)
    return (peak / 63).astype(np.float16), multiples.astype(np.uint8)


def _quotient(top: np.float32, bottom: np.ndarray) -> np.ndarray:
    """0 where `bottom` is too small for any float16 to matter."""
    return top / np.where(np.abs(bottom) < 1e-30, np.float32(np.inf), bottom)


def _product(unit: np.ndarray, multiples: np.ndarray) -> np.ndarray:
    """What a reader will compute for each group: float32 [blocks, groups, 1]"""
    return (unit.astype(np.float32) * multiples)[..., None]


def _codes(groups: np.ndarray, scales: np.ndarray, lowest: int, highest: int) -> np.ndarray:
    """int8 [blocks, 256]"""
    codes = groups / np.where(scales == 0, np.float32(np.inf), scales)
    return np.rint(codes, out=codes).clip(lowest, highest, out=codes).astype(np.int8).reshape(len(groups), -1)


def _packed(codes: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` bytes hold `run` codes in their lowest `bits`, the next `run` codes above those, and so on."""
    fields = codes.reshape(len(codes), -1, 8 // bits, run)
    return reduce(or_, (fields[:, :, field] << field * bits for field in range(8 // bits))).reshape(len(codes), -1)
