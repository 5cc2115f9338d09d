"""Embedding and reranking: a model's pooling config, and the prompts that it calls for."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import InvalidArgument, PromptTooLong
from .messages import checked_messages
from .parts import PromptLayout, is_medium
from .prompt import Prompt
from .reader import PromptReader
from .tokenizer import Tokenizer

POOLINGS = ("mean", "last", "cls", "none")
ACTIVATIONS: dict[str, Callable[[float], float]] = {  # by the names of torch's modules
    "Identity": lambda logit: logit,
    "Sigmoid": lambda logit: (1 + math.tanh(logit / 2)) / 2,  # in this form, it cannot overflow
    "Tanh": math.tanh,
}


@dataclass(frozen=True)
class PoolingConfig:
    pooling: str = "mean"
    normalize: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # what goes before a text, by the name of a task
    limit: int | None = None  # the most tokens in a text, if that is below the model's context
    usual_task: str | None = None  # the task when the caller names none
    lowercases: bool = False
    dimensions: int | None = None  # how many of a vector's leading dimensions are kept, after it is normalized
    similarity: str = "cosine"  # how vectors are meant to be compared, in sentence-transformers' words
    activation: str | None = None  # what a reranker's logit goes through

    def prefix(self, task: str | None) -> str:
        """The text that goes before an input. Every model accepts "query" and "document", if only as no prefix."""
        document = self.prompts.get("passage", self.prompts.get("corpus", ""))
        known = {"query": "", "document": document, **self.prompts}
        if task is not None and (not isinstance(task, str) or task not in known):
            raise InvalidArgument(f"task must be one of this model's: {', '.join(known)}; not {task!r:.60}")
        return known.get(task or self.usual_task or "", "")

    @property
    def ignores_length(self) -> bool:
        """Whether its vectors compare the same after they are scaled to length 1."""
        return self.normalize or self.similarity == "cosine"

    def score(self, logit: float) -> float:
        return ACTIVATIONS[self.activation or "Identity"](logit)


def are_parts(given: Any) -> bool:
    """Whether it is a part as in a message, or a list of them."""
    first = given[0] if isinstance(given, list) and given else given
    return isinstance(first, Mapping)


def read_input(
    reader: PromptReader, given: Any, prefix: str, lowercases: bool, special: bool | None, room: int | None
) -> Prompt:
    """The prompt for one input to embed.

    given: what `reader.plain` takes, a part as in a message, or a list of parts.
    room: as in `reader.layout`.
    """
    if are_parts(given):
        parts = [given] if isinstance(given, Mapping) else given
        return _read_parts(reader, parts, prefix, lowercases, room)
    if isinstance(given, str):
        return reader.plain(_cased(prefix + given, lowercases), special)
    if prefix:
        raise InvalidArgument("a task goes only with texts, and not with ids")
    return reader.plain(given, special)


def read_pairs(
    reader: PromptReader, pooling_config: PoolingConfig, query: Any, documents: Any, room: int
) -> list[Prompt]:
    """A reranker's prompts: for each document, the query followed by that document."""
    documents = list(documents) if isinstance(documents, Iterable) and not isinstance(documents, str) else [None]
    if not isinstance(query, str) or not all(isinstance(each, str) for each in documents):
        raise InvalidArgument("rerank takes a text as its query, and a list of texts as its documents")
    query_prompt = reader.plain(_cased(pooling_config.prefix(None) + query, pooling_config.lowercases))
    if len(query_prompt) + 1 >= room:
        raise PromptTooLong(f"the query has {len(query_prompt)} tokens, which leaves no room in the model's {room}")
    ending = Prompt(query_prompt.ids[-1:] if reader.tokenizer.adds_eos else [])
    return [query_prompt + reader.continuation(_cased(each, pooling_config.lowercases)) + ending for each in documents]


def fitted(
    prompts: list[Prompt], room: int, truncate: bool, tokenizer: Tokenizer, numbers: Sequence[int]
) -> list[Prompt]:
    """The prompts, each of at most `room` tokens. A truncated one keeps its final EOS.

    numbers: what to call each prompt in an error message.
    """

    def cut(index: int, prompt: Prompt) -> Prompt:
        if not truncate:
            number = numbers[index] if index < len(numbers) else index
            raise PromptTooLong(
                f"text {number} has {len(prompt)} tokens, but the context holds {room}. Split it, or set truncate"
            )
        ending = prompt.ids[-1:] if prompt.ids[-1] == tokenizer.eos_id else []
        return prompt.cut(room - len(ending)) + Prompt(ending)

    return [prompt if len(prompt) <= room else cut(index, prompt) for index, prompt in enumerate(prompts)]


def _cased(text: str, lowercases: bool) -> str:
    """Lowercases letter by letter, as tokenizers does. On a whole word, `str.lower` changes a final sigma's form."""
    return "".join(map(str.lower, text)) if lowercases else text


def _read_parts(reader: PromptReader, parts: list[Any], prefix: str, lowercases: bool, room: int | None) -> Prompt:
    (message,), media = checked_messages([{"role": "user", "content": parts}], (), mends=False)
    has_text = not all(map(is_medium, parts))
    texts: list[list[str | int]] = [[_cased(prefix, lowercases) if has_text else ""]]
    for part in message["content"]:
        if "text" in part:
            texts[-1].append(_cased(part["text"], lowercases))
        else:
            texts.append([])
    slots = [reader.slots_of(medium, room) for medium in media]
    return reader.plain(PromptLayout.of(texts, slots, reader.tokenizer).prompt())
