"""The logit lens: a layer's output, read through the model's final norm and output head."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..model import Backbone
from ..model.loss import rows_at_once
from . import plots
from .display import lens_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Lens:
    layers: list[int]
    tokens: list[str]  # of the prompt
    ids: Tensor  # [layers, tokens, top]: the likeliest next tokens
    probabilities: Tensor  # [layers, tokens, top]
    texts: list[list[list[str]]]  # of `ids`

    def __repr__(self) -> str:
        guesses = ", ".join(f"{layer}: {row[-1][0]!r}" for layer, row in zip(self.layers, self.texts, strict=True))
        return f"Lens(after {self.tokens[-1]!r}, by layer: {guesses})"

    def _repr_html_(self) -> str:
        return lens_table(self.layers, self.tokens, self.texts, self.probabilities.tolist())

    def plot(self, last: int = 16) -> "Figure":
        """The likeliest next token by layer, for the `last` tokens of the prompt."""
        best = [[choices[0] for choices in row] for row in self.texts]
        return plots.lens(self.layers, self.tokens, best, self.probabilities[..., 0], last)


@torch.no_grad()
def layer_logits(model: Backbone, output: Tensor) -> Tensor:
    """[tokens, hidden], or AltUp's [streams, tokens, hidden] -> [tokens, vocab]"""
    return model.logits(model.norm(model.from_streams(output)))


def top_predictions(model: Backbone, outputs: list[Tensor], top: int) -> tuple[Tensor, Tensor]:
    """Ids and probabilities, each [layers, tokens, top] on the CPU. Only a slice of the logits exists at a time."""
    slices = torch.cat(outputs, -2).split(rows_at_once(model.config), -2)
    best = [layer_logits(model, rows).softmax(-1).topk(top) for rows in slices]
    shape = (len(outputs), -1, top)
    ids = torch.cat([each.indices for each in best]).view(shape).cpu()
    probabilities = torch.cat([each.values for each in best]).view(shape).cpu()
    return ids, probabilities
