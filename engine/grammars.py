"""Checks the options `regex` and `grammar`, before llguidance compiles them."""

import json
import re
from contextlib import suppress

from ..errors import InvalidArgument
from .schema import schema_text

# llguidance follows rules and brackets by recursion, and too many levels would overflow the stack and end the process.
MAX_LENGTH = 100_000  # characters
MAX_RULES = 500
MAX_BRACKETS = 1500
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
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
        return gbnf_to_lark(text)
    except Exception as error:  # it raises plain Exception
        raise InvalidArgument(f"the grammar cannot be used: {error!s:.300}") from None


def _text(name: str, given: object) -> str:
    if not isinstance(given, str) or not given:
        raise InvalidArgument(f"{name} must be text that is not empty, not {given!r:.80}")
    if len(given) > MAX_LENGTH:
        raise InvalidArgument(f"the {name} has {len(given)} characters, and the most is {MAX_LENGTH}")
    return given
