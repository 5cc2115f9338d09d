"""Q4_K, Q5_K and Q6_K without an importance matrix: as accurate as libgguf, which is too slow for a large model.

A kernel fits each group's scale. Here the scales are rounded and packed, as the inverse of kernels/unpack.py.
"""

import numpy as np
import torch

from ... import kernels

BITS = {"Q4_K": 4, "Q5_K": 5, "Q6_K": 6}
_OVERHANGS = (-0.45, -0.1, 0.25, 0.6)  # how many codes a group's extremes may lie beyond the first and the last


def quantize(values: np.ndarray, kind: str) -> np.ndarray:
    """Contiguous float32 [rows, columns] -> uint8 [rows, bytes]"""
    bits = BITS[kind]
    fields = _q6_k(values) if bits == 6 else _q4_k_or_q5_k(values, bits)
    return np.concatenate([field.view(np.uint8) for field in fields], 1).reshape(len(values), -1)


def _fit(
    groups: np.ndarray, trials: list[tuple[float, float]], lowest: int, highest: int
) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the offset [blocks, groups] that best fit each group to codes from `lowest` to `highest`."""
    fitted = kernels.fit_scales(torch.from_numpy(groups).flatten(0, 1), torch.tensor(trials).float(), lowest, highest)
    scales, offsets = fitted.numpy().T.reshape(2, *groups.shape[:2]).copy()
    return scales, offsets


def _q4_k_or_q5_k(values: np.ndarray, bits: int) -> list[np.ndarray]:
    """The fields of each block, in their stored order. A block is 8 groups of 32, each with a scale and a minimum."""
    groups = values.reshape(-1, 8, 32)
    highest = 2**bits - 1
    trials = [(highest + below + above, -below) for below in _OVERHANGS for above in _OVERHANGS]
    scales, offsets = _fit(groups, trials, 0, highest)
    scale_unit, scales = _six_bits(scales)
    min_unit, mins = _six_bits(0 - offsets)  # `-offsets` would turn 0.0 into -0.0, which has other bytes
    codes = _codes(groups + _product(min_unit, mins), _product(scale_unit, scales), 0, highest).view(np.uint8)
    # The first 4 groups have a byte for each 6-bit number. Its 2 spare bits hold the top bits of the last 4 groups'.
    fields = [
        scale_unit,
        min_unit,
        scales[:, :4] | ((scales[:, 4:] >> 4) << 6),
        mins[:, :4] | ((mins[:, 4:] >> 4) << 6),
        (scales[:, 4:] & 15) | (mins[:, 4:] << 4),
    ]
    if bits == 5:
        fields.append(_packed(codes >> 4, 1, 32))
    fields.append(_packed(codes & 15, 4, 32))
    return fields


def _q6_k(values: np.ndarray) -> list[np.ndarray]:
    """The fields of each block, in their stored order. A block is 16 groups of 16, each with a signed scale."""
    groups = values.reshape(-1, 16, 16)
    # A group's peak goes to the negative side, which has one code more.
    trials = [(-stretch, 0.0) for stretch in np.linspace(32.5, 29, 16)]
    scales, _ = _fit(groups, trials, -32, 31)
    peak = np.take_along_axis(scales, np.abs(scales).argmax(1, keepdims=True), 1)
    inverse_unit = _quotient(np.float32(-128), peak)
    unit = _quotient(np.float32(1), inverse_unit).astype(np.float16)
    scales = np.rint(inverse_unit * scales).clip(-128, 127).astype(np.int8)
    codes = (_codes(groups, _product(unit, scales), -32, 31) + 32).view(np.uint8)
    return [_packed(codes & 15, 4, 64), _packed(codes >> 4, 2, 32), scales, unit]


def _six_bits(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[blocks, 8] as a float16 unit [blocks, 1] and multiples of it from 0 to 63."""
    peak = values.max(1, keepdims=True, initial=0)
    multiples = np.rint(_quotient(np.float32(63), peak) * values).clip(0, 63)
    return (peak / 63).astype(np.float16), multiples.astype(np.uint8)


def _quotient(top: np.float32, bottom: np.ndarray) -> np.ndarray:
    """top / bottom, or 0 where `bottom` is too small for any float16 to matter."""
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
    packed = fields[:, :, 0]
    for field in range(1, 8 // bits):
        packed = packed | (fields[:, :, field] << (field * bits))
    return packed.reshape(len(codes), -1)
