"""The grammar of a call's arguments, in llguidance's Lark: as JSON or in Gemma's notation, with keys in any order.

Gemma's notation is like JSON without spaces, but its keys are bare and its strings stand unescaped between markers.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .arguments import can_be_bare
from .formats import FORMATS
from .numbers import number_terminal
from .patterns import ANY_TEXT, is_supported, pattern_terminal, regex_terminal
from .schemas import Schema, SchemaError, alternatives, are_exclusive, has_distinct_items, is_regular, normalized

QUOTE_TOKEN = "<quote>"  # llguidance's name for the marker around strings, where that is a control token

JsonRule = Callable[[Mapping[str, Any], bool], str]  # (schema, is_strict) to a %json rule

_UNENFORCED = {"not", "if", "contains", "dependentRequired", "dependentSchemas", "dependencies"}
_UNENFORCED |= {"unevaluatedItems", "unevaluatedProperties", "contentSchema"}
_OPENING_KEYWORDS = {"additionalProperties", "patternProperties", "propertyNames", "minProperties"}
_UNESCAPED = r'/[^"\\\x00-\x1f]*/'  # the texts that JSON writes as they are
_JSON_KEY = r'/([^"\\\x00-\x1f]|\\["\\bfnrt])*/'
# llguidance's lexer cannot go back, so within this terminal a colon must be followed by what begins no value. In a
# key such as 12:30, the rest is a further segment, which the parser tells from a value by the colon after it.
_KEY_SEGMENT = r'/[^\x00-\x20:,{}\[\]<"][^\x00-\x1f:,{}\[\]<]*/'
_BARE_KEY = r'/([^\x00-\x20:"}]([^\x00-\x1f:]|:+[^\x00-\x20:"<\[{0-9tfn-])*)?/'
_PARAMETER_BITS = 64  # in the parameter of one of llguidance's rules
_COUNTER_BITS = 16  # of those, for counting an object's optional keys


class Quote(NamedTuple):
    """The marker on both sides of a string."""

    text: str
    is_token: bool


class _Pair(NamedTuple):
    """A key with its value."""

    rule: str
    is_required: bool


class ArgumentRules:
    """The rules for one function. `start` names the first."""

    def __init__(self, prefix: str, root: Schema, quote: Quote | None, is_strict: bool, json_rule: JsonRule) -> None:
        """quote: None for JSON. is_strict: whether to refuse a keyword that cannot be enforced."""
        self._prefix = prefix
        self._root = root
        self._quote = quote
        self._is_strict = is_strict
        self._json_rule = json_rule
        self._comma = '","' if quote else '", "'
        self._colon = '":"' if quote else '": "'
        self._names: dict[str, str] = {}  # of the rules, by schema
        self.rules: list[str] = []
        self.has_sets = False  # whether some items or keys must be distinct, which no grammar can enforce
        self.start = self._value(root)

    def _value(self, schema: object) -> str:
        """The name of the rule for a schema."""
        key = json.dumps(schema)
        if key not in self._names:
            name = self._names[key] = f"{self._prefix}_{len(self._names)}"
            choices = alternatives(schema, self._root)
            if not choices:
                raise SchemaError("no value matches it")
            own = normalized(schema)
            may_overlap = "oneOf" in own and "discriminator" not in own
            if self._is_strict and may_overlap and not are_exclusive(own["oneOf"], self._root):
                self._skip_unenforceable("a oneOf whose choices may overlap")
            bodies = [self._choice(f"{name}_{index}", choice) for index, choice in enumerate(choices)]
            self.rules.append(f"{name}: {' | '.join(bodies)}")
        return self._names[key]

    def _choice(self, name: str, schema: Schema) -> str:
        for keyword in sorted(schema.keys() & _UNENFORCED):
            self._skip_unenforceable(keyword)
        if has_distinct_items(schema):
            self.has_sets = True
        if "enum" in schema:
            return self._enum(schema["type"], schema["enum"])
        match schema["type"]:
            case "null":
                return '"null"'
            case "boolean":
                return '"true" | "false"'
            case "string":
                return self._string(schema)
            case "array":
                return self._array(schema)
            case "object":
                return self._object(name, schema)
        if "multipleOf" in schema:
            keywords = ("type", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
            return self._delegated(schema, keywords)
        return self._terminal(number_terminal(schema))

    def _enum(self, kind: str, values: list[Any]) -> str:
        """Scalars share one terminal, since llguidance's parser limits the choices at one place."""
        if kind in ("array", "object"):
            return " | ".join(self._value(_exactly(value)) for value in values)
        if kind == "string" and self._quote:
            return self._quoted(" | ".join(map(_literal, values)))
        spellings = [json.dumps(value, ensure_ascii=False) for value in values]
        spellings += [f"{value:.0f}" for value in values if isinstance(value, float) and value.is_integer()]
        return self._terminal(" | ".join(map(_literal, spellings)))

    def _string(self, schema: Schema) -> str:
        conditions = self._conditions(schema)
        if self._quote:
            return self._quoted(" & ".join(conditions) or ANY_TEXT)
        # llguidance knows JSON's escapes, but no look-ahead, and fewer formats.
        pattern = schema.get("pattern", "")
        if schema.get("format") in FORMATS or (not is_regular(pattern) and is_supported(pattern)):
            return self._quoted(" & ".join([_UNESCAPED, *conditions]))
        return self._delegated(schema, ("type", "minLength", "maxLength", "pattern"))

    def _conditions(self, schema: Schema) -> list[str]:
        """Terminals that a string's text must all match."""
        conditions = []
        if "minLength" in schema or "maxLength" in schema:
            conditions.append(_length(schema))
        if schema.get("format") in FORMATS:
            conditions.append(regex_terminal(FORMATS[schema["format"]]))
        if "pattern" in schema:
            if is_supported(schema["pattern"]):
                conditions.append(pattern_terminal(schema["pattern"]))
            else:
                self._skip_unenforceable(f"the pattern {schema['pattern']!r:.80}")
        return conditions

    def _quoted(self, text: str) -> str:
        """A string whose text matches a terminal."""
        if self._quote is None:
            return self._terminal(rf'"\"" ({text}) "\""')
        if not self._quote.is_token:
            marker = _literal(self._quote.text)
            return self._terminal(f"{marker} ({self._without_marker(text)}) {marker}")
        if text == '""':
            return f"{QUOTE_TOKEN} {QUOTE_TOKEN}"
        return f"{QUOTE_TOKEN} {self._terminal(text)} {QUOTE_TOKEN}"

    def _without_marker(self, text: str) -> str:
        if self._quote is None or self._quote.is_token:
            return text
        return f"({text}) & ~({ANY_TEXT} {_literal(self._quote.text)} {ANY_TEXT})"

    def _array(self, schema: Schema) -> str:
        first_items = schema.get("prefixItems", [])
        other_items = schema.get("items", True)
        least, most = _counts(schema, "minItems", "maxItems")
        if not alternatives(other_items, self._root):
            most = min(most, len(first_items))
        if least > most:
            raise SchemaError(f"no array of such items has at least {least} and at most {most}")
        if most == 0:
            return '"[" "]"'
        leading = first_items[: int(min(most, len(first_items)))] or [other_items]
        rest = ""
        if most > len(leading):
            rest = _repeated(f"{self._comma} {self._value(other_items)}", least - len(leading), most - len(leading))
        for index in reversed(range(len(leading))):
            item = f"{self._comma if index else ''} {self._value(leading[index])} {rest}"
            rest = item if index < least else f"({item})?"
        return f'"[" {rest} "]"'

    def _object(self, name: str, schema: Schema) -> str:
        properties = self._named_properties(schema)
        required = set(schema.get("required", ()))
        # Where their order matters, it is the one in which the model was shown them.
        keys = sorted(properties, key=str.lower) if self._quote else list(properties)
        pairs = []
        for key in keys:
            try:
                if key in required or alternatives(properties[key], self._root):
                    pairs.append(_Pair(f"{self._key(key)} {self._value(properties[key])}", key in required))
            except SchemaError as error:
                raise SchemaError(f"{key}: {error}") from None
        others = self._other_pairs(schema, keys)
        least, most = _counts(schema, "minProperties", "maxProperties")
        if not others and most >= len(pairs):
            most = math.inf  # the limit cannot be exceeded, so the keys need no counting
        reachable = most if others else min(most, len(pairs))
        if max(least, len(required)) > reachable:
            raise SchemaError("no object has as many properties as it needs")
        if most == 0 or not (pairs or others):
            return '"{" "}"'
        if pairs:
            filled = self._in_any_order(name, pairs, others, least - len(required), most - len(required))
        else:
            other = f"({' | '.join(others)})"
            filled = f'{other} {_repeated(f"{self._comma} {other}", least - 1, most - 1)} "}}"'
        return f'"{{" {filled}' if least or required else f'"{{" {filled} | "{{" "}}"'

    def _named_properties(self, schema: Schema) -> dict[str, Any]:
        other_values = schema.get("additionalProperties", True)
        properties = dict(schema.get("properties", {}))
        listed_names = [name for choice in self._key_schemas(schema) for name in choice.get("enum", ())]
        for name in (*schema.get("required", ()), *listed_names):
            properties.setdefault(name, other_values)
        return properties

    def _key_schemas(self, schema: Schema) -> list[Schema]:
        choices = alternatives(schema.get("propertyNames", True), self._root)
        return [choice for choice in choices if choice["type"] == "string"]

    def _key(self, key: str) -> str:
        """With its colon."""
        quoted = f"{self._enum('string', [key])} {self._colon}"
        if self._quote is None or not can_be_bare(key):
            return quoted
        bare = _literal(f"{key}:")
        return bare if re.fullmatch(r"[\w-]+", key) else f"({bare} | {quoted})"

    def _other_pairs(self, schema: Schema, named: list[str]) -> list[str]:
        """The pairs whose keys the schema does not name."""
        if "properties" in schema and not schema.keys() & _OPENING_KEYWORDS:
            return []  # a small model would invent keys without end
        patterns = schema.get("patternProperties", {})
        matching = [self._conditions({"pattern": pattern}) for pattern in patterns]
        kinds = list(zip(matching, patterns.values(), strict=True))  # the conditions on a key, and its value's schema
        # pydantic writes patternProperties alone for a dict whose keys must all match.
        other_values = schema.get("additionalProperties", not patterns)
        kinds.append(([f"~{each}" for conditions in matching for each in conditions], other_values))
        spelled = named if self._quote else [json.dumps(key, ensure_ascii=False)[1:-1] for key in named]
        unnamed = [f"~({' | '.join(map(_literal, spelled))})"] if named else []
        pairs = []
        for key_schema in self._key_schemas(schema):
            for conditions, values in kinds:
                if "enum" not in key_schema and alternatives(values, self._root):
                    key = self._other_key([*self._conditions(key_schema), *conditions], unnamed)
                    pairs.append(f"{key} {self._value(values)}")
        return pairs

    def _other_key(self, conditions: list[str], unnamed: list[str]) -> str:
        def text(characters: str) -> str:
            return " & ".join([characters, *conditions, *unnamed])

        if self._quote is None:
            return f"{self._quoted(text(_UNESCAPED if conditions else _JSON_KEY))} {self._colon}"
        bare = self._terminal(f'({self._without_marker(text(_BARE_KEY))}) ":"')
        if not (conditions or unnamed):
            bare += f' ({self._terminal(_KEY_SEGMENT)} ":")*'
        return f'({bare} | {self._quoted(text(ANY_TEXT))} ":")'

    def _in_any_order(self, name: str, pairs: list[_Pair], others: list[str], least: int, most: float) -> str:
        """One or more pairs and the closing brace. least and most: how many may be optional.

        The rules' parameter has a bit for each key that was written. Where the bits run out, a further optional key
        may be repeated, and the further required ones come last, in their order.
        """
        is_counted = least > 0 or most < math.inf
        bits = _PARAMETER_BITS - _COUNTER_BITS if is_counted else _PARAMETER_BITS
        counter = f"[{bits}:{_PARAMETER_BITS}]"
        ordered = sorted(pairs, key=lambda pair: not pair.is_required)
        tracked = ordered[:bits]
        repeatable = [pair.rule for pair in ordered[bits:] if not pair.is_required] + others
        last = [pair.rule for pair in ordered[bits:] if pair.is_required]
        required = len([pair for pair in tracked if pair.is_required])

        has_required = f"is_ones([0:{required}])" if required else "true"
        has_room = f"lt({counter}, {min(most, 2**_COUNTER_BITS - 1)})" if is_counted else "true"
        after_optional = f"{name}_count" if is_counted else f"{name}_next"
        choices = []
        for bit, pair in enumerate(tracked):
            if pair.is_required:
                choices.append(f"{pair.rule} {name}_next::set_bit({bit}) %if bit_clear({bit})")
            else:
                choices.append(f"{pair.rule} {after_optional}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})")
        choices += [f"{rule} {after_optional}::_ %if {has_room}" for rule in repeatable]
        if is_counted:  # llguidance would inline a rule that has no condition, and lose the increment
            self.rules.append(f"{name}_count::_ : {name}_next::incr({counter}) %if {has_room}")

        has_optional = "true" if repeatable else f"not(is_ones([0:{len(tracked)}]))"
        may_go_on = f"or(not({has_required}), and({has_optional}, {has_room}))"
        may_end = f"and({has_required}, ge({counter}, {least}))" if least > 0 else has_required
        ending = '"}"'
        if last:
            between = f"({self._comma} ({' | '.join(repeatable)}))*" if repeatable else ""
            self.rules.append(f"{name}_last: {' '.join(f'{self._comma} {rule} {between}' for rule in last)} {ending}")
            ending = f"{name}_last"
        self.rules.append(f"{name}_pair::_ : " + "\n    | ".join(choices))
        self.rules.append(f"{name}_next::_ : {self._comma} {name}_pair::_ %if {may_go_on}\n | {ending} %if {may_end}")
        return f"{name}_pair::0x0"

    def _terminal(self, expression: str) -> str:
        key = f"terminal {expression}"
        if key not in self._names:
            self._names[key] = f"{self._prefix.upper()}_{len(self._names)}"
            self.rules.append(f"{self._names[key]}: {expression}")
        return self._names[key]

    def _delegated(self, schema: Schema, keywords: tuple[str, ...]) -> str:
        """A rule that llguidance makes from these keywords of the schema."""
        rule = self._json_rule({key: schema[key] for key in keywords if key in schema}, self._is_strict)
        if rule not in self._names:
            self._names[rule] = f"{self._prefix}_{len(self._names)}"
            self.rules.append(f"{self._names[rule]}: {rule}")
        return self._names[rule]

    def _skip_unenforceable(self, what: str) -> None:
        """Ignores a part of the schema that no grammar can enforce, unless the tool is strict."""
        if self._is_strict:
            raise SchemaError(f'{what} cannot be enforced; remove it, or "strict"')


def _literal(text: str) -> str:
    """As a literal of Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _exactly(value: dict[str, Any] | list[Any]) -> Schema:
    """The schema that only this value matches, with its keys in any order."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value)}


def _counts(schema: Schema, least_key: str, most_key: str) -> tuple[int, float]:
    least, most = schema.get(least_key, 0), schema.get(most_key, math.inf)
    if not 0 <= least <= most or least == math.inf:
        raise SchemaError(f"{least_key} is {least} and {most_key} is {most}")
    return int(least), math.inf if most >= 2**31 else int(most)


def _length(schema: Schema) -> str:
    least, most = _counts(schema, "minLength", "maxLength")
    return f"/(?s:.{{{least},{'' if most == math.inf else most}}})/"


def _repeated(rule: str, least: int, most: float) -> str:
    if most == 0:
        return ""
    return f"({rule}){{{max(least, 0)},{'' if most == math.inf else most}}}"
