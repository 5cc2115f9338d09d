"""One vector for each text, from the model's final hidden states. No logits are computed."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..errors import InvalidArgument, NumericalError, PromptTooLong
from ..model import Decoder
from .batch import Inputs
from .context import Context

POOLINGS = ("mean", "last", "cls", "none")


class Embedder:
    """Embeds texts in steps of one micro-batch, which short texts share. It has a cache of its own."""

    def __init__(
        self, model: Decoder, cache_dtype: torch.dtype, texts: list[list[int]], pooling: str, limit: int
    ) -> None:
        if pooling not in POOLINGS:
            raise InvalidArgument(f"pooling is one of {', '.join(POOLINGS)}, not {pooling!r}")
        for index, ids in enumerate(texts):
            if not ids:
                raise InvalidArgument(f"text {index} is empty")
            if len(ids) > limit:
                raise PromptTooLong(f"text {index} has {len(ids)} tokens, but the context holds {limit}")
        self._model, self._cache_dtype, self._pooling = model, cache_dtype, pooling
        self._texts = [ids[:1] for ids in texts] if pooling == "cls" else texts
        self.tokens = sum(map(len, self._texts))
        self._parts: list[list[Tensor]] = [[] for _ in texts]

    def steps(self) -> Iterator[None]:
        # The cache takes memory only as it is used, and each text leaves it when it is done.
        context = Context(self._model, 2**30, self._cache_dtype, keep_window=False)
        lengths = np.array([len(ids) for ids in self._texts], np.int64)
        tokens = np.array([token for ids in self._texts for token in ids], np.int64)
        seqs, is_last = np.repeat(np.arange(len(lengths)), lengths), np.zeros(len(tokens), bool)
        is_last[np.cumsum(lengths) - 1] = True
        wanted = is_last if self._pooling == "last" else np.ones(len(tokens), bool)
        for start in range(0, len(tokens), context.micro_batch):
            part = slice(start, start + context.micro_batch)
            states = context._run(Inputs(tokens[part], seqs[part], None, None, wanted[part]), hidden=True).cpu()
            owners, counts = np.unique(seqs[part][wanted[part]], return_counts=True)
            for seq, rows in zip(owners.tolist(), states.split(counts.tolist()), strict=True):
                self._parts[seq].append(rows.clone() if self._pooling == "none" else rows.sum(0, keepdim=True))
            for seq in seqs[part][is_last[part]].tolist():
                context.cache.seq_rm(seq)
            yield

    def results(self, normalize: bool) -> list[Tensor]:
        """After the last step: [hidden] for each text, or [tokens, hidden] without pooling."""
        vectors = [torch.cat(parts) for parts in self._parts]
        if self._pooling != "none":
            counts = [len(ids) if self._pooling == "mean" else 1 for ids in self._texts]
            vectors = [rows.sum(0) / count for rows, count in zip(vectors, counts, strict=True)]
        if not all(vector.isfinite().all() for vector in vectors):
            raise NumericalError("the model produced NaN or infinite hidden states")
        return [torch.nn.functional.normalize(vector, dim=-1) for vector in vectors] if normalize else vectors
