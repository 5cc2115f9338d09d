"""Q4_K, Q5_K and Q6_K without an importance matrix: the values that libgguf gives, several times faster.

csrc/search.c finds each group's scale. Here the scales are rounded and packed, as the inverse of kernels/unpack.py.
"""

import importlib
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

try:
    _search: Any = importlib.import_module("._search", __package__)
except ImportError:  # installed without a C compiler
    _search = None

_BITS = {"Q4_K": 4, "Q5_K": 5, "Q6_K": 6}


def supports(kind: str) -> bool:
    return _search is not None and kind in _BITS


def quantize(values: np.ndarray, kind: str) -> np.ndarray:
    """Contiguous float32 [rows, columns] -> uint8 [rows, bytes]"""
    bits = _BITS[kind]
    groups = values.reshape((-1, 16, 16) if bits == 6 else (-1, 8, 32))
    scales, offsets = fitted = np.zeros((2, *groups.shape[:2]), np.float32)
    _search.fit(groups, fitted, bits)
    parts = _signed_block(groups, scales) if bits == 6 else _offset_block(groups, scales, 0 - offsets, bits)
    return np.concatenate([part.view(np.uint8) for part in parts], 1).reshape(len(values), -1)


def _offset_block(groups: np.ndarray, scales: np.ndarray, mins: np.ndarray, bits: int) -> list[np.ndarray]:
    (scale_unit, scales), (min_unit, mins) = _six_bits(scales), _six_bits(mins)
    codes = _codes(groups + _product(min_unit, mins), _product(scale_unit, scales), 0, 2**bits - 1).view(np.uint8)
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, mins)]
    head = [scale_unit, min_unit, *firsts, scales[:, 4:] & 15 | mins[:, 4:] << 4]
    return (
        [*head, _packed(codes, 4, 32)] if bits == 4 else [*head, _packed(codes >> 4, 1, 32), _packed(codes & 15, 4, 32)]
    )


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
    return (peak / 63).astype(np.float16), np.rint(_quotient(np.float32(63), peak) * values).clip(0, 63).astype(
        np.uint8
    )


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
