"""Reading a JSON schema: its references and combinations resolved, and what llguidance cannot take left out."""

import json
import math
import re
from collections.abc import Iterable
from itertools import combinations, product
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
TYPES = ("string", "number", "boolean", "null", "array", "object")

_MAX_ALTERNATIVES = 2000
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|(?<!\\)(?:\\\\)*\\[bB1-9]")  # look-around, word boundaries, back-references
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_KEYWORD_VALUES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "prefixItems", "required"), list),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys((*_LOWER_BOUNDS, *_UPPER_BOUNDS, "multipleOf"), (int, float)),
    "type": (str, list),
}


class SchemaError(ValueError):
    """A schema is malformed, or no value matches it."""


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Schemas of which a value must match one. Each has one "type", and no reference or combination at its top.

    A `const` becomes an `enum`, and `oneOf` is read as `anyOf`.
    """
    found = []
    for choice in _choices(schema, root):
        if "enum" not in choice:
            found += [choice | {"type": kind} for kind in choice.get("type", TYPES)]
            continue
        by_type: dict[str, list[Any]] = {}
        for value in choice["enum"]:
            by_type.setdefault(type_of(value), []).append(value)
        for kind, values in by_type.items():
            if _common_types([kind], choice.get("type", TYPES)):
                found.append(choice | {"type": kind, "enum": values})
    return found


def type_of(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")


def resolved(reference: str, root: Schema) -> Any:
    """The part of the schema that a `$ref` points to."""
    document, *steps = unquote(reference).split("/")
    if document != "#":
        raise SchemaError(f"the reference {reference!r:.80} must point into the schema, as '#/$defs/Name' does")
    found: Any = root
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")  # JSON Pointer's escapes
            found = found[int(key)] if isinstance(found, list) else found[key]
    except (LookupError, TypeError, ValueError):
        raise SchemaError(f"the reference {reference!r:.80} points to nothing") from None
    return found


def normalized(schema: object) -> Schema:
    """A copy of the schema's top level, checked, with one spelling for each keyword of the older drafts."""
    if isinstance(schema, bool):
        return {} if schema else {"enum": []}
    if not isinstance(schema, dict):
        raise SchemaError(f"a schema is an object, not {schema!r:.40}")
    own = {key: value for key, value in schema.items() if value is not None or key == "const"}
    if "const" in own:
        own["enum"] = [own.pop("const")]
    if isinstance(own.get("items"), list):
        own["prefixItems"] = own["items"]
        own["items"] = own.pop("additionalItems", True)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(own.get(flag), bool):  # in draft 4, it says whether the plain bound is exclusive
            is_exclusive = own.pop(flag)
            if is_exclusive and bound in own:
                own[flag] = own.pop(bound)
    if isinstance(own.get("required"), bool):
        del own["required"]
    for key, value in own.items():
        if not isinstance(value, _KEYWORD_VALUES.get(key, object)):
            raise SchemaError(f"{key} cannot be {value!r:.40}")
    if not all(isinstance(name, str) for name in own.get("required", ())):
        raise SchemaError(f"required must list names, not {own['required']!r:.40}")
    if "type" in own:
        own["type"] = [own["type"]] if isinstance(own["type"], str) else own["type"]
        if not all(kind in (*TYPES, "integer") for kind in own["type"]):
            raise SchemaError(f"the type {schema['type']!r:.40} is none of integer, {', '.join(TYPES)}")
    return own


def _choices(schema: object, root: Schema) -> list[Schema]:
    own = normalized(schema)
    groups = [_choices(part, root) for part in own.pop("allOf", ())]
    if "$ref" in own:
        groups.append(_choices(resolved(own.pop("$ref"), root), root))
    for keyword in ("anyOf", "oneOf"):
        if keyword in own:
            groups.append([choice for part in own.pop(keyword) for choice in _choices(part, root)])
    if math.prod(map(len, groups)) > _MAX_ALTERNATIVES:
        raise SchemaError(f"one value has more than {_MAX_ALTERNATIVES} alternatives")
    choices = [merged([*parts, own]) for parts in product(*groups)]
    if own.get("nullable") is True:  # OpenAPI's way to allow null
        choices.append({"type": ["null"]})
    return choices


def merged(schemas: Iterable[Schema]) -> Schema:
    """One schema for the values that match all of these normalized ones."""
    whole: Schema = {}
    for schema in schemas:
        for key, value in schema.items():
            if key in whole and whole[key] != value:
                value = _both(key, whole[key], value)
            whole[key] = value
    return whole


def _both(keyword: str, first: Any, second: Any) -> Any:
    if keyword in _LOWER_BOUNDS:
        return max(first, second)
    if keyword in _UPPER_BOUNDS:
        return min(first, second)
    match keyword:
        case "type":
            return _common_types(first, second)
        case "enum":
            return [value for value in first if value in second]
        case "required":
            return list(dict.fromkeys(first + second))
        case "uniqueItems":
            return first or second
        case "pattern":
            return rf"^(?=[\s\S]*(?:{first}))[\s\S]*(?:{second})"
        case "multipleOf" if isinstance(first, int) and isinstance(second, int):
            return math.lcm(first, second)
        case "items" | "additionalProperties" | "propertyNames":
            return False if False in (first, second) else {"allOf": [first, second]}
        case "properties" | "patternProperties":
            shared = {name: {"allOf": [first[name], second[name]]} for name in first if name in second}
            return first | second | shared
    return second


def _common_types(first: Iterable[str], second: Iterable[str]) -> list[str]:
    common = []
    for one, other in product(first, second):
        if one == other:
            common.append(one)
        elif {one, other} == {"integer", "number"}:
            common.append("integer")
    return list(dict.fromkeys(common))


def are_exclusive(schemas: list[Any], root: Schema) -> bool:
    """Whether no value can match two of them, as their types, their enums or a required tag show."""

    def differ(one: Schema, other: Schema) -> bool:
        if not _common_types([one["type"]], [other["type"]]):
            return True
        if "enum" in one and "enum" in other:
            return not _both("enum", one["enum"], other["enum"])
        shared = set(one.get("required", ())) & set(other.get("required", ()))
        tags = [{"allOf": [child(one, name), child(other, name)]} for name in shared]
        return any(not alternatives(tag, root) for tag in tags)

    groups = [alternatives(schema, root) for schema in schemas]
    return all(differ(*pair) for two in combinations(groups, 2) for pair in product(*two))


def child(schema: Schema, step: str | int) -> Any:
    """The schema of an object's value under a key, or of an array's item at an index."""
    if isinstance(step, int):
        first_items = schema.get("prefixItems", [])
        return first_items[step] if step < len(first_items) else schema.get("items", True)
    if step in schema.get("properties", {}):
        return schema["properties"][step]
    by_pattern = list(schema.get("patternProperties", {}).values())
    return {"anyOf": by_pattern} if by_pattern else schema.get("additionalProperties", True)


def has_distinct_items(schema: Schema) -> bool:
    """Whether a repeat would make the value invalid: an item of a set, or a key where the keys are counted."""
    if schema["type"] == "object":
        return schema.get("minProperties", 0) > 1
    return schema["type"] == "array" and bool(schema.get("uniqueItems"))


def alternatives_at(root: Schema, path: Iterable[str | int]) -> list[Schema]:
    """The alternatives for the value at a path of keys and indices."""
    choices = alternatives(root, root)
    for step in path:
        kind = "array" if isinstance(step, int) else "object"
        parents = [choice for choice in choices if choice["type"] == kind]
        naming = [parent for parent in parents if step in parent.get("properties", ())]
        children = {json.dumps(child(parent, step)) for parent in naming or parents}
        choices = [choice for text in children for choice in alternatives(json.loads(text), root)]
    return choices


def is_regular(pattern: str) -> bool:
    """Whether llguidance can follow the pattern as it stands."""
    return not _NOT_REGULAR.search(pattern)


def enforceable(schema: Any) -> Any:
    """The schema without the values that llguidance refuses even in its lenient mode."""
    if not isinstance(schema, dict):
        return schema
    kept: Schema = {}
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            kept[key] = {name: enforceable(each) for name, each in value.items()}
        elif key in ("allOf", "anyOf", "oneOf", "prefixItems") and isinstance(value, list):
            kept[key] = [enforceable(each) for each in value]
        elif key in ("items", "additionalProperties") and isinstance(value, dict):
            kept[key] = enforceable(value)
        elif _is_accepted(key, value):
            kept[key] = value
    return kept


def _is_accepted(keyword: str, value: object) -> bool:
    if keyword == "pattern" and isinstance(value, str):
        return is_regular(value)
    if keyword in _NUMBER_BOUNDS and isinstance(value, int | float):
        return abs(value) <= 2**53
    return value is not None or keyword == "const"
