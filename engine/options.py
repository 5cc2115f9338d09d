"""The options of one generation, checked."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypedDict

from ..errors import InvalidArgument
from ..errors.checks import real, whole
from ..text.framing import ChatOptions
from ..text.tools.toolbox import Toolbox
from .drafting.drafter import Drafter
from .sampling.processors import LogitsProcessor, as_processors
from .schema import schema_text

MAX_DRAFT_TOKENS, MAX_SAMPLES = 8, 1024
_RANGES: dict[str, tuple[Callable[..., float], float, float]] = {
    "max_tokens": (whole, 0, math.inf),
    "temperature": (real, 0, math.inf),
    "top_k": (whole, 0, math.inf),
    "top_p": (real, 0, 1),
    "min_p": (real, 0, 1),
    "repetition_penalty": (real, 1e-3, 1e3),
    "frequency_penalty": (real, -100, 100),
    "presence_penalty": (real, -100, 100),
    "seed": (whole, -math.inf, math.inf),
    "top_logprobs": (whole, 0, 100),
    "n": (whole, 1, MAX_SAMPLES),
    "keep": (whole, 0, math.inf),
    "draft_tokens": (whole, 1, MAX_DRAFT_TOKENS),
}
_MAX_BIAS = 1_000_000
_OPTIONAL = ("max_tokens", "seed", "n")


class GenerationOptions(TypedDict, total=False):
    """`Options` as a caller gives them, for editors. `n` and `draft` are typed where they are taken."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    repeat_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    top_logprobs: int | None
    context_shift: bool | None
    keep: int | None
    draft_tokens: int | None
    schema: Mapping[str, Any] | str | type | None
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None


_PUBLIC_OPTIONS = [*GenerationOptions.__annotations__, "n", "draft", "special", *ChatOptions.__annotations__]


@dataclass(frozen=True, kw_only=True)
class Options:
    max_tokens: int | None = 1024
    temperature: float = 1.0
    top_k: int = 64
    top_p: float = 0.95
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int = 0
    n: int | None = None
    context_shift: bool = False
    keep: int = 4
    draft: Drafter | None = None
    draft_tokens: int = 4
    schema: str | None = None  # as JSON text
    logits_processor: tuple[LogitsProcessor, ...] = ()
    toolbox: Toolbox | None = None
    thinks: bool | None = None  # in a chat: whether the model was asked to reason first

    def __post_init__(self) -> None:
        for name, (check, least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None or name not in _OPTIONAL:
                object.__setattr__(self, name, check(name, value, least, most))
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise InvalidArgument(f"stop must be a non-empty string or a list of them, not {self.stop!r}")
        for name in ("ignore_eos", "context_shift"):
            if getattr(self, name) not in (True, False):
                raise InvalidArgument(f"{name} must be true or false, not {getattr(self, name)!r}")
        if (self.schema is not None or self.toolbox) and self.ignore_eos:
            raise InvalidArgument("ignore_eos cannot go with a schema or with tools, which end the text")

    def without(self, tokens: Iterable[int]) -> "Options":
        """With these never sampled."""
        banned = dict.fromkeys(tokens, -_MAX_BIAS)
        return replace(self, logit_bias=self.logit_bias | banned) if banned else self

    def updated(self, given: Mapping[str, Any]) -> "Options":
        """These options with the given ones in their place. None means the default, but no limit for `max_tokens`."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        for spelling, value in given.items():
            name = "repetition_penalty" if spelling == "repeat_penalty" else spelling  # which is llama.cpp's
            if name not in values or name not in _PUBLIC_OPTIONS:
                close = difflib.get_close_matches(name, _PUBLIC_OPTIONS, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(_PUBLIC_OPTIONS)}"
                raise InvalidArgument(f"there is no option {name!r}; {hint}")
            if value is not None or name == "max_tokens":
                values[name] = schema_text(value) if name == "schema" else value
        stop = values["stop"]
        values["stop"] = tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
        values["logits_processor"] = as_processors(values["logits_processor"])
        values["logit_bias"] = _biases(values["logit_bias"])
        is_unlimited = isinstance(values["max_tokens"], int) and values["max_tokens"] == -1
        return Options(**values | {"max_tokens": None} if is_unlimited else values)


def _biases(given: Any) -> dict[int, float]:
    """JSON has ids as text. llama.cpp's clients send pairs, and False to forbid a token."""
    try:
        pairs = [(int(token) if isinstance(token, str) else token, bias) for token, bias in dict(given).items()]
    except (TypeError, ValueError):
        raise InvalidArgument(f"logit_bias must map token ids to numbers, not {given!r:.80}") from None
    return {
        whole("a token id in logit_bias", token, 0): (
            -_MAX_BIAS if bias is False or bias == -math.inf else real("a logit bias", bias, -_MAX_BIAS, _MAX_BIAS)
        )
        for token, bias in pairs
    }
