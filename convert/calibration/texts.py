"""The calibration's tokens, as the model is called with them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...model import Backbone

ROW_TOKENS = 512  # short texts are packed into rows of up to this many


class Row(NamedTuple):
    """One or more texts. Each begins at position 0, so they do not see each other."""

    ids: Tensor  # [1, tokens]
    positions: Tensor  # [tokens]

    def hidden_states(self, model: Backbone) -> Tensor:
        """[1, tokens, hidden]"""
        return model.hidden_states(self.ids, positions=self.positions)


def packed(texts: list[list[int]]) -> list[Row]:
    groups: list[list[list[int]]] = [[]]
    for text in texts:
        if groups[-1] and sum(map(len, groups[-1])) + len(text) > ROW_TOKENS:
            groups.append([])
        groups[-1].append(text)
    rows = []
    for group in groups:
        ids = torch.tensor([[token for text in group for token in text]])
        rows.append(Row(ids, torch.cat([torch.arange(len(text)) for text in group])))
    return rows
