"""Reads integer weights in the "pack-quantized" format of compressed-tensors, as in Google's W4A16 checkpoints.

A matrix is `scale * (level - zero point)`, with a scale for each group of a row. It becomes the smallest GGML blocks
that hold those values, or else float32. No weight is rounded a second time.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import BadCheckpoint, UnsupportedModel
from ..checkpoint import Stored
from ..fields import Fields
from ..quantize.blocks import FORMATS, Grid, Scaled
from ..selection import BLOCK_VALUES

INTEGER_TYPES = {"I32": torch.int32, "I64": torch.int64}
_PACKED = ".weight_packed"
_PARTS = (_PACKED, ".weight_scale", ".weight_shape", ".weight_zero_point", ".weight_g_idx")
_CACHE_SCALES = (".k_scale", ".v_scale")  # for an 8-bit KV cache of vLLM's. They do not change the weights
_BLOCK = 32
_FLOAT16_NOISE = 2**-25  # half of its smallest step


class _Scheme(NamedTuple):
    bits: int
    is_symmetric: bool


def _is_compressed(outer: Fields) -> bool:
    settings = outer.raw("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == "compressed-tensors"


def replaced_names(outer: Fields, names: Iterable[str]) -> set[str]:
    """Those of a folder's tensors that `decompressed` does away with. Refuses a scheme that it cannot read."""
    names = list(names)
    if not _is_compressed(outer) or not any(name.endswith(_PACKED) for name in names):
        return set()
    _schemes(outer)
    modules = {name.removesuffix(_PACKED) for name in names if name.endswith(_PACKED)}
    parts = {module + part for module in modules for part in _PARTS}
    return {name for name in names if name in parts or name.endswith(_CACHE_SCALES)}


def decompressed(outer: Fields, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """The tensors, with a `weight` in the place of each packed matrix's parts."""
    replaced = replaced_names(outer, tensors)
    result = {}
    for name, tensor in tensors.items():
        if name not in replaced:
            result[name] = tensor
        elif name.endswith(_PACKED):
            module = name.removesuffix(_PACKED)
            result[f"{module}.weight"] = _matrix(outer, module, tensors).stored()
            tensor.release()
    return result


def _schemes(outer: Fields) -> set[_Scheme]:
    settings = outer.section("quantization_config")

    def require(holds: bool, otherwise: str) -> None:
        if not holds:
            raise UnsupportedModel(
                f"{outer.origin} uses compressed-tensors with {otherwise}. Only packed integer weights of 4 or 8 bits "
                "are read, as in W4A16. Use the plain weights, or a GGUF"
            )

    require(not settings.raw("transform_config"), "rotated weights")
    require(settings.section("sparsity_config").get("format", str, "dense") == "dense", "sparse storage")
    schemes = set()
    groups = settings.section("config_groups")
    for group in map(groups.section, groups.values):
        weights = group.section("weights")
        form = group.get("format", str, settings.get("format", str, ""))
        require(form == "pack-quantized", f"the format {form!r:.40}")
        require(not group.raw("input_activations"), "quantized activations")
        require(weights.get("strategy", str, "group") in ("group", "channel"), "scales that span several rows")
        bits = weights.get("num_bits", int)
        require(bits in (4, 8), f"{bits} bits")
        schemes.add(_Scheme(bits, weights.get("symmetric", bool, True)))
    return schemes


@dataclass(frozen=True)
class _PackedMatrix:
    shape: tuple[int, ...]
    bits: int
    words: Tensor  # int32 [rows, words]
    scales: Tensor  # [rows, groups]
    zero_points: Tensor  # uint8 [rows, groups]: the code that stands for 0
    group_of: Tensor  # [columns]

    def stored(self) -> Stored:
        kind = self._block_type()
        step = max(1, BLOCK_VALUES // self.shape[-1])
        parts = [self._rows(slice(start, start + step), kind) for start in range(0, len(self.words), step)]
        return Stored(torch.cat(parts).unflatten(0, self.shape[:-1]), kind)

    def _block_type(self) -> str | None:
        if self.shape[-1] % _BLOCK or self.group_of.view(-1, _BLOCK).diff().any() or not _fits_float16(self.scales):
            return None
        is_symmetric = (self.zero_points == 2 ** (self.bits - 1)).all()
        if self.bits == 8:
            return "Q8_0" if is_symmetric else None
        if is_symmetric:
            return "Q4_0"
        return "Q4_1" if _fits_float16(self.scales.float() * self.zero_points) else "Q5_0"

    def _rows(self, rows: slice, kind: str | None) -> Tensor:
        codes = _unpacked(self.words[rows], self.bits, self.shape[-1]).float()
        scales = self.scales[rows].float()
        zero_points = self.zero_points[rows].float()
        if kind is None:
            return (codes - zero_points[:, self.group_of]) * scales[:, self.group_of]
        form = FORMATS[kind]
        group_of_block = self.group_of[::_BLOCK]
        steps = scales[:, group_of_block].reshape(-1, 1)
        mins = steps * zero_points[:, group_of_block].reshape(-1, 1)
        ones = torch.ones_like(steps)
        levels = codes if form.has_offset else codes - zero_points[:, self.group_of]
        return form.pack(levels, Grid(Scaled(steps.half(), ones), Scaled(mins.half(), ones)))


def _matrix(outer: Fields, module: str, tensors: dict[str, Stored]) -> _PackedMatrix:
    words, scales, sizes, packed_zeros, group_of = (
        tensors[module + part].data if module + part in tensors else None for part in _PARTS
    )
    damaged = BadCheckpoint(f"{outer.origin}: the packed weights, scales and shape of {module} do not fit together")
    if words is None or scales is None or sizes is None or sizes.is_floating_point() or sizes.shape != (words.ndim,):
        raise damaged
    *rows, columns = shape = tuple(sizes.tolist())
    widths = [scheme.bits for scheme in _schemes(outer) if scheme.is_symmetric == (packed_zeros is None)]
    bits = next((each for each in widths if words.shape == (*rows, math.ceil(columns * each / 32))), 0)
    if not (rows and bits and scales.numel()) or words.dtype != torch.int32 or list(scales.shape[:-1]) != rows:
        raise damaged
    groups = scales.shape[-1]
    if group_of is None or (group_of == -1).all():  # unless the columns were grouped in order of their activations
        if columns % groups:
            raise damaged
        group_of = torch.arange(columns) // (columns // groups)
    elif group_of.shape != (columns,) or not 0 <= group_of.min() <= group_of.max() < groups:
        raise damaged
    if packed_zeros is None:
        zero_points = torch.full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8)
    elif packed_zeros.shape == (*rows[:-1], math.ceil(rows[-1] * bits / 32), groups):  # these are packed down the rows
        zero_points = _unpacked(packed_zeros.mT, bits, rows[-1]).mT
    else:
        raise damaged
    words, scales, zero_points = (each.flatten(0, -2) for each in (words, scales, zero_points))
    return _PackedMatrix(shape, bits, words, scales, zero_points, group_of.long())


def _unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """int32 [..., words] -> uint8 [..., count]. A word holds its codes from the low bits up."""
    codes = words.reshape(-1).view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1)
    return codes.view(*words.shape[:-1], -1)[..., :count]


def _fits_float16(values: Tensor) -> bool:
    return bool(((values.half().float() - values.float()).abs() <= _FLOAT16_NOISE).all())
