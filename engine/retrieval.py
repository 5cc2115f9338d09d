"""The checked prompts for embedding and for ranking, whoever asks."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..text.embedding import Recipe, are_parts, fitted, read_input, read_pairs
from ..text.prompt import Prompt
from ..text.reader import PromptReader
from .engine import Engine


def embedding_prompts(
    engine: Engine,
    reader: PromptReader,
    recipe: Recipe,
    inputs: Iterable[Any],
    task: str | None,
    truncate: bool,
    special: bool | None = False,
    numbers: Sequence[int] = (),
) -> list[Prompt]:
    """numbers: by which an error names the inputs; by default, their indices."""
    engine.model.config.require_embedding("embed")
    prefix = recipe.prefix(task)
    limit = min(engine.limit, recipe.limit or engine.limit)
    room = None if truncate else limit
    # Ids and prompts are final, and so get no prompt unasked.
    prefixes = ((each, prefix if task or isinstance(each, str) or are_parts(each) else "") for each in inputs)
    prompts = [read_input(reader, each, own, recipe.lowercases, special, room) for each, own in prefixes]
    return fitted(prompts, limit, truncate, engine.tokenizer, numbers)


def ranking_prompts(
    engine: Engine,
    reader: PromptReader,
    recipe: Recipe,
    query: Any,
    documents: Any,
    truncate: bool,
    numbers: Sequence[int] = (),
) -> list[Prompt]:
    engine.model.config.require_ranking("rank documents")
    room = min(engine.limit, recipe.limit or engine.limit)
    return fitted(read_pairs(reader, recipe, query, documents, room), room, truncate, engine.tokenizer, numbers)
