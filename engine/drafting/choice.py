"""From the `draft` option to a drafter."""

from typing import Literal

from ...errors import InvalidArgument
from ...model import Backbone
from ..engine import Engine
from .assistant import AssistantDrafter
from .draft_model import ModelDrafter
from .drafter import Drafter
from .ngram import NgramDrafter


def choose_drafter(source: object, main: Engine) -> Drafter | Literal["auto"] | None:
    """source: False, "auto", "ngram", Gemma 4's drafter, or the engine of another model."""
    if source is False:
        return None
    if source == "auto":
        return "auto"  # each request gets a drafter of its own
    if source == "ngram":
        return NgramDrafter()
    if isinstance(source, Backbone):
        return AssistantDrafter(source, main.model, main.sampled_vocab_size)
    if isinstance(source, Engine):
        return ModelDrafter(source, main)
    raise InvalidArgument(f'draft must be False, "auto", "ngram" or a loaded model, not {source!r}')
