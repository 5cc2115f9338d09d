"""Image and audio parts of a message, and the layout of a prompt that has them."""

import base64
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import MissingTower
from .prompt import Prompt, Span
from .tokenizer import Tokenizer

KINDS = ("image", "audio")
_TYPES = {"image": "image", "image_url": "image", "audio": "audio", "input_audio": "audio", "audio_url": "audio"}
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.I)


class Medium(NamedTuple):
    kind: str  # one of KINDS
    source: Any
    name: str  # for error messages


class Slots(NamedTuple):
    """A medium's place in a prompt: one run of token ids for an image, or one for each clip of a sound."""

    runs: list[list[int]]  # each starts with a begin marker, and the span of embeddings starts right after that
    margin: str  # the text before and after each run
    embed: Callable[[], Sequence[Tensor]]  # runs the tower: [tokens, hidden] for each span


@dataclass
class PromptLayout:
    """A prompt's ids and the places of its media, before the towers have computed any embeddings."""

    ids: list[int]
    media: list[tuple[Slots, list[int]]] = field(default_factory=list)  # each with the starts of its spans

    @classmethod
    def of(cls, texts: list[list[str | int]], media: list[Slots], tokenizer: Tokenizer) -> "PromptLayout":
        """texts: the text and the markers before, between and after the media."""
        parts = list(texts[0])
        for number, (slots, text) in enumerate(zip(media, texts[1:], strict=True)):
            placeholder = -1 - number  # negative, so that it is no token's id
            for _ in slots.runs:
                parts += [slots.margin, placeholder, slots.margin]
            parts += text
        layout = cls([], [(slots, []) for slots in media])
        for token in tokenizer.encode_parts(_join_adjacent_texts(parts), bos=True):
            if token >= 0:
                layout.ids.append(token)
                continue
            slots, starts = layout.media[-1 - token]
            run = slots.runs[len(starts)]
            starts.append(len(layout.ids) + 1)
            layout.ids += run
        return layout

    def spans(self, before: float = float("inf")) -> Iterator[tuple[int, Tensor]]:
        """The start and the embeddings of each span, for the media that begin before that token."""
        for slots, starts in self.media:
            if starts[0] < before:
                yield from zip(starts, slots.embed(), strict=True)

    def prompt(self) -> Prompt:
        return Prompt(self.ids, [Span(start, embeddings) for start, embeddings in self.spans()])


def _join_adjacent_texts(parts: list[str | int]) -> Iterator[str | int]:
    """Neighbouring texts must be encoded together, since newlines that meet are one token."""
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            yield "".join(map(str, group))
        else:
            yield from group


def refuse_media(medium: Medium, room: int | None = None) -> Slots:
    raise MissingTower(f"{medium.name} needs a tower: images and audio are not supported here")


def is_medium(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("type"), str) and part["type"] in _TYPES


def medium_of(part: Mapping[str, Any], where: str) -> Medium:
    """The medium of a content part, as transformers or OpenAI's clients write one."""
    kind = _TYPES[part["type"]]
    source = next((part[key] for key in (part["type"], "path", "url") if part.get(key) is not None), None)
    is_openai_part = part["type"] != kind  # such as "image_url" or "input_audio"
    if is_openai_part and isinstance(source, Mapping):
        source = _from_openai_field(source)
    return Medium(kind, source, f"the {kind} in {where}")


def _from_openai_field(wrapper: Mapping[str, Any]) -> Any:
    """The source in {"url": ...} or {"data": ...}, where the data may be bare base64."""
    data = wrapper.get("data")
    if isinstance(data, str) and not is_inline(data):
        return f"data:;base64,{data}"
    return data or wrapper.get("url")


def media_in(content: object, where: str) -> list[Medium]:
    if not isinstance(content, list):
        return []
    return [medium_of(part, where) for part in content if is_medium(part)]


def is_inline(source: object) -> bool:
    return isinstance(source, str) and bool(_DATA_URL.match(source))


def data_url(data: bytes) -> str:
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
