"""How much each matrix's errors would change the model's predictions, from one backward pass over the texts.

The labels are drawn from the model's own predictions. The squared gradients then estimate the Fisher information,
which is the curvature of the KL divergence. An error ΔW adds about ½ Σ (g · ΔW x)² to that divergence, over the tokens,
where x is a token's input and g the gradient at its output.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ...errors import NumericalError
from ...model import Backbone
from ...model.heap import trimming_heap
from ...model.weights import Embedding, Matrix, Routed
from .texts import Row

HEAD_PATH = "lm_head"
_LOGIT_ROWS = 64  # at once: 67 MB with Gemma's vocabulary


@dataclass
class Gradients:
    """By each matrix's path in the model. Its Fisher information is about outer(rows, columns) / sum(rows)."""

    tokens: dict[str, Tensor] = field(default_factory=dict)  # |g|² for each input, in the order of the calls
    rows: dict[str, Tensor] = field(default_factory=dict)  # Σ g² |x|²
    columns: dict[str, Tensor] = field(default_factory=dict)  # Σ |g|² x²

    def as_tensors(self) -> dict[str, Tensor]:
        return {f"{kind}/{path}": tensor for kind, own in vars(self).items() for path, tensor in own.items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Gradients":
        gradients = cls()
        for name, tensor in tensors.items():
            kind, _, path = name.partition("/")
            getattr(gradients, kind)[path] = tensor
        return gradients


def measure_gradients(model: Backbone, rows: Iterable[Row]) -> Gradients:
    """The model is the calibration's own, and is left frozen."""
    recorder = _Recorder()
    generator = torch.Generator().manual_seed(0)
    model.requires_grad_(False).train()  # in which products with packed weights are fastest
    model.gradient_checkpointing = True
    for row in rows:
        with trimming_heap(model, len(row.positions)):
            _backpropagate(model, row, recorder, generator)
    model.gradient_checkpointing = False
    model.eval()
    return recorder.result()


@torch.enable_grad()
def _backpropagate(model: Backbone, row: Row, recorder: "_Recorder", generator: torch.Generator) -> None:
    with ExitStack() as hooks:  # they are gone when the backward pass runs each layer again
        for path, module in model.named_modules():
            if isinstance(module, Matrix):
                hooks.enter_context(module.register_forward_hook(partial(recorder.watch, path)))
        hidden = row.hidden_states(model)[0]
        gradient = torch.cat([_head_gradient(model, part, generator) for part in hidden.split(_LOGIT_ROWS)])
    hidden.backward(gradient)


def _head_gradient(model: Backbone, hidden: Tensor, generator: torch.Generator) -> Tensor:
    """For hidden [tokens, hidden], the gradient of the log-likelihood of a token that is drawn after each."""
    hidden = hidden.detach().requires_grad_()
    logits = model.logits(hidden)
    if not logits.isfinite().all():
        raise NumericalError("the model produced NaN or infinite logits for the calibration's text")
    # Tiny probabilities would become subnormal numbers, with which a CPU is very slow.
    probabilities = torch.threshold(logits.detach().softmax(-1), 1e-12, 0)
    sums = probabilities.cumsum(-1)
    draws = torch.rand(len(hidden), 1, generator=generator).to(sums) * sums[:, -1:]
    drawn = (sums < draws).sum(-1, keepdim=True)
    (gradient,) = torch.autograd.grad(logits, hidden, probabilities.scatter_add(1, drawn, -torch.ones_like(draws)))
    return gradient


class _Recorder:
    def __init__(self) -> None:
        self._gradients = Gradients()
        self._tokens: dict[str, list[Tensor]] = defaultdict(list)

    def watch(self, path: str, module: Matrix, args: tuple, output: Tensor) -> None:
        if isinstance(module, Embedding):
            output.requires_grad_().register_hook(partial(self._add_lookups, path, module, args[0]))
            return
        weights = output.new_zeros(output.shape[:-1].numel())  # they stay 0 if no prediction depends on this call
        self._tokens[path].append(weights)
        if output.requires_grad:
            squares = args[0].detach().square().bfloat16()  # kept for every layer at once
            output.register_hook(partial(self._add_products, path, module, squares, args[1:], weights))

    def result(self) -> Gradients:
        tokens = {path: torch.cat(calls) for path, calls in self._tokens.items()}
        tensors = Gradients(tokens, self._gradients.rows, self._gradients.columns).as_tensors()
        broken = [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
        if broken:
            raise NumericalError(f"the gradient at {broken[0].partition('/')[2]} is NaN or infinite")
        return Gradients.from_tensors({name: tensor.cpu() for name, tensor in tensors.items()})

    def _add_products(
        self, path: str, module: Matrix, x_squares: Tensor, routing: tuple, weights: Tensor, gradient: Tensor
    ) -> None:
        x_squares = x_squares.float().expand(*gradient.shape[:-1], -1).flatten(0, -2)
        g_squares = gradient.square().flatten(0, -2)
        weights.copy_(g_squares.sum(1))
        by_token = g_squares.mul_(x_squares.sum(1, keepdim=True))
        if isinstance(module, Routed):
            chosen, *which = routing
            part, parts = which or (0, 1)
            by_matrix = by_token.new_zeros(module.count * parts, by_token.shape[1])
            rows = by_matrix.index_add_(0, chosen.flatten().long() * parts + part, by_token).flatten()
        else:
            rows = by_token.sum(0)
        self._add(path, module, rows, weights @ x_squares)

    def _add_lookups(self, path: str, module: Embedding, ids: Tensor, gradient: Tensor) -> None:
        """A lookup is the product of a one-hot vector with the table."""
        squares = gradient.square().flatten(0, -2)
        rows = squares.new_zeros(module.num_embeddings).index_add_(0, ids.flatten(), squares.sum(1))
        self._add(path, module, rows, squares.sum(0))

    def _add(self, path: str, module: Matrix, rows: Tensor, columns: Tensor) -> None:
        factor = getattr(module, "scale", 1) ** 2  # a table, and some heads, scale their output
        totals = self._gradients
        totals.rows[path] = totals.rows.get(path, 0) + factor * rows
        totals.columns[path] = totals.columns.get(path, 0) + factor * columns
