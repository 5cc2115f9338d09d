"""Metadata that the user sets. Text, as the command line gives it, is read as the type that its key has."""

import json
import re
from typing import Any

from ..errors import InvalidArgument
from ..model import Config
from .fitting import tensor_shapes

_LLAMA_CPP_TYPES = {"int": int, "float": float, "bool": bool, "str": str}


def json_override(key: str, value: Any, current: Any) -> Any:
    value = parsed(key, value, isinstance(current, str))
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise InvalidArgument(f"{key} cannot be {value!r:.60} in JSON") from None
    return float(value) if type(current) is float and type(value) is int else value


def check_same_tensors(config: Config, overridden: Config) -> None:
    """An override must not make the result unloadable."""
    written, described = tensor_shapes(config), tensor_shapes(overridden)
    if unfit := [name for name in {**written, **described} if written.get(name) != described.get(name)]:
        raise InvalidArgument(f"the overrides describe a model that the tensors do not fit, starting at {unfit[0]}")


def parsed(key: str, value: Any, is_text: bool) -> Any:
    """Text may be JSON, or name its type as llama.cpp's flag does: int:5, float:0.5, bool:true, str:5."""
    if not isinstance(value, str):
        return value
    typed = re.fullmatch(r"(int|float|bool|str):(.*)", value, re.S)
    kind, text = (_LLAMA_CPP_TYPES[typed[1]], typed[2]) if typed else (str if is_text else None, value)
    try:
        if kind is bool:
            return {"true": True, "false": False}[text.lower()]
        return kind(text) if kind else json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, KeyError, RecursionError):
        if typed:
            raise InvalidArgument(f"{key} cannot be {value!r:.60}: that is no {typed[1]}") from None
        return text
