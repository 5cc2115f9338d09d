"""Arguments as Gemma 4 writes them: like JSON, but with bare, sorted keys, and strings unescaped between markers."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from .schemas import Schema

_KEY = r'[^\x00-\x20{}\[\],:"<]+'
_LONGEST_COUNTED = 100  # llguidance cannot count much further while it also watches for the marker
_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "$defs", "definitions"}
_NOTES |= {"nullable", "readOnly", "writeOnly"}
_OWN = {  # the keywords that the rules here enforce, by type
    "string": {"minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_SCALARS = {"type": ["number", "boolean", "null"]}


def written(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        pairs = (f"{_key(key, quote)}:{written(value[key], quote)}" for key in sorted(value, key=str.lower))
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ",".join(written(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) and quote not in value else json.dumps(value)


def as_json(text: str, start: int, quote: str) -> tuple[str, int] | None:
    """The object at `start`, and where it ends; None until it is whole. Parts of it may be JSON already."""
    marker, parts, depth = re.escape(quote), [], 0
    piece = re.compile(rf'{marker}(.*?){marker}|(?<=[{{,])({_KEY})(?=:)|"(?:[^"\\]|\\.)*"|(?!{marker})[^"]', re.S)
    while found := piece.match(text, start):
        string = found[2] if found[1] is None else found[1]
        parts.append(found[0] if string is None else json.dumps(string, ensure_ascii=False))
        start, depth = found.end(), depth + (found[0] == "{") - (found[0] == "}")
        if not depth:
            return "".join(parts), start
    return None


def bare_rules(name: str, quote: str, schema: Schema, as_json: Callable[[Mapping[str, Any]], str]) -> list[str]:
    """In llguidance's Lark. A part with other keywords than ours, such as a pattern, is written as JSON."""
    rules = _Rules(name, quote, schema, as_json)
    try:
        return [f"{name}: {rules.of(schema)}", *rules.rules]
    except (TypeError, ValueError, AttributeError, RecursionError):  # llguidance says better what is wrong with it
        return [f"{name}: {as_json(schema)}"]


class _Rules:
    def __init__(self, prefix: str, quote: str, root: Schema, as_json: Callable[[Mapping[str, Any]], str]) -> None:
        self._prefix, self._quote, self._root, self._as_json = prefix, quote, root, as_json
        self._names: dict[str, str] = {}
        self.rules: list[str] = []

    def of(self, schema: Any) -> str:
        """The name of its rule."""
        given = schema.items() if isinstance(schema, dict) else ()
        schema = {key: value for key, value in given if key not in _NOTES and not key.startswith("x-")}
        if (key := json.dumps(schema)) not in self._names:
            name = self._names[key] = f"{self._prefix}_{len(self._names)}"
            definitions = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
            self.rules.append(f"{name}: {self._own(name, schema) or self._as_json(schema | definitions)}")
        return self._names[key]

    def _own(self, name: str, schema: Schema) -> str | None:
        others, kind = schema.keys() - {"type"}, schema.get("type")
        match schema:
            case {"$ref": str(path)} if len(schema) == 1:
                _, *steps = path.split("/")
                found = self._root.get(steps[0], {}).get(steps[1]) if len(steps) == 2 else None
                return self.of(self._root) if path == "#" else None if found is None else self.of(found)
            case {"anyOf": [_, *_] as choices} if len(schema) == 1:
                return " | ".join(map(self.of, choices))
            case {"const": str(value)} if others == {"const"} and kind in (None, "string"):
                return json.dumps(written(value, self._quote))
            case {"enum": [_, *_] as values} if others == {"enum"} and all(isinstance(each, str) for each in values):
                return " | ".join(json.dumps(written(value, self._quote)) for value in values)
            case {"type": [_, *_] as kinds} if others <= set().union(*_OWN.values()):
                return " | ".join(
                    self.of({"type": k} | {o: schema[o] for o in others & _OWN.get(k, set())}) for k in kinds
                )
        if not schema:
            return " | ".join(map(self.of, [*({"type": each} for each in _OWN), _SCALARS]))
        if not isinstance(kind, str) or kind not in _OWN or others - _OWN[kind]:
            return None
        return {"string": self._string, "array": self._array, "object": self._object}[kind](name, schema)

    def _string(self, name: str, schema: Schema) -> str | None:
        least, quote = schema.get("minLength", 0), json.dumps(self._quote)
        content = f"/(?s:.{{{least:d},{_most(schema, 'maxLength')}}})/"
        if not least:
            self.rules.append(f"{name}_rest[lazy]: {content} {quote}")
            return f"{quote} {name}_rest"
        if max(least, schema.get("maxLength", 0)) > _LONGEST_COUNTED:
            return None
        self.rules.append(f"{name.upper()}: {quote} ({content} & ~(TEXT {quote} TEXT)) {quote}")
        return name.upper()

    def _array(self, name: str, schema: Schema) -> str | None:
        least, most, items = schema.get("minItems", 0), schema.get("maxItems"), schema.get("items", {})
        if most == 0 or not isinstance(items, dict):
            return None
        more = f"{max(least - 1, 0):d},{_most(schema, 'maxItems', -1)}"
        return f'"[" ({self.of(items)} ("," {self.of(items)}){{{more}}}){"?" * (not least)} "]"'

    def _object(self, name: str, schema: Schema) -> str:
        required, more = schema.get("required", []), schema.get("additionalProperties", True)
        properties = dict.fromkeys(required, more) | schema.get("properties", {})
        if not properties and more is not False:
            pair = f'(/{_KEY}:/ | {self.of({"type": "string"})} ":") {self.of(more)}'
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        # From the last key back: what may follow an earlier pair, and what may come if none has.
        after = first = '"}"'
        for i, key in enumerate(sorted((k for k in properties if properties[k] is not False), key=str.lower)[::-1]):
            pair = f"{json.dumps(_key(key, self._quote) + ':')} {self.of(properties[key])}"
            is_optional = key not in required
            self.rules.append(f"{name}_first_{i}: {pair} {after}" + f" | {first}" * is_optional)
            self.rules.append(f'{name}_after_{i}: ("," {pair}){"?" * is_optional} {after}')
            first, after = f"{name}_first_{i}", f"{name}_after_{i}"
        return f'"{{" {first}'


def _most(schema: Schema, key: str, more: int = 0) -> str:
    return f"{schema[key] + more:d}" if key in schema else ""


def _key(key: str, quote: str) -> str:
    return key if re.fullmatch(_KEY, key) else written(key, quote)
