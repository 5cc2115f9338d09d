"""Comparing two models on a text: perplexity, KL divergence and the error of each layer."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import InvalidArgument
from .lm import LM
from .measure import log_probabilities, perplexity_of


@dataclass(frozen=True)
class Comparison:
    tokens: int
    perplexity_a: float
    perplexity_b: float
    kl_divergence: float  # the mean of KL(A || B), in nats
    kl_divergence_p99: float
    top_token_agreement: float
    layer_errors: list[float] | None  # the mean over tokens of |B - A| / |A|, for each layer's output


def compare(a: LM, b: LM, chunks: Iterable[list[int]], layers: bool = False) -> Comparison:
    """Scores every token but the first of each chunk. `a` is the reference."""
    _check(a, b, layers)
    scores = []
    errors = []
    with _layer_outputs(a, layers) as outputs_a, _layer_outputs(b, layers) as outputs_b:
        for ids in chunks:
            slices_a = log_probabilities(a, ids, "model A")
            slices_b = log_probabilities(b, ids, "model B")
            for (rows_a, targets), (rows_b, _) in zip(slices_a, slices_b, strict=True):
                scores.append(_token_scores(rows_a, rows_b, targets))
                if layers:
                    errors.append(torch.stack(list(map(_relative_errors, outputs_a, outputs_b))))
    loss_a, loss_b, divergence, agrees = torch.cat(scores, 1)
    return Comparison(
        tokens=len(divergence),
        perplexity_a=perplexity_of(loss_a.mean().item()),
        perplexity_b=perplexity_of(loss_b.mean().item()),
        kl_divergence=divergence.mean().item(),
        kl_divergence_p99=divergence.kthvalue(math.ceil(0.99 * len(divergence))).values.item(),
        top_token_agreement=agrees.mean().item(),
        layer_errors=torch.cat(errors, 1).mean(1).tolist() if layers else None,
    )


def _check(a: LM, b: LM, layers: bool) -> None:
    if problem := a.tokenizer.difference(b.tokenizer):
        raise InvalidArgument(f"the models have different tokenizers: {problem}")
    shapes = [f"{c.layers} layers of {c.streams} x {c.hidden_size}" for c in (a.model.config, b.model.config)]
    if layers and shapes[0] != shapes[1]:
        raise InvalidArgument(f"layers cannot be compared: A has {shapes[0]}, and B has {shapes[1]}")


def _token_scores(rows_a: Tensor, rows_b: Tensor, targets: Tensor) -> Tensor:
    """Log-probabilities [tokens, vocab] -> [4, tokens]: the two losses, the divergence, and whether they agree."""
    if rows_a.shape != rows_b.shape:  # files of one model pad the vocabulary differently
        shared = min(rows_a.shape[1], rows_b.shape[1])
        rows_a, rows_b = rows_a[:, :shared].log_softmax(-1), rows_b[:, :shared].log_softmax(-1)
    losses = [-rows.gather(1, targets[:, None])[:, 0] for rows in (rows_a, rows_b)]
    divergence = (rows_a - rows_b).mul_(rows_a.exp()).sum(-1).clamp_min(0)
    return torch.stack([*losses, divergence, rows_a.argmax(-1) == rows_b.argmax(-1)]).double()


def _relative_errors(a: Tensor, b: Tensor) -> Tensor:
    """[..., tokens, hidden] -> [tokens]. By token, or the huge activations of a first token would hide the rest."""
    a, b = (x.movedim(-2, 0).flatten(1) for x in (a, b))
    return ((b - a).norm(dim=1) / a.norm(dim=1).clamp_min(1e-30)).cpu()


@contextmanager
def _layer_outputs(lm: LM, wanted: bool) -> Iterator[list[Tensor]]:
    """Gives a list that holds each layer's latest output."""
    layers = list(lm.model.layers) if wanted else []
    outputs = [torch.empty(0)] * len(layers)

    def keep(layer: torch.nn.Module, args: object, output: Tensor) -> None:
        outputs[layers.index(layer)] = output

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(keep))
        yield outputs
