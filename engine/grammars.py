"""Checks the options `regex` and `grammar`, before llguidance compiles them."""

import json
import re
from contextlib import suppress
from functools import partial

from ..errors import InvalidArgument
from .schema import schema_text

# llguidance follows rules and brackets by recursion, and too many levels would overflow the stack and end the process.
MAX_LENGTH = 100_000  # characters
MAX_RULES = 500
MAX_BRACKETS = 1500
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# A string, a character class, a comment or a name.
_GBNF_PART = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^]\\])*\]?|#.*|(?P<name>[A-Za-z][\w-]*)')
_GBNF_ESCAPE = re.compile(r"\\(?:u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|.)")
_LARK_RULE = re.compile(r"^[ \t]*[?!]?[\w.-]+(?:\[[^\n]*\])?[ \t]*:", re.MULTILINE)
_SCHEMA_START = re.compile(r"%json\s*(?=\{)")
_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x"}


def regex_text(given: object) -> str:
    if isinstance(given, re.Pattern) and isinstance(given.pattern, str):
        if given.flags & re.ASCII:
            raise InvalidArgument("regex cannot have the flag ASCII. Write classes such as [0-9] instead")
        flags = "".join(letter for flag, letter in _FLAGS.items() if given.flags & flag)
        given = f"(?{flags}){given.pattern}" if flags else given.pattern
    return _text("regex", given)


def lark_text(given: object) -> str:
    """A grammar in Lark's form, or in llama.cpp's GBNF, in the first of those."""
    text = _text("grammar", given)
    if _GBNF_RULE.search(text):
        text = _from_gbnf(text)
    rules = len(_LARK_RULE.findall(text))
    if not rules:
        raise InvalidArgument(f'a grammar has rules such as start: "yes" | "no", or root ::= "yes", not {text!r:.60}')
    if rules > MAX_RULES:
        raise InvalidArgument(f"the grammar has {rules} rules, and the most is {MAX_RULES}")
    brackets = text.count("(") + text.count("[")
    if brackets > MAX_BRACKETS:
        raise InvalidArgument(f"the grammar opens {brackets} brackets, and the most is {MAX_BRACKETS}")
    for start in _SCHEMA_START.finditer(text):
        with suppress(json.JSONDecodeError, RecursionError):  # llguidance refuses those, and says where
            schema, _ = json.JSONDecoder().raw_decode(text, start.end())
            schema_text(schema)  # for its limits
    return text


def _from_gbnf(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        return gbnf_to_lark(_plain_gbnf(text))
    except Exception as error:  # it raises plain Exception
        raise InvalidArgument(f"the grammar cannot be used: {error!s:.300}") from None


def _plain_gbnf(text: str) -> str:
    """The same grammar without what llguidance's converter gets wrong: some escapes, and names that it would merge."""
    names = {"root": "root"}
    taken = {"root", "start"}

    def plain(part: re.Match[str]) -> str:
        name = part["name"]
        if name is None:
            is_string = part[0].startswith('"')
            return _GBNF_ESCAPE.sub(partial(_plain_escape, is_string), part[0])
        if name not in names:
            merged = re.sub("[-_]", "", name).lower()
            names[name] = f"{name}-{len(names)}" if merged in taken else name
            taken.add(merged)
        return names[name]

    return _GBNF_PART.sub(plain, text)


def _plain_escape(is_string: bool, escape: re.Match[str]) -> str:
    letter, digits = escape[0][1], escape[0][2:]
    if not digits:
        return letter if is_string and letter in "[]" else escape[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 0xA0 else chr(code)


def _text(name: str, given: object) -> str:
    if not isinstance(given, str) or not given:
        raise InvalidArgument(f"{name} must be text that is not empty, not {given!r:.80}")
    if len(given) > MAX_LENGTH:
        raise InvalidArgument(f"the {name} has {len(given)} characters, and the most is {MAX_LENGTH}")
    return given
