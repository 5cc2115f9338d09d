"""Metadata overrides (--override-kv). Text from the command line is parsed as the type that its key has."""

import json
import re
from collections.abc import Callable
from typing import Any

from ..errors import InvalidArgument
from ..model import Config
from .fitting import tensor_shapes


def _parse_bool(text: str) -> bool:
    return {"true": True, "false": False}[text.lower()]


_PARSERS: dict[str, Callable[[str], object]] = {"int": int, "float": float, "bool": _parse_bool, "str": str}


def json_override(key: str, value: Any, current: Any) -> Any:
    value = parsed(key, value, isinstance(current, str))
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise InvalidArgument(f"{key} cannot be {value!r:.60} in JSON") from None
    return float(value) if type(current) is float and type(value) is int else value


def check_same_tensors(config: Config, overridden: Config) -> None:
    """An override must not make the result unloadable."""
    written = tensor_shapes(config)
    described = tensor_shapes(overridden)
    unfit = [name for name in {**written, **described} if written.get(name) != described.get(name)]
    if unfit:
        raise InvalidArgument(f"the overrides describe a model that the tensors do not fit, starting at {unfit[0]}")


def parsed(key: str, value: Any, is_text: bool) -> Any:
    """Text may be JSON, or name its type as llama.cpp's flag does: int:5, float:0.5, bool:true, str:5."""
    if not isinstance(value, str):
        return value
    typed = re.fullmatch(r"(int|float|bool|str):(.*)", value, re.S)
    if typed:
        kind, text = typed.groups()
        try:
            return _PARSERS[kind](text)
        except (ValueError, KeyError):
            raise InvalidArgument(f"{key} cannot be {value!r:.60}: that is no {kind}") from None
    if is_text:
        return value
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except (ValueError, RecursionError):
        return value
