"""Reading a prompt: from text, token ids or chat messages to a checked `Prompt`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from torch import Tensor

from ..errors import ChatTemplateError, InvalidArgument, ModelNotFound, PromptTooLong
from ..errors.checks import check_int, token_ids
from .chat import ChatTemplate
from .chat_options import THINKING, ChatSettings
from .messages import Messages
from .parts import Medium, PromptLayout, Slots, refuse_media
from .prompt import Prompt
from .special import encode_continuation, encode_prompt, reads_markers
from .templates.builtin import BUILTIN_TEMPLATES
from .tokenizer import Tokenizer
from .tools.syntax import COMMON

PromptLike = str | Sequence[int] | np.ndarray | Tensor | Prompt


@dataclass
class PromptReader:
    """Makes prompts for one model.

    `special` defaults to False and not None, so that a server does not warn about markers in its clients' text.
    """

    model_name: str
    vocab_size: int
    hidden_size: int
    own_tokenizer: Tokenizer | None
    own_template: ChatTemplate | None
    chosen_template: ChatTemplate | None = None  # the user's, which outranks any other
    adapter_template: ChatTemplate | None = None
    slots_of: Callable[[Medium, int | None], Slots] = refuse_media  # given the room in tokens, if that is limited
    source_ending: tuple[int, int] | None = None  # an encoder-decoder's ids that end the source and start the reply

    @property
    def tokenizer(self) -> Tokenizer:
        if self.own_tokenizer is None:
            raise ModelNotFound(
                f"{self.model_name} has no tokenizer (in a folder: tokenizer.json or tokenizer.model), "
                "so only lm.model and lm.context() work"
            )
        return self.own_tokenizer

    @property
    def template(self) -> ChatTemplate | None:
        return self.other_template or self.own_template

    @property
    def other_template(self) -> ChatTemplate | None:
        """The template that overrides the checkpoint's own, if any."""
        return self.chosen_template or self.adapter_template

    def required_template(self) -> ChatTemplate:
        if self.template is None:
            raise ChatTemplateError(
                f"{self.model_name} has no chat template, so it is probably a base model. "
                f"Use generate, or load it with a chat template: {', '.join(BUILTIN_TEMPLATES)} or a file"
            )
        return self.template

    def read(self, given: PromptLike | Messages, special: bool | None = False, room: int | None = None) -> Prompt:
        if is_chat(given):
            return self.chat(cast(Messages, given), self.chat_settings({"special": special}), room)
        return self.plain(cast(PromptLike, given), special)

    def plain(self, given: PromptLike, special: bool | None = False) -> Prompt:
        """From text, ids or a `Prompt`. For an encoder-decoder, it appends what is missing of `source_ending`."""
        prompt = self._checked(given, special)
        if self.source_ending is None:
            return prompt
        end, start = self.source_ending
        given_ending = prompt.ids[prompt.ids.index(end) :] if end in prompt.ids else []
        if len(given_ending) > 1 and given_ending[1] != start:
            raise InvalidArgument(f"the id {end} ends this model's source, and only the start token {start} may follow")
        return prompt + Prompt(self.source_ending[len(given_ending) :])

    def _checked(self, given: PromptLike, special: bool | None = False) -> Prompt:
        first = given[0] if isinstance(given, list | tuple) and given else given
        is_list_of_texts = isinstance(first, str) and not isinstance(given, str)
        if first is None or isinstance(first, Mapping) or is_list_of_texts:
            raise InvalidArgument("a prompt is one text or a list of token ids; for messages, use chat")
        if not isinstance(given, Prompt):
            ids = encode_prompt(self.tokenizer, given, special) if isinstance(given, str) else given
            return Prompt(token_ids(ids, self.vocab_size))
        for span in given.spans:
            width = span.embeddings.shape[1]
            if width != self.hidden_size:
                raise InvalidArgument(f"{span} has embeddings of width {width}, but the model's are {self.hidden_size}")
        return Prompt(token_ids(given.ids, self.vocab_size), given.spans)

    def chat_settings(self, given: Mapping[str, Any]) -> ChatSettings:
        """From `special` and the `ChatOptions` among a call's options."""
        if given.get("thinking") is True and THINKING not in self.required_template().source:
            raise InvalidArgument(f"{self.model_name} cannot be asked to think: its chat template has no {THINKING}")
        return ChatSettings.checked(
            given,
            reads_markers(given.get("special")),
            lambda: self.required_template().call_syntax(self.tokenizer) or COMMON,
        )

    def chat(self, messages: Messages, chat_settings: ChatSettings | None = None, room: int | None = None) -> Prompt:
        layout = self.layout(messages, chat_settings or self.chat_settings({}), room)
        return self.plain(layout.prompt())

    def layout(self, messages: Messages, chat_settings: ChatSettings, room: int | None = None) -> PromptLayout:
        """room: a prompt with media that has more tokens than this is refused, before any tower runs."""
        taken = 0

        def require_room(tokens: int) -> None:
            if room is not None and tokens > room:
                raise PromptTooLong(
                    f"with its media the prompt has {tokens} tokens or more, but the context holds {room}"
                )

        def slots_of(medium: Medium) -> Slots:
            nonlocal taken
            slots = self.slots_of(medium, None if room is None else room - taken)
            taken += sum(map(len, slots.runs))
            require_room(taken)
            return slots

        layout = self.required_template().layout(messages, self.tokenizer, chat_settings, slots_of)
        require_room(len(layout.ids) if layout.media else 0)
        return layout

    def continuation(self, given: PromptLike, special: bool | None = False) -> Prompt:
        """A prompt that follows another. Text gets no BOS, and no leading space unless it is a decoder's reply."""
        if not isinstance(given, str):
            return self._checked(given)
        if self.source_ending:
            return self._checked(self.tokenizer.encode(given, bos=False, special=reads_markers(special)))
        return self._checked(encode_continuation(self.tokenizer, given, special))

    def one_token(self, name: str, given: str | int) -> int:
        """An id, or a text that is a single token where it follows other text."""
        if not isinstance(given, str):
            return check_int(name, given, 0, self.vocab_size - 1)
        ids = self.continuation(given, special=True).ids
        if len(ids) != 1:
            raise InvalidArgument(f"{name} must be one token, but {given!r:.80} is {len(ids)}: {ids!s:.80}")
        return ids[0]


def is_chat(given: object) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping)


def as_list(given: Any) -> tuple[Sequence[Any], bool]:
    """One prompt or several as a list, and whether they were several."""
    is_text_column = getattr(given, "ndim", 0) == 1 and isinstance(next(iter(given), None), str)  # as in pandas
    if isinstance(given, Iterator) or is_text_column:
        given = list(given)
    if not isinstance(given, list | tuple):
        return [given], False
    if given and _is_id(given[0]):
        return [given], False
    return given, True


def _is_id(item: object) -> bool:
    return isinstance(item, int | float) or (getattr(item, "ndim", None) == 0 and not isinstance(item, str))
