"""Keeps a generation to a schema, a regex, a grammar or valid tool calls. llguidance says which tokens may follow."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InvalidArgument
from ..text import Tokenizer
from ..text.tools.config import ToolConfig
from ..text.tools.reply import CallReader, quote_token, shown_markers
from ..text.tools.schemas import enforceable
from .grammar_tokens import GrammarTokens
from .options import Options
from .sets import SetGuard

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# With free white space, a small model can write it until the tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance follows references by recursion, and a few thousand levels would overflow the stack and end the process.
MAX_DEPTH = 1000
MAX_VALUES = 10_000
_GUIDANCE = "x-guidance"  # under this key, a schema has llguidance's settings
_ANNOTATIONS = {_GUIDANCE, "$schema", "$id", "$comment", "$defs", "title", "description", "default", "examples"}
_TOP_KEYWORDS = {"type", "$ref", "enum", "const", "anyOf", "oneOf", "allOf", "not", "properties", "required", "items"}


def schema_text(schema: object) -> str:
    """A dict, JSON text or a pydantic model's class, as JSON text."""
    try:
        if isinstance(schema, str):
            schema = json.loads(schema)
        elif isinstance(schema, type) and hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if isinstance(schema, Mapping):
            text = json.dumps(dict(schema), allow_nan=False)
            _check(json.loads(text))
            return text
    except InvalidArgument:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"the schema is not valid JSON: {error}") from None
    raise InvalidArgument(f"a schema is a JSON object or a pydantic model's class, not {type(schema).__name__}")


def _check(schema: dict[str, Any]) -> None:
    """Refuses what llguidance would take, and then crash on or get wrong."""
    others = schema.keys() - _ANNOTATIONS
    if others and not schema.keys() & _TOP_KEYWORDS:
        hint = 'Pass only the value of "schema"' if "schema" in schema else 'Give it a "type"'
        raise InvalidArgument(f"the schema has only {sorted(others)!s:.100}, and would allow any JSON. {hint}")
    deepest = 0
    reference_depths: dict[str, int] = {}  # the deepest place at which each reference stands
    pending: list[tuple[object, int, bool]] = [(schema, 1, False)]  # a value, its depth, and whether it is a literal
    count = 0
    while pending:
        value, depth, is_literal = pending.pop()
        count += 1
        deepest = max(deepest, depth)
        if isinstance(value, list):
            pending += [(item, depth + 1, is_literal) for item in value]
        if isinstance(value, dict):
            pending += [(item, depth + 1, is_literal or key in ("enum", "const")) for key, item in value.items()]
            if "$ref" in value:
                reference = str(value["$ref"])
                reference_depths[reference] = max(reference_depths.get(reference, 0), depth)
        if count + len(pending) > MAX_VALUES:
            raise InvalidArgument(f"the schema has more than {MAX_VALUES} values")
        if is_literal and isinstance(value, int) and abs(value) > 2**53:
            raise InvalidArgument(f"the schema names {value}, but integers are exact only up to 2**53")
    total = deepest + sum(reference_depths.values())  # no chain of references is deeper than this
    if total > MAX_DEPTH:
        raise InvalidArgument(f"the depths of the schema's references add up to {total}, and the most is {MAX_DEPTH}")


class Constraint:
    """One generation's place in its schema."""

    def __init__(self, start: "LLMatcher", vocabulary: GrammarTokens, guard: SetGuard | None = None) -> None:
        """start: a matcher that stays at the start."""
        self._start = start
        self._vocabulary = vocabulary
        self._guard = guard
        self._matcher = start
        self._output: list[int] | None = None  # the list that is followed; None if the matcher must start afresh
        self._consumed = 0

    def copy(self) -> "Constraint":
        """Another one, at the start."""
        return Constraint(self._start, self._vocabulary, self._guard)

    def allowed(self, tokens: list[int]) -> np.ndarray:
        """bool [vocabulary]: what may follow the output so far."""
        with self._following(tokens):
            mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
            if self._matcher.is_error():
                reason = _reason(self._matcher)
                if "forced bytes" in reason:
                    raise InvalidArgument(
                        f"the schema or grammar needs a character that this model's vocabulary lacks: {reason}"
                    )
                if "NoExtension" in reason:
                    raise InvalidArgument("the schema or grammar allows no text from here on")
                raise InvalidArgument(
                    f"the schema or grammar is too complex to follow; try fewer optional parts: {reason}"
                )
            mask[self._vocabulary.stop_ids] = mask[-1]
            allowed = mask[:-1]
            if self._guard:
                self._guard.restrict(allowed)
        return allowed

    def forced(self, tokens: list[int]) -> list[int]:
        """The tokens that must follow the output so far."""
        with self._following(tokens):
            return self._matcher.compute_ff_tokens()

    def is_complete(self, tokens: list[int]) -> bool:
        with self._following(tokens):
            return self._matcher.is_stopped() and not self._matcher.is_error()

    @contextmanager
    def _following(self, tokens: list[int]) -> Iterator[None]:
        """Catches up with the output. That list may only grow: a caller that takes tokens back passes a new one."""
        is_known = tokens is self._output
        self._output = None  # so that an interrupt from here on leads to a fresh start
        if not is_known:
            self._matcher = self._start.deep_copy()
            self._guard = self._guard.copy() if self._guard else None
            self._consumed = 0
        with self._vocabulary.raising_callback_errors():
            new = tokens[self._consumed :]
            self._matcher.consume_tokens(new)
            if self._guard:
                self._guard.consume(new)
            self._consumed = len(tokens)
            yield
        self._output = tokens


class SchemaCompiler:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._size = vocabulary
        self._vocabularies: dict[tuple[frozenset[int], int | None], GrammarTokens] = {}

    def compile(self, options: Options) -> Constraint | None:
        """With tools, the schema is that of a reply without calls."""
        if options.tool_config:
            return self._for_tools(options.tool_config, options.schema)
        if not options.has_format:
            return None
        from llguidance import LLMatcher

        if options.regex is not None:
            return self._for_format("regex", LLMatcher.grammar_from_regex, options.regex)
        if options.grammar is not None:
            return self._for_format("grammar", LLMatcher.grammar_from_lark, options.grammar)
        # Only text is passed: llguidance would report a Ctrl-C while it reads a dict as a fault of that dict.
        schema = json.dumps(_with_spacing(json.loads(str(options.schema))))
        return self._for_format("schema", LLMatcher.grammar_from_json_schema, schema)

    def _for_format(self, name: str, to_grammar: Callable[[str], str], text: str) -> Constraint:
        from llguidance import LLMatcher

        try:
            grammar = to_grammar(text)
        except ValueError as error:
            raise InvalidArgument(f"the {name} cannot be used: {error}") from None
        vocabulary = self._vocabulary(frozenset(), None)
        matcher = LLMatcher(vocabulary.tokens, grammar, log_level=0)
        if matcher.is_error():
            raise InvalidArgument(f"the {name} cannot be used: {_reason(matcher)}")
        return Constraint(matcher, vocabulary)

    def _for_tools(self, tool_config: ToolConfig, schema: str | None) -> Constraint:
        quote = quote_token(self._tokenizer, tool_config.syntax)
        vocabulary = self._vocabulary(shown_markers(self._tokenizer, tool_config.syntax), quote)
        grammar = tool_config.grammar(_as_rule, json.loads(schema or "null"), has_quote_token=quote is not None)
        matcher = _call_matcher(vocabulary.tokens, grammar.lark)
        if matcher.is_error():
            for name in tool_config.allowed:  # llguidance's message does not say which tool is at fault
                alone = replace(tool_config, allowed=(name,)).grammar(_as_rule, None, has_quote_token=quote is not None)
                trial = _call_matcher(vocabulary.tokens, alone.lark)
                if trial.is_error():
                    raise InvalidArgument(f"the tools cannot be used: in the parameters of {name}, {_reason(trial)}")
            raise InvalidArgument(f"the tools cannot be used: {_reason(matcher)}")
        if not grammar.has_sets:
            return Constraint(matcher, vocabulary)
        by_bytes = _call_matcher(vocabulary.single_bytes, grammar.lark)
        new_reader = partial(CallReader, self._tokenizer, tool_config, is_json=schema is not None)
        return Constraint(matcher, vocabulary, SetGuard(tool_config, vocabulary.sorted, by_bytes, new_reader))

    def _vocabulary(self, shown: frozenset[int], quote: int | None) -> GrammarTokens:
        if (shown, quote) not in self._vocabularies:
            self._vocabularies[shown, quote] = GrammarTokens(self._tokenizer, self._size, shown, quote)
        return self._vocabularies[shown, quote]


def _call_matcher(tokens: "LLTokenizer", lark: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    # The defaults are too low for a pattern with several look-aheads. With these, a step stays under a second.
    limits = LLParserLimits(initial_lexer_fuel=20_000_000, step_lexer_fuel=5_000_000, max_items_in_row=20_000)
    return LLMatcher(tokens, lark, log_level=0, limits=limits)


def lenient(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema, marked so that llguidance ignores the keywords that it cannot enforce."""
    return enforceable(json.loads(schema_text(schema))) | {_GUIDANCE: _SPACING | {"lenient": True}}


def _with_spacing(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema's own settings outrank ours."""
    settings = schema.get(_GUIDANCE, {})
    if not isinstance(settings, Mapping):
        raise InvalidArgument(f"a schema's {_GUIDANCE} must be an object, not {settings!r:.40}")
    return {**schema, _GUIDANCE: {**_SPACING, **settings}}


def _as_rule(schema: Mapping[str, Any], is_strict: bool) -> str:
    return f"%json {schema_text(_with_spacing(schema) if is_strict else lenient(schema))}"


def _reason(matcher: "LLMatcher") -> str:
    first, *rest = matcher.get_error().strip().split("\n")
    causes = [line for line in rest if line.startswith("error: ")]  # of a regex
    return " ".join([first, *causes])[:300]
