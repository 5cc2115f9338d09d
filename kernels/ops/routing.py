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


def _softmax_example(sample: Sample) -> tuple:
    among_all = sample.tokens > 1  # so that both ways are checked
    return sample.normal(sample.tokens, 37), _choices(sample, 37, 5), sample.normal(37), among_all


@operation(_softmax_example, shape=lambda scores, chosen, *_: chosen.shape)
def chosen_softmax(scores: Tensor, chosen: Tensor, scales: Tensor | None, among_all: bool) -> Tensor:
    """The share [..., count] of each chosen expert, times its entry in scales [experts].

    among_all: whether the softmax is over all of scores [..., experts], or only over the chosen.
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
    experts, chosen, part, parts = 4, 2, 1, 2
    inputs = chosen if sample.tokens % 2 else 1  # so that both ways are checked
    x = sample.normal(sample.tokens, inputs, sample.width)
    weight = sample.weight()
    rows = len(weight) - len(weight) % (experts * parts)
    return x, weight[:rows], sample.packing, sample.dtype, _choices(sample, experts, chosen), experts, part, parts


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
    rows = len(weight) // (experts * parts)
    picks = chosen.flatten().long()
    inputs = x.expand(*chosen.shape, -1).flatten(0, -2)  # [picks, in]
    matrices = weight.unflatten(0, (experts, parts, rows))[:, part]
    # A traced or compiled step must make the same calls whatever is chosen.
    is_traced = torch.compiler.is_compiling() or is_transformed() or has_torch_function((x,))
    if len(picks) and not is_traced and (x.is_cpu or x.requires_grad):
        out = _grouped_by_expert(inputs, matrices, picks, packing, dtype)
    elif len(picks) <= experts and not x.is_cpu:  # gathering a matrix for each pick reads less than all experts do
        places = (picks[:, None] * parts + part) * rows + torch.arange(rows, device=x.device)
        out = embedding(places, weight, packing) @ inputs.unsqueeze(-1)
    else:  # every expert multiplies every input
        out = inputs.new_zeros(len(picks), rows)
        for expert, matrix in enumerate(matrices.unbind()):
            out = linear(inputs, matrix, packing, dtype).where((picks == expert)[:, None], out)
    return out.view(*chosen.shape, rows)


def _grouped_by_expert(
    inputs: Tensor, matrices: Tensor, picks: Tensor, packing: str | None, dtype: torch.dtype | None
) -> Tensor:
    """One product for each expert in use. inputs [picks, in] and matrices [experts, out, in] -> [picks, out]"""
    used, counts = (each.tolist() for each in picks.unique(return_counts=True))
    if used[0] < 0 or used[-1] >= len(matrices):
        raise InvalidArgument(f"the experts are 0 to {len(matrices) - 1}, but those chosen are {used}")
    order = picks.argsort(stable=True)
    groups = inputs[order].split(counts)
    matrix_of = matrices.unbind()
    products = [linear(group, matrix_of[expert], packing, dtype) for expert, group in zip(used, groups, strict=True)]
    return torch.cat(products)[order.argsort()]
