"""Keeps a generation to JSON of a schema, or to valid tool calls. llguidance says which tokens may come next."""

import json
from collections.abc import Mapping
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..errors import InvalidArgument
from ..text import Tokenizer
from ..text.markers import Markers
from ..text.tools.reply import shown_markers
from ..text.tools.schemas import enforceable
from ..text.tools.toolbox import Toolbox

# With free white space, a small model can write it until the tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance follows references by recursion, and a few thousand levels would overflow the stack and end the process.
MAX_DEPTH, MAX_VALUES = 1000, 10_000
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
    if not schema.keys() & _TOP_KEYWORDS and (others := schema.keys() - _ANNOTATIONS):
        hint = 'Pass only the value of "schema"' if "schema" in schema else 'Give it a "type"'
        raise InvalidArgument(f"the schema has only {sorted(others)!s:.100}, and would allow any JSON. {hint}")
    depths: dict[str | None, int] = {}  # of each reference, and under None of anything; no chain exceeds their sum
    pending: list[tuple[Any, int, bool]] = [(schema, 1, False)]
    count = 0
    while pending:
        value, depth, is_literal = pending.pop()
        count += 1
        for name in (None, str(value["$ref"])) if isinstance(value, dict) and "$ref" in value else (None,):
            depths[name] = max(depths.get(name, 0), depth)
        items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        pending += [(item, depth + 1, is_literal or key in ("enum", "const")) for key, item in items]
        if count + len(pending) > MAX_VALUES:
            raise InvalidArgument(f"the schema has more than {MAX_VALUES} values")
        if is_literal and isinstance(value, int) and abs(value) > 2**53:
            raise InvalidArgument(f"the schema names {value}, but integers are exact only up to 2**53")
    if (total := sum(depths.values())) > MAX_DEPTH:
        raise InvalidArgument(f"the depths of the schema's references add up to {total}, and the most is {MAX_DEPTH}")


class Constraint:
    """One generation's place in its schema."""

    def __init__(self, matcher: Any, stop_ids: list[int]) -> None:
        self._matcher, self._stop_ids = matcher, stop_ids
        self._consumed: list[int] = []

    def copy(self) -> "Constraint":
        """Another one, at the start."""
        return Constraint(self._matcher.deep_copy(), self._stop_ids)

    def allowed(self, tokens: list[int]) -> np.ndarray:
        """bool [vocabulary]: what may follow the output so far."""
        self._follow(tokens)
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        if self._matcher.is_error():
            if "forced bytes" in (reason := _reason(self._matcher)):
                raise InvalidArgument(f"the schema needs a character that this model's vocabulary lacks: {reason}")
            raise InvalidArgument(f"the schema is too complex to follow; try fewer optional parts: {reason}")
        mask[self._stop_ids] = mask[-1]
        return mask[:-1]

    def is_complete(self, tokens: list[int]) -> bool:
        self._follow(tokens)
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def _follow(self, tokens: list[int]) -> None:
        consumed, self._consumed = self._consumed, [-1]  # so that an interrupt here leads to a fresh start
        if tokens[: len(consumed)] != consumed:
            self._matcher.reset()
            consumed = []
        self._matcher.consume_tokens(tokens[len(consumed) :])
        self._consumed = list(tokens)


class SchemaCompiler:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._tries: dict[frozenset[int], Any] = {}

    def compile(self, schema: str | None, toolbox: Toolbox | None) -> Constraint | None:
        """With tools, the schema is that of a reply without calls."""
        if schema is None and toolbox is None:
            return None
        from llguidance import LLMatcher

        problem = f"the {'tools' if toolbox else 'schema'} cannot be used"
        shown = shown_markers(self._tokenizer, toolbox.syntax) if toolbox else frozenset()
        try:
            if toolbox:
                grammar = LLMatcher.grammar_from_lark(toolbox.grammar(_as_rule, json.loads(schema or "null")))
            else:
                grammar = LLMatcher.grammar_from_json_schema(schema or "", defaults=_SPACING)  # type: ignore[arg-type]
        except ValueError as error:
            raise InvalidArgument(f"{problem}: {error}") from None
        if shown not in self._tries:
            self._tries[shown] = self._trie(shown)
        matcher = LLMatcher(self._tries[shown], grammar, log_level=0)
        if matcher.is_error():
            raise InvalidArgument(f"{problem}: {_reason(matcher)}")
        return Constraint(matcher, [token for token in self._tokenizer.stop_ids if token < self._vocabulary])

    def _trie(self, shown: frozenset[int]) -> Any:
        """The vocabulary, with one more id that stands for all the stop tokens, of which there may be none.

        shown: the control tokens that count as their text.
        """
        from llguidance import LLTokenizer, TokenizerWrapper

        tokenizer, end = self._tokenizer, self._vocabulary
        pieces = [b"" if id in tokenizer.stop_ids else tokenizer.token_bytes(id, id in shown) for id in range(end)]
        markers = Markers({tokenizer.piece(token): token for token in shown})

        class Vocabulary(SimpleNamespace):
            def __call__(self, text: bytes) -> list[int]:
                parts = filter(lambda part: part != "", markers.split(text.decode()))
                each = (
                    [part] if isinstance(part, int) else tokenizer.backend.encode(part, at_start=False)
                    for part in parts
                )
                return list(chain.from_iterable(each))

        described = Vocabulary(eos_token_id=end, bos_token_id=None, tokens=[*pieces, b"<end>"], special_token_ids=[end])
        return LLTokenizer(TokenizerWrapper(described))


def lenient(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema, with leave to pass over the keywords that cannot be enforced."""
    return enforceable(json.loads(schema_text(schema))) | {_GUIDANCE: _SPACING | {"lenient": True}}


def _as_rule(schema: Mapping[str, Any], is_strict: bool) -> str:
    return f"%json {schema_text({_GUIDANCE: _SPACING, **schema} if is_strict else lenient(schema))}"


def _reason(matcher: Any) -> str:
    first, *rest = matcher.get_error().strip().split("\n")
    causes = [line for line in rest if line.startswith("error: ")]  # of a regex
    return " ".join([first, *causes])[:300]
