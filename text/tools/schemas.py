"""Two rewritings of a JSON schema, each applied to every schema within it."""

import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]
_BY_NAME, _LISTED = ("properties", "$defs", "definitions"), ("anyOf", "oneOf", "prefixItems")
_OPEN = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|(?<!\\)(?:\\\\)*\\[bB1-9]")  # look-around, word boundaries, back-references


def closed(schema: Any) -> Any:
    """Without keys that it does not name, unless it asks for them. A small model would invent such keys without end."""

    def close(each: Schema) -> Schema:
        names, required = each.get("properties"), each.get("required") or []
        is_whole = isinstance(names, dict) and isinstance(required, list) and all(str(n) in names for n in required)
        return each | {"additionalProperties": False} if is_whole and not each.keys() & _OPEN else each

    # Alternatives beside an object's own properties describe only a part of it.
    return _rewritten(schema, close, lambda each: ("prefixItems",) if "properties" in each else _LISTED)


def enforceable(schema: Any) -> Any:
    """Without the values that llguidance refuses even where it passes over keywords."""

    def is_kept(key: str, value: Any) -> bool:
        if key == "pattern" and isinstance(value, str):
            return not _NOT_REGULAR.search(value)
        if key in _BOUNDS and isinstance(value, int | float):
            return abs(value) <= 2**53
        return value is not None or key == "const"

    def thinned(each: Schema) -> Schema:
        return {key: value for key, value in each.items() if is_kept(key, value)}

    return _rewritten(schema, thinned, lambda _: (*_LISTED, "allOf"))


def _rewritten(schema: Any, change: Callable[[Schema], Schema], lists_of: Callable[[Schema], tuple[str, ...]]) -> Any:
    if not isinstance(schema, dict):
        return schema

    def inner(key: str, value: Any) -> Any:
        if key in _BY_NAME and isinstance(value, dict):
            return {name: _rewritten(each, change, lists_of) for name, each in value.items()}
        if key in lists_of(schema) and isinstance(value, list):
            return [_rewritten(each, change, lists_of) for each in value]
        return _rewritten(value, change, lists_of) if key in ("items", "additionalProperties") else value

    return change({key: inner(key, value) for key, value in schema.items()})
