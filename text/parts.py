"""The parts of a message that hold an image or a sound, and the places that they take in a prompt."""

import base64
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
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
    name: str  # for messages


class Slots(NamedTuple):
    """What a medium becomes: a run of ids for an image, or for each clip of a sound."""

    runs: list[list[int]]  # in each, a span follows the first id
    margin: str  # the text before and after each
    embed: Callable[[], Sequence[Tensor]]  # runs the tower: [tokens, hidden] for each span


@dataclass
class PromptLayout:
    """A prompt whose towers have yet to run."""

    ids: list[int]
    media: list[tuple[Slots, list[int]]] = field(default_factory=list)  # each with the starts of its spans

    @classmethod
    def of(cls, texts: list[list[str | int]], media: list[Slots], tokenizer: Tokenizer) -> "PromptLayout":
        """texts: the text and the markers before, between and after the media."""
        parts = list(texts[0])
        for number, (slots, text) in enumerate(zip(media, texts[1:], strict=True)):
            place: list[str | int] = [slots.margin, -1 - number, slots.margin]
            parts += place * len(slots.runs) + text
        # Text is joined first, since newlines that meet are one token.
        joined = (["".join(run)] if kind is str else run for kind, run in groupby(parts, type))  # type: ignore[arg-type]
        layout = cls([], [(slots, []) for slots in media])
        for token in tokenizer.encode_parts(chain.from_iterable(joined), bos=True):
            if token < 0:
                slots, starts = layout.media[-1 - token]
                starts.append(len(layout.ids) + 1)
            layout.ids += slots.runs[len(starts) - 1] if token < 0 else [token]
        return layout

    def spans(self, before: float = float("inf")) -> Iterator[tuple[int, Tensor]]:
        """The start and the embeddings of each span, for the media that begin before that token."""
        for slots, starts in self.media:
            if starts[0] < before:
                yield from zip(starts, slots.embed(), strict=True)

    def prompt(self) -> Prompt:
        return Prompt(self.ids, [Span(*each) for each in self.spans()])


def refuse_media(medium: Medium, room: int | None = None) -> Slots:
    raise MissingTower(f"{medium.name} needs a tower: images and audio are not supported here")


def is_medium(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("type"), str) and part["type"] in _TYPES


def medium_of(part: Mapping[str, Any], where: str) -> Medium:
    """Of a part as transformers or OpenAI's clients write it."""
    kind = _TYPES[part["type"]]
    name = f"the {kind} in {where}"
    source = next((part[key] for key in (part["type"], "path", "url") if part.get(key) is not None), None)
    if isinstance(source, Mapping) and part["type"] != kind:
        data = source.get("data")
        source = f"data:;base64,{data}" if isinstance(data, str) and not is_inline(data) else data or source.get("url")
    return Medium(kind, source, name)


def media_in(content: object, where: str) -> list[Medium]:
    return [medium_of(part, where) for part in content if is_medium(part)] if isinstance(content, list) else []


def is_inline(source: object) -> bool:
    return isinstance(source, str) and bool(_DATA_URL.match(source))


def data_url(data: bytes) -> str:
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
