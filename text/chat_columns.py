"""The chat options in a data set's row, such as its tools, in the forms that CSV, Arrow and pandas give them."""

import json
from collections.abc import Mapping
from typing import Any

from ..errors import InvalidArgument
from .media_columns import is_blank

CHAT_COLUMNS = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")


def chat_options_in(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row's `ChatOptions`."""
    settings = {name: row[name] for name in CHAT_COLUMNS if not is_blank(row.get(name))}
    for name, value in settings.items():
        if isinstance(value, str) and value not in ("auto", "none", "required"):  # as in CSV, and TRL's tools
            try:
                settings[name] = json.loads(value.lower() if name == "parallel_tool_calls" else value)
            except (ValueError, RecursionError):
                raise InvalidArgument(f'"{name}" must be written as JSON, not {value!r:.60}') from None
    try:
        return _without_padding(settings)
    except RecursionError:
        raise InvalidArgument("the tools or the template's variables are nested too deep") from None


def _without_padding(value: Any) -> Any:
    """Arrow gives an object every key that another in its column has, as null. pandas gives a list as an array."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        # In a JSON Schema, null is a real value for these two keys.
        kept = {key: item for key, item in value.items() if item is not None or key in ("default", "const")}
        return {key: _without_padding(item) for key, item in kept.items()}
    if isinstance(value, list | tuple):
        return [_without_padding(item) for item in value]
    return value
