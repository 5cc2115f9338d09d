"""Records as token ids, with the tokens that count in the loss."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..convert.caveats import warn
from ..engine.prefixes import common_length
from ..errors import ChatTemplateError, InvalidArgument
from ..text import ChatTemplate, Tokenizer
from .records import Record

_REPLYING_ROLES = ("assistant", "model")


class Example(NamedTuple):
    ids: np.ndarray  # int32 [tokens]
    scored: np.ndarray  # bool [tokens]: whether predicting the token counts. The first never does


def tokenize(
    records: list[Record], tokenizer: Tokenizer, template: Callable[[], ChatTemplate], length: int, vocabulary: int
) -> list[Example]:
    """A text is split into examples of at most `length` tokens. A longer conversation loses its end."""
    examples, cut = [], []
    for where, content, complete in records:
        try:
            if isinstance(content, str):
                found = list(_text_examples(content, complete, tokenizer, length))
            else:
                found = _chat_examples(content, tokenizer, template())
        except (InvalidArgument, ChatTemplateError) as error:
            raise type(error)(f"{where}: {error}") from None
        if outside := [example.ids.max() for example in found if example.ids.max() >= vocabulary]:
            raise InvalidArgument(f"{where}: token id {outside[0]} is outside the model's vocabulary")
        cut += [where] * any(len(example.ids) > length for example in found)
        examples += [Example(ids[:length], scored[:length]) for ids, scored in found if scored[1:length].any()]
    if not examples:
        problem = f"no reply begins within the first {length} tokens" if cut else "the texts are too short"
        raise InvalidArgument(f"there is nothing to learn from: {problem}")
    if cut:
        warn(f"{len(cut)} of the conversations lose what follows their first {length} tokens, such as {cut[0]}")
    return examples


def _text_examples(text: str, complete: bool, tokenizer: Tokenizer, length: int) -> Iterator[Example]:
    ids, bos = tokenizer.encode(text), tokenizer.encode("")
    if complete and text and tokenizer.eos_id is not None:
        ids.append(tokenizer.eos_id)
    for start in range(1, len(ids), length - 1):
        run = (bos or [ids[start - 1]]) + ids[start : start + length - 1]
        yield Example(np.array(run, np.int32), np.arange(len(run)) > 0)


def _chat_examples(messages: list[Any], tokenizer: Tokenizer, template: ChatTemplate) -> list[Example]:
    """Each reply is scored after the prompt that `chat` would give it.

    That makes one example, unless the template writes a turn differently once another follows it.
    """
    template.encode(messages, tokenizer, ask=False)  # checks every message
    examples: list[Example] = []
    for index, message in enumerate(messages):
        if index and message["role"] in _REPLYING_ROLES:
            prompt = np.array(template.encode(messages[:index], tokenizer))
            ids = np.array(template.encode(messages[: index + 1], tokenizer, ask=False), np.int32)
            start = common_length(prompt, ids)
            if len(stops := np.flatnonzero(np.isin(ids[start:], list(tokenizer.stop_ids)))):
                ids = ids[: start + stops[0] + 1]
            scored = np.arange(len(ids)) >= start
            if examples and common_length(examples[-1].ids, ids) == len(examples[-1].ids):
                earlier = examples.pop().scored
                scored[: len(earlier)] |= earlier
            examples.append(Example(ids, scored))
    if not examples:
        raise InvalidArgument('the conversation has no reply to learn from: a later message with the role "assistant"')
    return examples
