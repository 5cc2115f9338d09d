"""A mixture of experts: choosing them, their shares, and products with the chosen ones' matrices."""

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from ...errors import InvalidArgument
from ..operation import is_transformed, operation
from ..samples import Sample
from .products import embedding, linear


@operation(lambda s: (s.normal(s.tokens, 37), 5))
def top_k(scores: Tensor, count: int) -> Tensor:
    """[..., experts] -> int32 [..., count]: the places of the highest scores, highest first."""
    return scores.topk(count).indices.int()


def _choices(sample: Sample, experts: int, count: int) -> Tensor:
    return top_k.reference(sample.normal(sample.tokens, experts), count)


@operation(
    lambda s: (s.normal(s.tokens, 37), _choices(s, 37, 5), s.normal(37), s.tokens > 1),
    shape=lambda scores, chosen, *_: chosen.shape,
)
def chosen_softmax(scores: Tensor, chosen: Tensor, scales: Tensor | None, among_all: bool) -> Tensor:
    """The share [..., count] of each chosen expert, times its own of scales [experts].

    among_all: whether all of scores [..., experts] share a total of 1, and not only the chosen.
    """
    places = chosen.long()
    shares = scores.softmax(-1).gather(-1, places) if among_all else scores.gather(-1, places).softmax(-1)
    return shares if scales is None else shares * scales[places]


@operation(
    lambda s: (s.normal(s.tokens, 3, s.width), s.normal(s.tokens, 3)), shape=lambda x, _: (*x.shape[:-2], x.shape[-1])
)
def weighted_sum(x: Tensor, shares: Tensor) -> Tensor:
    """x [..., count, width] and shares [..., count] -> [..., width]"""
    return (x * shares.unsqueeze(-1)).sum(-2)


def _routed_example(sample: Sample) -> tuple:
    x, weight = sample.normal(sample.tokens, 1 + sample.tokens % 2, sample.width), sample.weight()
    return x, weight[: len(weight) // 8 * 8], sample.packing, sample.dtype, _choices(sample, 4, 2), 4, 1, 2


def _routed_shape(
    x: Tensor, weight: Tensor, packing: object, dtype: object, chosen: Tensor, experts: int, part: int, parts: int
) -> tuple[int, ...]:
    return *chosen.shape, len(weight) // (experts * parts)


@operation(_routed_example, [torch.bfloat16, "Q4_K", "Q5_0"], _routed_shape)
def routed_linear(
    x: Tensor,
    weight: Tensor,
    packing: str | None,
    dtype: torch.dtype | None,
    chosen: Tensor,
    experts: int,
    part: int,
    parts: int,
) -> Tensor:
    """`linear` with a matrix for each of chosen [..., count]. x [..., count or 1, in] -> [..., count, out]

    weight: [experts * parts * out, in]. Each expert has `parts` matrices in a row, and this takes the one at `part`.
    """
    rows, picks = len(weight) // (experts * parts), chosen.flatten().long()
    inputs, shape = x.expand(*chosen.shape, -1).flatten(0, -2), (*chosen.shape, rows)
    matrices = weight.unflatten(0, (experts, parts, rows))[:, part]
    # A recorded or compiled step must do the same whatever is chosen.
    is_fixed = torch.compiler.is_compiling() or is_transformed() or has_torch_function((x,))
    if len(picks) and not is_fixed and (x.is_cpu or x.requires_grad):
        used, counts = (each.tolist() for each in picks.unique(return_counts=True))
        if not 0 <= used[0] <= used[-1] < experts:
            raise InvalidArgument(f"the experts are 0 to {experts - 1}, but those chosen are {used}")
        order, own = picks.argsort(stable=True), matrices.unbind()
        groups = zip(used, inputs[order].split(counts), strict=True)
        return torch.cat([linear(group, own[e], packing, dtype) for e, group in groups])[order.argsort()].view(shape)
    if len(picks) <= experts and not x.is_cpu:
        places = (picks[:, None] * parts + part) * rows + torch.arange(rows, device=x.device)
        return (embedding(places, weight, packing) @ inputs.unsqueeze(-1)).view(shape)
    out = inputs.new_zeros(len(picks), rows)
    for expert, matrix in enumerate(matrices.unbind()):
        out = linear(inputs, matrix, packing, dtype).where((picks == expert)[:, None], out)
    return out.view(shape)
