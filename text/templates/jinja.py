"""A chat template's Jinja, run in a sandbox: the dialect that transformers defines and checkpoints are written in."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn

from ...errors import ChatTemplateError


class Rejection(ChatTemplateError):
    """The template itself refused the messages."""


class JinjaTemplate:
    def __init__(self, source: str) -> None:
        from jinja2 import nodes
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.globals.update(raise_exception=_reject, strftime_now=_strftime_now)
        jinja.filters["tojson"] = _to_json
        # {% generation %} only labels text for training, so it becomes {% with %}, which does nothing.
        source = re.sub(r"(\{%[-+]?\s*)(end)?generation\b", r"\1\2with", source)
        with _explaining_failure():
            tree = jinja.parse(source)
            # The template's string literals, and the attributes that it reads. They show which keys and roles it knows.
            self.strings = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
            self.fields = {node.attr for node in tree.find_all(nodes.Getattr)}
            self._compiled = jinja.from_string(tree)

    def render(self, /, **variables: Any) -> str:
        with _explaining_failure():
            return self._compiled.render(**variables)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)


def _to_json(value: object, **options: Any) -> str:
    options["ensure_ascii"] = False
    return json.dumps(value, **options)


def _reject(message: str) -> NoReturn:
    raise Rejection(f"the chat template rejects these messages: {message}")


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except ChatTemplateError:
        raise
    except Exception as error:  # a template is foreign code and can fail in any way
        line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
        raise ChatTemplateError(f"the chat template failed{line}: {error}") from None
