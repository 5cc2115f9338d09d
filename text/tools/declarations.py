"""Tool declarations, simplified for Gemma's templates.

Those templates follow no `$ref` or `anyOf`, and show only a few keywords. So references are written out, an optional
value becomes `nullable`, and every other keyword that the model should know goes into the description.
"""

import json
from typing import Any

from .schemas import Schema, merged, normalized, resolved, type_of

_DROPPED_KEYWORDS = {"title", "$schema", "$id", "$comment", "$defs", "definitions", "discriminator"}
_KEYWORDS_WITH_SCHEMA_DICT = ("properties", "patternProperties")
_KEYWORDS_WITH_SCHEMA_LIST = ("prefixItems", "anyOf", "oneOf", "allOf")
_KEYWORDS_WITH_SCHEMA = ("items", "additionalProperties", "propertyNames", "contains", "contentSchema", "not")
_SHOWN_KEYWORDS = {"string": ("enum",), "array": ("items",), "object": ("properties", "required")}
_MAX_REPEATS = 64  # writing out every use of every definition can take exponential space


def declared(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool in OpenAI's shape, with the same meaning in the keywords that the templates show."""
    function = tool["function"]
    first_pass = _Inliner(function["parameters"], labelled=set())
    first_pass.inlined({"$ref": "#"})
    inliner = _Inliner(function["parameters"], labelled=first_pass.named)
    parameters = _shown(inliner.inlined({"$ref": "#"}))
    # The templates show no description of the parameters as a whole.
    description = str(function.get("description", ""))
    more = parameters.pop("description", "")
    if more not in description:
        description = more if more.startswith(description) else f"{description} {more}"
    return tool | {"function": function | {"description": description, "parameters": parameters}}


class _Inliner:
    """Replaces references by their definitions. One that recurs is given by its name."""

    def __init__(self, root: Schema, labelled: set[str]) -> None:
        """labelled: the references whose definitions are to carry their names."""
        self.named: set[str] = set()  # the references that were left as a name
        self._root = root
        self._labelled = labelled
        self._open: set[str] = set()
        self._written: set[str] = set()
        self._repeats = 0

    def inlined(self, schema: object) -> Schema:
        own = {
            key: self._inner(key, value) for key, value in normalized(schema).items() if key not in _DROPPED_KEYWORDS
        }
        parts = own.pop("allOf", [])
        if "$ref" in own:
            parts.append(self._definition(own.pop("$ref")))
        for keyword in ("anyOf", "oneOf"):
            choices = [choice for choice in own.get(keyword, ()) if choice.get("type") != ["null"]]
            if choices and len(choices) < len(own[keyword]):
                own |= {keyword: choices, "nullable": True}
            if len(choices) == 1:
                parts += own.pop(keyword)
        whole = merged([*parts, own])
        descriptions = [str(part["description"]) for part in (own, *parts) if part.get("description")]
        if descriptions:
            whole["description"] = " ".join(dict.fromkeys(descriptions))
        return whole

    def _inner(self, keyword: str, value: Any) -> Any:
        if keyword in _KEYWORDS_WITH_SCHEMA_DICT:
            return {name: self.inlined(each) for name, each in value.items() if each is not False}
        if keyword in _KEYWORDS_WITH_SCHEMA_LIST:
            return [self.inlined(each) for each in value]
        return self.inlined(value) if keyword in _KEYWORDS_WITH_SCHEMA and isinstance(value, dict) else value

    def _definition(self, reference: str) -> Schema:
        definition = resolved(reference, self._root)
        name = "parameters" if reference == "#" else reference.rpartition("/")[2]
        is_repeat = reference in self._written
        if reference in self._open or (is_repeat and self._repeats >= _MAX_REPEATS):
            self.named.add(reference)
            return {"type": _types(normalized(definition)), "same as": name}
        if is_repeat:
            self._repeats += 1
        self._written.add(reference)
        self._open.add(reference)
        written = self.inlined(definition)
        self._open.remove(reference)
        return written | {"named": name} if reference in self._labelled else written


def _shown(schema: Schema) -> Schema:
    """A schema without references, in the keywords that the templates show."""
    if "allOf" in schema:  # of a property that two merged schemas have
        schema = merged([*schema["allOf"], {key: value for key, value in schema.items() if key != "allOf"}])
    types = _types(schema)
    kind = "|".join(each for each in types if each != "null" or len(types) == 1) or "any"
    shown: Schema = {"type": kind}
    if schema.get("nullable") or ("null" in types and len(types) > 1):
        shown["nullable"] = True
    if kind == "object":
        shown["properties"] = {}  # without it, the templates take the keywords for properties
    notes = {}
    for key, value in schema.items():
        if key in ("type", "nullable", "description") or (key == "additionalProperties" and value is False):
            continue
        if key not in _SHOWN_KEYWORDS.get(kind, ()) or isinstance(value, bool):
            notes[key] = value
        elif key == "properties":
            shown[key] = {name: _shown(each) for name, each in value.items()}
        elif key == "items":
            shown[key] = _shown(value) if value else {}
        else:
            shown[key] = value
    description = str(schema.get("description", ""))
    if notes:
        description = f"{description} ({_spelled(notes)[1:-1]})".lstrip()
    return shown | {"description": description} if description else shown


def _types(schema: Schema) -> list[str]:
    """The types that the schema states or implies. Empty if it allows any."""
    if schema.get("type"):
        return schema["type"]
    if "enum" in schema:
        return list(dict.fromkeys(map(type_of, schema["enum"])))
    if "properties" in schema:
        return ["object"]
    if "items" in schema:
        return ["array"]
    choices = schema.get("anyOf") or schema.get("oneOf") or []
    of_choices = [_types(normalized(choice)) for choice in choices]
    if not all(of_choices):
        return []
    return list(dict.fromkeys(kind for types in of_choices for kind in types))


def _spelled(value: object) -> str:
    """Like JSON, but with nothing escaped, as the model writes its strings."""
    if isinstance(value, dict):
        pairs = []
        for key, item in value.items():
            is_one_type = key == "type" and isinstance(item, list) and len(item) == 1
            pairs.append(f"{key}: {_spelled(item[0] if is_one_type else item)}")
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_spelled, value)) + "]"
    return f'"{value}"' if isinstance(value, str) else json.dumps(value)
