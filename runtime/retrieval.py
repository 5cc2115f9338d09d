"""Embedding and ranking, by the settings that came with the model."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ..errors.checks import check_int
from ..text.embedding import are_parts, fitted, read_input, read_pairs
from ..text.prompt import Prompt
from .runtime import Runtime


def embedding_prompts(
    runtime: Runtime,
    inputs: Iterable[Any],
    task: str | None,
    truncate: bool,
    special: bool | None = False,
    numbers: Sequence[int] = (),
) -> list[Prompt]:
    """numbers: by which an error names the inputs; by default, their indices."""
    runtime.model.config.require_embedding("embed")
    pooling_config = runtime.origin.pooling_config
    prefix = pooling_config.prefix(task)
    limit = _token_limit(runtime)
    room = None if truncate else limit
    prompts = []
    for given in inputs:
        # Ids and prompts are final, and so get no prefix unasked.
        takes_prefix = task or isinstance(given, str) or are_parts(given)
        prompts.append(
            read_input(runtime.reader, given, prefix if takes_prefix else "", pooling_config.lowercases, special, room)
        )
    return fitted(prompts, limit, truncate, runtime.tokenizer, numbers)


def vector_size(runtime: Runtime, dimensions: int | None) -> int:
    width = runtime.model.config.vector_size
    if dimensions is None:
        return runtime.origin.pooling_config.dimensions or width
    return check_int("dimensions", dimensions, 1, width)


def embed(
    runtime: Runtime, prompts: list[Prompt], pooling: str, normalize: bool | None, dimensions: int | None
) -> list[Tensor]:
    """For each prompt: [size], or [tokens, size] without pooling."""
    pooling_config = runtime.origin.pooling_config
    size = vector_size(runtime, dimensions)
    engine = runtime.engine("in a hook" if runtime.engine().is_in_step else "main")
    if normalize is None and dimensions is None:  # sentence-transformers cuts the vector after it has normalized it
        return [vector[..., :size] for vector in engine.embed(prompts, pooling, pooling_config.normalize)]
    return engine.embed(prompts, pooling, pooling_config.normalize if normalize is None else normalize, size)


def ranking_prompts(
    runtime: Runtime, query: Any, documents: Any, truncate: bool, numbers: Sequence[int] = ()
) -> list[Prompt]:
    runtime.model.config.require_ranking("rank documents")
    limit = _token_limit(runtime)
    pairs = read_pairs(runtime.reader, runtime.origin.pooling_config, query, documents, limit)
    return fitted(pairs, limit, truncate, runtime.tokenizer, numbers)


def rerank(runtime: Runtime, query: Any, documents: Any, truncate: bool, numbers: Sequence[int] = ()) -> list[float]:
    prompts = ranking_prompts(runtime, query, documents, truncate, numbers)
    logits = runtime.engine().embed(prompts, "cls", normalize=False)
    return [runtime.origin.pooling_config.score(logit.item()) for logit in logits]


def _token_limit(runtime: Runtime) -> int:
    limit = runtime.engine().limit
    return min(limit, runtime.origin.pooling_config.limit or limit)
