"""The model's `attend` over one of transformers' caches, which its beam search and drafts know how to edit."""

from typing import Any

import torch
from torch import Tensor

from ...errors import InvalidArgument
from ...model import Config
from ...model.arguments import check_mask
from ...model.dense_attend import DenseAttend, positions_under


class CachedAttend(DenseAttend):
    """Its tokens are those in the cache, followed by the `new` ones. The mask covers both, as in transformers."""

    def __init__(
        self, config: Config, cache: Any, batch: int, new: int, mask: Tensor | None, keep: Tensor | None, device: Any
    ) -> None:
        if cache.is_compileable:
            raise InvalidArgument("cache must be one that grows, as the default one does, and not a static one")
        self._cache, past = cache, cache.get_seq_length()
        if mask is None:
            mask = torch.ones(batch, past + new, dtype=torch.bool, device=device)
        check_mask(mask, batch, past + new)
        mask = mask.to(device, torch.bool)
        super().__init__(config, positions_under(mask, None), None if keep is None else keep + past, mask=mask)

    def __call__(self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, *args: Any, **options: Any) -> Tensor:
        if k is not None and v is not None:
            k, v = (x.transpose(1, 2) for x in self._cache.update(k.transpose(1, 2), v.transpose(1, 2), layer))
        return super().__call__(layer, q, k, v, *args, **options)
