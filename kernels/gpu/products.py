"""The versions of every kind of product. For few tokens, each is one launch of the same kernel."""

import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..cpu.columns import ColumnCopy
from ..operation import Operation
from ..ops.fused import MAX_LINEARS, Weight
from ..unpack import block_size, codebook, row_width

if TYPE_CHECKING:
    from .backend import GpuBackend

UNIT = 32  # weights; the kernels read rows that are made of whole units
VERSIONS: dict[Operation, Callable[..., Any]] = {}
_DENSE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


class Ending(enum.IntFlag):
    """What happens to the first product before it is stored."""

    SCALED = 1  # by the job's factors
    GELU = 2
    SILU = 4
    GATED = 8  # it is multiplied by the second, which is not stored


class Format(NamedTuple):
    name: str
    block_values: int
    block_bytes: int


def format_of(weight: Tensor, packing: str | None) -> Format:
    return (
        Format(packing, *block_size(packing))
        if packing
        else Format(_DENSE_NAMES[weight.dtype], 1, weight.element_size())
    )


def codebook_of(weight: Tensor, packing: str | None) -> Tensor:
    """A kernel needs some address even for a type that has none."""
    return book if len(book := codebook(packing, weight.device)) else weight.view(torch.uint8)


class Job(NamedTuple):
    """The arguments of the kernel for few tokens. The tuples have MAX_LINEARS entries, of which some may repeat."""

    outs: tuple[Tensor, ...]  # [tokens, rows]
    xs: tuple[Tensor, ...]  # [tokens, width]
    weights: tuple[Tensor, ...]  # as bytes
    codebooks: tuple[Tensor, ...]
    factors: Tensor  # [tokens, rows]
    tokens: int
    ending: int
    choices: int  # two bits for each product, which pick its format
    rows: tuple[int, ...]  # 0 where no product is stored
    units: tuple[int, ...]
    formats: tuple[Format, ...]  # all that is compiled in, so that one binary serves many layers

    @property
    def branch(self) -> tuple:
        return self.ending, self.choices, self.rows.count(0)

    def programs(self, rows: int, tokens: int) -> int:
        return sum(-(-count // rows) for count in self.rows) * -(-self.tokens // tokens)


class Routes(NamedTuple):
    """The arguments of the kernel for experts."""

    out: Tensor  # [choices, rows]
    x: Tensor  # [inputs, width]; neighbouring choices may share one
    weight: Tensor  # as bytes
    codebook: Tensor
    matrices: Tensor  # int32 [choices]: the number of each one's matrix within the weight
    order: Tensor  # int64 [choices]: their places, sorted by matrix
    format: Format

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self[:-1]


def is_aligned(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, at an address that suits the widest loads."""
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def job_for(xs: Sequence[Tensor], weights: Sequence[Weight], ending: int = 0, factors: Tensor | None = None) -> Job:
    stored = 1 if ending & Ending.GATED else len(weights)
    outs = [x.new_empty(len(x), len(weight)) for x, (weight, _) in zip(xs[:stored], weights, strict=False)]
    each_format = [format_of(*weight) for weight in weights]
    formats = tuple(sorted(set(each_format)))
    matrices = [(aligned(weight.detach()), packing) for weight, packing in weights]

    def padded(items: Sequence[Any], filler: Any = None) -> tuple:
        return (*items, *[items[0] if filler is None else filler] * (MAX_LINEARS - len(items)))

    return Job(
        padded(outs),
        padded(xs),
        padded([weight.view(torch.uint8) for weight, _ in matrices]),
        padded([codebook_of(*matrix) for matrix in matrices]),
        outs[0] if factors is None else factors,
        len(xs[0]),
        int(ending) | (factors is not None),
        sum(formats.index(each) << 2 * i for i, each in enumerate(each_format)),
        padded([out.shape[1] for out in outs], 0),
        padded([x.shape[1] // UNIT for x in xs]),
        formats,
    )


def _products(
    backend: "GpuBackend",
    xs: Sequence[Tensor],
    weights: Sequence[Weight],
    dtype: torch.dtype | None,
    ending: int = 0,
    factors: Tensor | None = None,
) -> tuple[Tensor, ...]:
    shapes = [(*x.shape[:-1], len(weight)) for x, (weight, _) in zip(xs, weights, strict=True)]
    for x, weight in zip(xs, weights, strict=True):
        if x.shape[-1] != row_width(*weight):
            raise ValueError(f"the input has {x.shape[-1]} values a row, but the matrix has {row_width(*weight)}")
    if ending & Ending.GATED and shapes[0] != shapes[1]:
        raise ValueError(f"the gate has the shape {shapes[0]}, but the product has {shapes[1]}")
    rows = [aligned(x.float()).view(-1, x.shape[-1]) for x in xs]
    if factors is not None:
        factors = aligned(factors.float().expand(shapes[0])).view(-1, shapes[0][-1])
    few = backend.few_tokens(dtype, xs[0].device)
    if all(0 < len(x) == len(rows[0]) <= few and x.shape[1] % UNIT == 0 for x in rows):
        backend.multiply_few(job := job_for(rows, weights, ending, factors))
        ys = list(job.outs[: 1 if ending else len(xs)])
    else:
        if len(rows[0]) > few and all(x is xs[0] for x in xs):
            ys = backend.multiply_many(rows[0], weights, dtype)
        elif len(xs) > 1:
            ys = [_products(backend, [x], [weight], dtype)[0] for x, weight in zip(rows, weights, strict=True)]
        else:
            ys = [ops.linear.reference(rows[0], *weights[0], torch.float32)]
        if ending:
            ys = [_gated(ys[0], ys[1] if factors is None else factors, bool(ending & Ending.SILU))]
        elif factors is not None:
            ys = [ys[0].mul_(factors)]
    return tuple(y.view(shape) for y, shape in zip(ys, shapes, strict=False))


def _gated(x: Tensor, other: Tensor, is_silu: bool) -> Tensor:
    width = x.shape[1] if x.shape[1] % 256 else 256  # so that one binary serves every width
    return ops.gated(x.view(-1, width), other.view(-1, width), is_silu)


def version(function: Callable[..., Any]) -> None:
    VERSIONS[getattr(ops, function.__name__)] = function


@version
def linear(
    backend: "GpuBackend",
    x: Tensor,
    weight: Tensor,
    packing: str | None,
    dtype: torch.dtype | None,
    gate: Tensor | None = None,
) -> Tensor:
    return _products(backend, [x], [(weight, packing)], dtype, factors=gate)[0]


@version
def sparse_linear(
    backend: "GpuBackend", x: Tensor, weight: Tensor, packing: str | None, dtype: torch.dtype | None, copy: ColumnCopy
) -> Tensor:
    """A copy by columns would need a scale beside each code, and so save no bytes."""
    return _products(backend, [x], [(weight, packing)], dtype)[0]


@version
def linears(backend: "GpuBackend", x: Tensor, weights: tuple[Weight, ...], dtype: torch.dtype | None) -> tuple:
    return _products(backend, [x] * len(weights), weights, dtype)


@version
def separate_linears(
    backend: "GpuBackend", x: Tensor, others: tuple[Tensor, ...], weights: tuple[Weight, ...], dtype: torch.dtype | None
) -> tuple:
    return _products(backend, [x, *others], weights, dtype)


@version
def gated_linear(
    backend: "GpuBackend", x: Tensor, weights: tuple[Weight, Weight], dtype: torch.dtype | None, is_silu: bool
) -> Tensor:
    return _products(backend, [x, x], weights, dtype, Ending.GATED | (Ending.SILU if is_silu else Ending.GELU))[0]


@version
def activated_linear(
    backend: "GpuBackend",
    x: Tensor,
    weight: Tensor,
    packing: str | None,
    dtype: torch.dtype | None,
    is_silu: bool,
    gate: Tensor,
) -> Tensor:
    return _products(backend, [x], [(weight, packing)], dtype, Ending.SILU if is_silu else Ending.GELU, gate)[0]


@version
def routed_linear(
    backend: "GpuBackend",
    x: Tensor,
    weight: Tensor,
    packing: str | None,
    dtype: torch.dtype | None,
    chosen: Tensor,
    experts: int,
    part: int,
    parts: int,
) -> Tensor:
    width, rows = row_width(weight, packing), len(weight) // (experts * parts)
    if width % UNIT or x.shape[-1] != width or x.shape[-2] not in (1, chosen.shape[-1]) or not chosen.numel():
        return ops.routed_linear.reference(x, weight, packing, dtype, chosen, experts, part, parts)
    matrices = chosen.flatten().int().clamp(0, experts - 1) * parts + part  # a check would have to wait for the device
    inputs, stored = aligned(x.float()).view(-1, width), aligned(weight.detach())
    tensors = (inputs, stored.view(torch.uint8), codebook_of(stored, packing), matrices, matrices.argsort())
    out = inputs.new_empty(len(matrices), rows)
    backend.multiply_routed(Routes(out, *tensors, format_of(weight, packing)))
    return out.view(*chosen.shape, rows)
