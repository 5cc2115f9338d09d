"""Records as token ids, with the tokens that count in the loss."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...convert import warn
from ...engine.scheduling.prefixes import common_length
from ...errors import ChatTemplateError, FileAccessError, InvalidArgument
from ...text import Tokenizer
from ...text.framing import THINKING, Framing
from ...text.messages import standard_role, text_of
from ...text.prompt import Prompt
from ...text.reader import PromptReader
from ...text.special import reads_markers, warn_of_markers
from ...text.thinking import as_written, knows_thoughts
from .records import Record


class Example(NamedTuple):
    ids: np.ndarray  # int32 [tokens]
    scored: np.ndarray  # bool [tokens]: whether predicting the token counts. The first never does
    embedded: Mapping[int, Tensor] = {}  # as `Prompt.embedded` gives them

    def cut(self, length: int) -> "Example":
        embedded = {place: row for place, row in self.embedded.items() if place < length}
        return Example(self.ids[:length], self.scored[:length], embedded)


_LastReply = Callable[[list[Any]], Example]
"""A conversation that ends in a reply, as an example in which only that reply is scored."""


def tokenize(records: list[Record], reader: PromptReader, length: int, special: bool | None = None) -> list[Example]:
    """A text is split into examples of at most `length` tokens. A longer conversation loses its end."""
    examples, cut, tokenizer = [], [], reader.tokenizer
    as_tokens, watching = reads_markers(special), special is None
    for where, content, complete in records:
        try:
            if reader.source_ending:
                found = [_source_and_target(content, reader, as_tokens)]
            elif isinstance(content, Prompt):
                found = [_given(_scored_from(1, reader.plain(content).ids), content.embedded())] if content else []
            elif isinstance(content, str):
                found = list(_text_examples(content, complete, tokenizer, length, as_tokens))
            elif as_tokens and _is_rendered(content, tokenizer):
                found = [_rendered_example(content[0]["content"], content[1]["content"], tokenizer)]
            else:
                found = _chat_examples(content, reader, length, as_tokens)
        except (InvalidArgument, ChatTemplateError, FileAccessError) as error:
            raise type(error)(f"{where}: {error}") from None
        if watching and not isinstance(content, Prompt):  # one warning speaks for the whole data set
            texts = [content] if isinstance(content, str) else [text_of(each.get("content") or "") for each in content]
            watching = not warn_of_markers(tokenizer, "\n".join(texts), where)
        if outside := [example.ids.max() for example in found if example.ids.max() >= reader.vocab_size]:
            raise InvalidArgument(f"{where}: token id {outside[0]} is outside the model's vocabulary")
        cut += [where] * any(len(example.ids) > length for example in found)
        examples += [example.cut(length) for example in found if example.scored[1:length].any()]
    if not examples:
        problem = f"no reply begins within the first {length} tokens" if cut else "the texts are too short"
        raise InvalidArgument(f"there is nothing to learn from: {problem}")
    if cut:
        warn(f"{len(cut)} of the conversations lose what follows their first {length} tokens, such as {cut[0]}")
    return examples


def _scored_from(start: int, ids: list[int]) -> Example:
    return Example(np.array(ids, np.int32), np.arange(len(ids)) >= start)


def _given(example: Example, embedded: Mapping[int, Tensor]) -> Example:
    """Tokens in spans are given and not written, so they are not scored."""
    example.scored[list(embedded)] = False
    return example._replace(embedded=embedded)


def _text_examples(text: str, complete: bool, tokenizer: Tokenizer, length: int, special: bool) -> Iterator[Example]:
    ids, bos = tokenizer.encode(text, special=special), tokenizer.encode("")
    if complete and text and tokenizer.eos_id is not None and ids[-1:] != [tokenizer.eos_id]:
        ids.append(tokenizer.eos_id)
    for start in range(1, len(ids), length - 1):
        yield _scored_from(1, (bos or [ids[start - 1]]) + ids[start : start + length - 1])


def _source_and_target(content: Any, reader: PromptReader, special: bool) -> Example:
    match content:
        case [{"role": "user", "content": str(source)}, {"role": "assistant", "content": str(target)}]:
            asked, reply = reader.plain(source, special).ids, reader.continuation(target, special).ids
            return _scored_from(len(asked), asked + reply + asked[-2:-1])  # both end alike
    raise InvalidArgument('this model writes one text from another, so a record needs a "prompt" and a "completion"')


def _is_rendered(messages: list[Any], tokenizer: Tokenizer) -> bool:
    """Whether this is a prompt that has been through a template, and so ends its own turn, with its completion."""
    match messages:
        case [{"content": str(prompt)}, {"role": "assistant", "content": str()}]:
            return not tokenizer.stop_ids.isdisjoint(tokenizer.markers.split(prompt))
    return False


def _rendered_example(prompt: str, completion: str, tokenizer: Tokenizer) -> Example:
    asked, reply = tokenizer.encode(prompt, special=True), tokenizer.encode_continuation(completion, special=True)
    if tokenizer.stop_ids.isdisjoint(reply):  # it ends as the prompt's last turn does
        reply.append(next(token for token in reversed(asked) if token in tokenizer.stop_ids))
    return _scored_from(len(asked), asked + reply)


def _chat_examples(messages: list[Any], reader: PromptReader, length: int, special: bool) -> list[Example]:
    """Each reply is scored after the prompt that `chat` would give it.

    That makes one example, unless the template writes a turn differently once another follows it.
    """
    whole_turns = Framing(ask=False, special=special)
    has_channel = knows_thoughts(reader.tokenizer) and THINKING in reader.required_template().source

    def last_reply(turns: list[Any]) -> Example:
        reasoning = str(turns[-1].get("reasoning_content") or turns[-1].get("reasoning") or "")
        asking = Framing(special=special, variables={THINKING: True} if reasoning and has_channel else {})
        outline, asked = reader.outline(turns, replace(asking, ask=False)), reader.outline(turns[:-1], asking).ids
        start = common_length(np.array(asked), np.array(ids := outline.ids))
        if has_channel:
            ids, start = asked + as_written(asked, ids[start:], reasoning, reader.tokenizer), len(asked)
        end = next((i + 1 for i in range(start, len(ids)) if ids[i] in reader.tokenizer.stop_ids), len(ids))
        rows = {place: row for at, span in outline.spans(length) for place, row in enumerate(span.cpu(), at)}
        return _given(_scored_from(start, ids[:end]), rows)

    has_media = reader.outline(messages, whole_turns).media  # and this checks every message
    ends = [i + 1 for i, message in enumerate(messages) if i and standard_role(message["role"]) == "assistant"]
    if not ends:
        raise InvalidArgument('the conversation has no reply to learn from: a later message with the role "assistant"')
    whole = None if has_media else _turn_by_turn(messages, ends, last_reply, length)
    return [whole] if whole else _from_every_prefix(messages, ends, last_reply, length)


def _turn_by_turn(messages: list[Any], ends: list[int], last_reply: _LastReply, length: int) -> Example | None:
    """In linear time: each turn is rendered after only the one before it. None if they don't add up to the whole."""
    turns = [last_reply(messages[: ends[0]])]
    if len(ends) == 1:
        return turns[0]
    total, reached = len(turns[0].ids), ends[0]
    for start, middle, end in zip([0, *ends], ends, ends[1:], strict=False):
        if total > length:
            break
        try:
            before, pair = len(last_reply(messages[start:middle]).ids), last_reply(messages[start:end])
        except (ChatTemplateError, InvalidArgument):  # no conversation may start with that turn
            return None
        turns.append(Example(pair.ids[before:], pair.scored[before:]))
        total, reached = total + len(turns[-1].ids), end
    joined = Example(np.concatenate([turn.ids for turn in turns]), np.concatenate([turn.scored for turn in turns]))
    return joined if np.array_equal(joined.ids, last_reply(messages[:reached]).ids) else None


def _from_every_prefix(messages: list[Any], ends: list[int], last_reply: _LastReply, length: int) -> list[Example]:
    examples: list[Example] = []
    for end in ends:
        ids, scored, embedded = last_reply(messages[:end])
        is_beyond_length = len(ids) > length and not scored[:length].any()
        if examples and common_length(examples[-1].ids, ids) == len(examples[-1].ids):
            earlier = examples.pop().scored
            scored[: len(earlier)] |= earlier
        examples.append(Example(ids, scored, embedded))
        if is_beyond_length:  # and so is every later reply
            break
    return examples
