"""The model's `attend` over one of transformers' caches, which its beam search and drafts know how to edit."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ...model import Decoder
from ...model.arguments import check_mask
from ...model.dense_attend import DenseAttend, positions_under


def attend_after(
    cache: Cache, decoder: Decoder, batch: int, new: int, mask: Tensor | None, keep: Tensor | None
) -> DenseAttend:
    """Attention over the tokens in the cache, followed by the `new` ones. The mask covers both, as in transformers."""
    past = cache.get_seq_length()
    if mask is None:
        mask = torch.ones(batch, past + new, dtype=torch.bool, device=decoder.device)
    check_mask(mask, batch, past + new)
    mask = mask.to(decoder.device, torch.bool)
    if keep is not None:
        keep = keep + past
    return DenseAttend(decoder.config, positions_under(mask, None), keep, mask=mask)


def cached_attend(
    cache: Cache, dense: DenseAttend, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, **options: Any
) -> Tensor:
    """Adds k and v [batch, tokens, kv heads, size] to the cache, and attends over all that it holds."""
    if k is not None and v is not None:
        keys, values = cache.update(k.transpose(1, 2), v.transpose(1, 2), layer)
        k, v = keys.transpose(1, 2), values.transpose(1, 2)
    return dense(layer, q, k, v, **options)
