"""The options of one generation. Each is declared here once, with its default, its range and its help.

The command line's flags and the fields of batch jobs are made from these declarations, and a test checks the server's
fields against them. This file imports no torch, so that `--help` need not wait for it.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from ..errors import InvalidArgument
from ..errors.checks import check_float, check_int

if TYPE_CHECKING:
    from ..cache import CachePolicy
    from ..text.tools.config import ToolConfig
    from .drafting.drafter import Drafter
    from .sampling.processors import LogitsProcessor

MAX_SAMPLES = 1024
MAX_BEAMS = 64
MAX_BIAS = 1_000_000


@dataclass(frozen=True)
class Declaration:
    help: str
    kind: type | None = None  # int, float or bool. Other values are converted by option_parsing.py
    least: float = -math.inf
    most: float = math.inf
    has_flag: bool = True  # whether its flag is made from this declaration, and not written out in api/cli/flags/
    per_request: bool = True  # whether a client of the server or a batch job's line may set it


def _option(default: object, help: str, kind: type | None = None, *limits: float, **traits: bool) -> Any:
    return field(default=default, metadata={"declaration": Declaration(help, kind, *limits, **traits)})  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class Options:
    max_tokens: int | None = _option(1024, "the most tokens to write; -1 for no limit", int, 0, has_flag=False)
    min_tokens: int = _option(0, "no stop token comes before this many tokens", int, 0)
    temperature: float = _option(1.0, "divides the logits; 0 is greedy", float, 0)
    top_k: int = _option(64, "sample among this many tokens; 0 is off", int, 0)
    top_p: float = _option(0.95, "sample among the tokens that together have this probability; 1 is off", float, 0, 1)
    min_p: float = _option(
        0.0, "drop tokens below this share of the likeliest one's probability; 0 is off", float, 0, 1
    )
    repetition_penalty: float = _option(1.0, "discourages tokens that have occurred; 1 is off", float, 1e-3, 1e3)
    frequency_penalty: float = _option(0.0, "is taken off a token's logit for each use; 0 is off", float, -100, 100)
    presence_penalty: float = _option(0.0, "is taken off a token's logit for any use; 0 is off", float, -100, 100)
    logit_bias: dict[int, float] = field(
        default_factory=dict, metadata={"declaration": Declaration("add to a token's logit", has_flag=False)}
    )
    seed: int | None = _option(None, "the same seed gives the same text", int)
    stop: tuple[str, ...] = _option((), "stop before this text", has_flag=False)
    stop_tokens: tuple[int, ...] = _option((), "stop before this token id", has_flag=False)
    ignore_eos: bool = _option(False, "go on past the model's stop tokens", bool)
    top_logprobs: int = _option(0, "report this many of the likeliest ids at each token", int, 0, 100, has_flag=False)
    schema: str | None = _option(None, "write only JSON that matches this schema", has_flag=False)  # as JSON text
    regex: str | None = _option(None, "write only text that matches this regular expression", has_flag=False)
    grammar: str | None = _option(None, "write only text of this grammar, in Lark's form or as GBNF", has_flag=False)

    n: int | None = _option(None, "samples of each prompt", int, 1, MAX_SAMPLES, has_flag=False, per_request=False)
    beams: int = _option(
        1, "search with this many beams; 1 is off", int, 1, MAX_BEAMS, has_flag=False, per_request=False
    )
    length_penalty: float = _option(
        1.0,
        "a beam's log-probability is divided by its length to this power",
        float,
        -10,
        10,
        has_flag=False,
        per_request=False,
    )
    context_shift: bool = _option(False, "when the context is full, drop old tokens and go on", bool, per_request=False)
    keep: int = _option(4, "first tokens that a context shift keeps", int, 0, per_request=False)
    cache_policy: "CachePolicy | None" = _option(
        None, "keep only so many tokens in each head of the cache", has_flag=False, per_request=False
    )
    self_extend: int = _option(
        1,
        "give this many distant tokens one position, to read past the context length; 1 is off",
        int,
        1,
        1024,
        has_flag=False,
        per_request=False,
    )
    self_extend_window: int | None = _option(
        None, "latest tokens that Self-Extend leaves ungrouped", int, 1, has_flag=False, per_request=False
    )
    draft: "Drafter | Literal['auto'] | None" = _option(
        None, "speculative decoding; the output does not change", has_flag=False, per_request=False
    )
    draft_tokens: int | None = _option(None, "the most guesses in a step, 1 to 8", int, 1, 8, per_request=False)
    logits_processor: "tuple[LogitsProcessor, ...]" = _option(
        (), "functions that change the logits", has_flag=False, per_request=False
    )

    # These two follow from the options of a chat.
    tool_config: "ToolConfig | None" = None
    thinks: bool | None = None  # whether the model was asked to reason first. None outside a chat

    def __post_init__(self) -> None:
        for name, declaration in DECLARATIONS.items():
            value = getattr(self, name)
            if value is not None:
                object.__setattr__(self, name, _checked(name, value, declaration))
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise InvalidArgument(f"stop must be a non-empty string or a list of them, not {self.stop!r}")
        if self.is_constrained and self.ignore_eos:
            raise InvalidArgument(
                "ignore_eos cannot go with a schema or with tools, a regex or a grammar, which end the text"
            )
        formats = [name for name in ("schema", "regex", "grammar") if getattr(self, name) is not None]
        if len(formats) > 1:
            raise InvalidArgument(f"give {formats[0]} or {formats[1]}, not both")
        if self.tool_config and formats and self.schema is None:
            raise InvalidArgument(f"{formats[0]} cannot go with tools")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidArgument(f"min_tokens is {self.min_tokens}, but max_tokens is only {self.max_tokens}")
        self._check_beams()
        if self.self_extend > 1 and (self.cache_policy or self.context_shift):
            raise InvalidArgument("self_extend keeps every token, so it cannot go with cache_policy or context_shift")
        if self.self_extend_window is not None and self.self_extend == 1:
            raise InvalidArgument("self_extend_window needs self_extend")

    def _check_beams(self) -> None:
        if self.beams == 1:
            if self.length_penalty != 1:
                raise InvalidArgument("length_penalty needs beams")
        elif (self.n or 1) > self.beams:
            raise InvalidArgument(f"{self.beams} beams cannot give the n={self.n} best texts")
        elif self.passes_context_length:
            raise InvalidArgument("beams cannot go with cache_policy, self_extend or context_shift")

    @property
    def has_format(self) -> bool:
        """Whether a schema, a regex or a grammar governs the text."""
        return self.schema is not None or self.regex is not None or self.grammar is not None

    @property
    def is_constrained(self) -> bool:
        return self.has_format or self.tool_config is not None

    def stop_ids(self, models_own: frozenset[int]) -> frozenset[int]:
        return frozenset(self.stop_tokens) | (frozenset() if self.ignore_eos else models_own)

    @property
    def passes_context_length(self) -> bool:
        """Whether a prompt may be longer than the model's context."""
        return self.context_shift or self.cache_policy is not None or self.self_extend > 1

    def without(self, tokens: Iterable[int]) -> "Options":
        """With these never sampled."""
        banned = dict.fromkeys(tokens, -MAX_BIAS)
        return replace(self, logit_bias=self.logit_bias | banned) if banned else self


DECLARATIONS: dict[str, Declaration] = {
    each.name: each.metadata["declaration"] for each in fields(Options) if each.metadata
}
CACHE_OPTIONS = ("cache_policy", "self_extend", "self_extend_window")  # these apply to scoring too
ALIASES = {"repeat_penalty": "repetition_penalty"}  # llama.cpp's name
PER_REQUEST = [*(name for name, declaration in DECLARATIONS.items() if declaration.per_request), *ALIASES]


def _checked(name: str, value: object, declaration: Declaration) -> object:
    if declaration.kind is int:
        return check_int(name, value, declaration.least, declaration.most)
    if declaration.kind is float:
        return check_float(name, value, declaration.least, declaration.most)
    if declaration.kind is bool and value not in (True, False):
        raise InvalidArgument(f"{name} must be true or false, not {value!r}")
    return value
