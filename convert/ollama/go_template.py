"""Translates a chat template from Go's text/template, as Ollama runs it, into Jinja."""

import json
import re
from collections.abc import Iterator

from ...errors import ChatTemplateError

_STRING = r'"(?:\\.|[^"\\])*"|`[^`]*`'
_ACTION = re.compile(rf"\{{\{{((?>{_STRING}|/\*.*?\*/|.)*?)\}}\}}", re.S)
_TOKEN = re.compile(rf"{_STRING}|\)(?:\.\w+)*|[(|]|[^\s()|]+")
_DECLARATION = re.compile(r"(\$\w+)(?:\s*,\s*(\$\w+))?\s*(:?=)(.*)", re.S)
_PATH = re.compile(r"(\$\w*)?((?:\.\w+)*|\.)")
_SPACES = " \t\r\n"
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
# By name and number of arguments. `and`, `or` and `eq` take any number.
_FUNCTIONS = {
    ("not", 1): "not {}",
    ("len", 1): "{} | length",
    ("ne", 2): "{} != {}",
    ("lt", 2): "{} < {}",
    ("le", 2): "{} <= {}",
    ("gt", 2): "{} > {}",
    ("ge", 2): "{} >= {}",
    ("index", 2): "{}[{}]",
    ("slice", 2): "{}[{}:]",
    ("slice", 3): "{}[{}:{}]",
    ("currentDate", 0): "strftime_now('%Y-%m-%d')",
}

# Ollama joins neighbouring messages of one role.
_COLLATE = r"""
{%- set chat = namespace(turns=[]) -%}
{%- for message in messages -%}
    {%- if chat.turns and chat.turns[-1].Role == message.role -%}
        {%- set joined = chat.turns[-1].Content + '\n\n' + message.content -%}
        {%- set chat.turns = chat.turns[:-1] + [{'Role': message.role, 'Content': joined}] -%}
    {%- else -%}
        {%- set chat.turns = chat.turns + [{'Role': message.role, 'Content': message.content}] -%}
    {%- endif -%}
{%- endfor -%}
"""
_ALL_AT_ONCE = r"""
{%- if not add_generation_prompt -%}
    {{- raise_exception("Ollama's template cannot end a finished conversation. Load the model with a chat template") -}}
{%- endif -%}
{%- set system = chat.turns | selectattr('Role', 'eq', 'system') | join('\n\n', 'Content') -%}
{{- whole(dict(thinking, System=system, Messages=chat.turns)) -}}
"""
# A template that does not read .Messages is run once for each exchange. The last run stops at .Response.
_BY_EXCHANGE = r"""
{%- set chat.exchange = {} -%}
{%- for turn in chat.turns -%}
    {%- set field = {'system': 'System', 'user': 'Prompt', 'assistant': 'Response'}[turn.Role] -%}
    {%- if (field == 'System' and chat.exchange.Prompt) or (field != 'Response' and chat.exchange.Response) -%}
        {{- whole(dict(thinking, **chat.exchange)) -}}
        {%- set chat.exchange = {} -%}
    {%- endif -%}
    {%- set chat.exchange = dict(chat.exchange, **{field: turn.Content}) -%}
{%- endfor -%}
{{- (until_response if add_generation_prompt else whole)(dict(thinking, **chat.exchange)) -}}
"""


def to_jinja(source: str) -> str:
    """The result sees no tools. A function that we lack fails only when it is called, which those for tools are not."""
    thinking = "{}"
    if ".Think" in source:
        thinking = "{'Think': enable_thinking is true, 'IsThinkSet': enable_thinking is defined}"
    start = f"{{%- set thinking = {thinking} -%}}{_COLLATE}"
    if _mentions(source, "Messages"):
        return _macro("whole", source) + start + _ALL_AT_ONCE
    if not _mentions(source, "Response"):
        source += "{{ .Response }}"
    return _macro("whole", source) + _macro("until_response", source, last_field="Response") + start + _BY_EXCHANGE


def _mentions(source: str, field: str) -> bool:
    return any(re.search(rf"\.{field}\b", action) for action in _ACTION.findall(source))


def _macro(name: str, source: str, last_field: str | None = None) -> str:
    """last_field: the macro ends at the first action that reads it."""
    translator = _Translator()
    for text, action in _pieces(source):
        translator.text(text)
        translator.action(action)
        if last_field and re.search(rf"\.{last_field}\b", action):
            while translator.closers:
                translator.action("end")
            break
    if translator.closers:
        raise ChatTemplateError("a block lacks its {{ end }}")
    return "".join([f"{{% macro {name}(root) %}}{{% set go = namespace() %}}", *translator.written, "{% endmacro %}"])


def _pieces(source: str) -> Iterator[tuple[str, str]]:
    """Each text and the action after it, less the spaces that {{- and -}} take away. Comments become empty."""
    stretches = [*_ACTION.split(source), ""]
    trims_next = False
    for text, action in zip(stretches[::2], stretches[1::2], strict=True):
        if trims_next:
            text = text.lstrip(_SPACES)
        if re.match(r"-\s", action):
            text = text.rstrip(_SPACES)
            action = action[1:]
        trims_next = bool(re.search(r"\s-\Z", action))
        action = action.removesuffix("-").strip()
        yield text, "" if action.startswith("/*") else action


class _Translator:
    """Go's variables become attributes of one namespace, because Jinja forgets what is set inside a loop."""

    def __init__(self) -> None:
        self.written: list[str] = []
        self.closers: list[str] = []  # the tag that ends each open block
        self._scopes = [{".": "root", "$": "root"}]  # Jinja's name for the dot and for each variable

    def text(self, text: str) -> None:
        if text:
            self.written.append(f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}")

    def action(self, action: str) -> None:
        keyword, rest = re.findall(r"(\w*)\s*(.*)", action, re.S)[0]
        if keyword in ("else", "end") and not self.closers:
            raise ChatTemplateError(f"{{{{ {keyword} }}}} is outside any block")
        if keyword in ("if", "with", "range"):
            self._open(keyword, rest)
        elif keyword == "else":
            self._scopes[-1].pop(".", None)
            self._tag(f"elif {self._value(rest[2:])}" if re.match(r"if\b", rest) else f"else {rest}")
        elif keyword == "end":
            self._scopes.pop()
            self._tag(self.closers.pop())
        elif keyword in ("break", "continue"):
            self._tag(keyword)
        elif _DECLARATION.fullmatch(action):
            self._assign(action)
        elif action:
            self.written.append(f"{{{{ {self._value(action)} }}}}")

    def _tag(self, statement: str) -> None:
        self.written.append(f"{{% {statement} %}}")

    def _open(self, keyword: str, pipeline: str) -> None:
        self._scopes.append({})
        declared = _DECLARATION.fullmatch(pipeline)
        if keyword == "range":
            self._tag(f"for item in {self._value(declared[4] if declared else pipeline)}")
            self._declare(".", "item")
            if declared and declared[2]:
                self._declare(declared[1], "loop.index0")
            if declared:
                self._declare(declared[2] or declared[1], "item")
            self.closers.append("endfor")
            return
        value = self._assign(pipeline) if declared else self._value(pipeline)
        self._tag(f"if {value}")
        if keyword == "with":
            self._declare(".", value)
        self.closers.append("endif")

    def _assign(self, declaration: str) -> str:
        """Returns Jinja's name for the variable."""
        variable, _, operator, pipeline = _DECLARATION.findall(declaration)[0]
        if operator == ":=":
            self._declare(variable, self._value(pipeline))
        else:
            self._tag(f"set {self._lookup(variable)} = {self._value(pipeline)}")
        return self._lookup(variable)

    def _declare(self, variable: str, value: str) -> None:
        self._scopes[-1][variable] = f"go.v{len(self.written)}"
        self._tag(f"set {self._lookup(variable)} = {value}")

    def _lookup(self, variable: str) -> str:
        for scope in reversed(self._scopes):
            if variable in scope:
                return scope[variable]
        raise ChatTemplateError(f"the variable {variable} is not defined")

    def _value(self, pipeline: str) -> str:
        return self._pipeline(iter(_TOKEN.findall(pipeline)))

    def _pipeline(self, tokens: Iterator[str]) -> str:
        """Reads to the end, or to the parenthesis that closes it. What is piped becomes the last argument."""
        words: list[str] = []
        piped: list[str] = []
        for token in tokens:
            if token.startswith(")"):
                return _command(words + piped) + token[1:]
            if token == "|":
                piped = [_command(words + piped)]
                words = []
            elif token == "(":
                words.append(self._pipeline(tokens))
            else:
                words.append(self._word(token))
        return _command(words + piped)

    def _word(self, token: str) -> str:
        """A value in parentheses, or the bare name of a function."""
        if token.startswith("`"):
            return f"({json.dumps(token[1:-1], ensure_ascii=False)})"
        if token.startswith('"') or token.removeprefix("-").isdecimal():
            return f"({token})"
        if token in _CONSTANTS:
            return f"({_CONSTANTS[token]})"
        if path := _PATH.fullmatch(token):
            return f"({self._lookup(path[1] or '.')}{path[2].removesuffix('.')})"
        return token


def _command(words: list[str]) -> str:
    if not words:
        raise ChatTemplateError("an action is empty")
    name, *arguments = words
    if name.startswith("(") and not arguments:
        return name
    if name in ("and", "or"):
        return f"({f' {name} '.join(arguments)})"
    if name == "eq" and arguments:
        return f"({arguments[0]} in [{', '.join(arguments[1:])}])"
    if (name, len(arguments)) in _FUNCTIONS:
        return f"({_FUNCTIONS[name, len(arguments)].format(*arguments)})"
    return f"(raise_exception({json.dumps(f'the function {name} is not supported')}))"
