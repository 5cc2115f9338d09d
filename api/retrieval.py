"""The methods of `LM` that embed texts and rank them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from ..engine.retrieval import embedding_prompts, ranking_prompts
from ..errors.checks import whole
from ..text.reader import PromptLike, as_list
from .loaded import Loaded

Pooling = Literal["mean", "last", "cls"]
Embeddable = PromptLike | Mapping[str, Any]
Embeddables = Sequence[Embeddable | Sequence[Mapping[str, Any]]] | Iterator[Embeddable]


class EmbeddingOptions(TypedDict, total=False):
    normalize: bool | None
    task: str | None
    dimensions: int | None
    truncate: bool
    special: bool | None


class Retrieval(Loaded):
    @overload
    def embed(  # type: ignore[overload-overlap]
        self, texts: Embeddable, pooling: Pooling | Literal["none"] | None = ..., **options: Unpack[EmbeddingOptions]
    ) -> Tensor: ...
    @overload
    def embed(
        self, texts: Embeddables, pooling: Pooling | None = ..., **options: Unpack[EmbeddingOptions]
    ) -> Tensor: ...
    @overload
    def embed(
        self, texts: Embeddables, pooling: Literal["none"], **options: Unpack[EmbeddingOptions]
    ) -> list[Tensor]: ...
    def embed(
        self,
        texts: Any,
        pooling: str | None = None,
        *,
        normalize: bool | None = None,
        task: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        special: bool | None = None,
    ) -> Tensor | list[Tensor]:
        """The final hidden states, pooled: float32 [size] on the CPU, or [texts, size] for a list.

        texts: each is a text, ids, a part as in a message, or within a list, a list of parts.
        pooling: "mean", "last", "cls" for the first token, or "none" for [tokens, size], and a list of those.
        normalize: scales each vector to length 1. By default an embedder does both as its makers meant.
        task: "query", "document" or another of the model's, whose prompt then goes before each text.
        dimensions: keeps only the first so many, before it normalizes.
        truncate: drops the end of a text that is too long, which is otherwise an error.
        """
        inputs, several = as_list(texts)
        recipe, width = self._origin.recipe, self.model.config.vector_size
        size = (recipe.dimensions or width) if dimensions is None else whole("dimensions", dimensions, 1, width)
        engine = self._engine("in a hook" if self._engine().is_in_step else "main")
        prompts = embedding_prompts(engine, self._reader, recipe, inputs, task, truncate, special)
        pooling = recipe.pooling if pooling is None else pooling
        if normalize is None and dimensions is None:  # sentence-transformers cuts the vector after it has normalized it
            vectors = [vector[..., :size] for vector in engine.embed(prompts, pooling, recipe.normalize)]
        else:
            vectors = engine.embed(prompts, pooling, recipe.normalize if normalize is None else normalize, size)
        if not several:
            return vectors[0]
        if pooling == "none":
            return vectors
        return torch.stack(vectors) if vectors else torch.empty(0, size)

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> list[float]:
        """A reranker's score for each document, in the order given. The higher, the better it answers the query."""
        engine = self._engine()
        prompts = ranking_prompts(engine, self._reader, self._origin.recipe, query, documents, truncate)
        return [self._origin.recipe.score(logit.item()) for logit in engine.embed(prompts, "cls", normalize=False)]
