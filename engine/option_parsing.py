"""From the options as a caller gives them to `Options`."""

import difflib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

from ..cache import CachePolicy, as_policy
from ..errors import InvalidArgument
from ..errors.checks import check_float, check_int
from ..text.chat_options import ChatOptions
from .grammars import lark_text, regex_text
from .options import ALIASES, DECLARATIONS, MAX_BIAS, Options
from .sampling.processors import LogitsProcessor, as_processors
from .schema import schema_text


class CacheOptions(TypedDict, total=False):
    cache_policy: CachePolicy | str | None
    self_extend: int | None
    self_extend_window: int | None


class GenerationOptions(CacheOptions, total=False):
    """`Options` as a caller gives them, for editors. A test keeps it complete. `LM` adds `n` and `draft`."""

    max_tokens: int | None
    min_tokens: int | None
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
    stop_tokens: int | Sequence[int] | None
    ignore_eos: bool | None
    top_logprobs: int | None
    beams: int | None
    length_penalty: float | None
    context_shift: bool | None
    keep: int | None
    draft_tokens: int | None
    schema: Mapping[str, Any] | str | type | None
    regex: str | re.Pattern[str] | None
    grammar: str | None
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None


def updated(options: Options, given: Mapping[str, Any]) -> Options:
    """`options` with the given ones in their place. None changes nothing, but for `max_tokens` it means no limit."""
    changes: dict[str, Any] = {}
    for spelling, value in given.items():
        name = ALIASES.get(spelling, spelling)
        if name not in DECLARATIONS:
            raise _unknown_option(name)
        if value is not None or name == "max_tokens":
            changes[name] = _CONVERSIONS[name](value) if name in _CONVERSIONS else value
    return replace(options, **changes)


def _unknown_option(name: str) -> InvalidArgument:
    known = [*DECLARATIONS, *ALIASES, "special", "context", "seq", *ChatOptions.__annotations__]
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(known)}"
    return InvalidArgument(f"there is no option {name!r}; {hint}")


def _token_limit(given: object) -> object:
    is_unlimited = isinstance(given, int) and given == -1
    return None if is_unlimited else given


def _stop_strings(given: object) -> tuple:
    return tuple(given) if isinstance(given, list | tuple | set) else (given,)


def _stop_tokens(given: Any) -> tuple[int, ...]:
    is_several = isinstance(given, list | tuple | set | frozenset | range) or getattr(given, "ndim", 0) == 1
    return tuple(check_int("each id in stop_tokens", token, 0) for token in (given if is_several else [given]))


def _biases(given: Any) -> dict[int, float]:
    """JSON has ids as text. llama.cpp's clients send pairs, and False to forbid a token."""
    try:
        pairs = [(int(token) if isinstance(token, str) else token, bias) for token, bias in dict(given).items()]
    except (TypeError, ValueError):
        raise InvalidArgument(f"logit_bias must map token ids to numbers, not {given!r:.80}") from None
    biases = {}
    for token, bias in pairs:
        if bias is False or bias == -math.inf:
            bias = -MAX_BIAS
        biases[check_int("a token id in logit_bias", token, 0)] = check_float("a logit bias", bias, -MAX_BIAS, MAX_BIAS)
    return biases


_CONVERSIONS: dict[str, Callable[[Any], object]] = {
    "max_tokens": _token_limit,
    "stop": _stop_strings,
    "stop_tokens": _stop_tokens,
    "regex": regex_text,
    "grammar": lark_text,
    "logit_bias": _biases,
    "schema": schema_text,
    "cache_policy": as_policy,
    "logits_processor": as_processors,
}
