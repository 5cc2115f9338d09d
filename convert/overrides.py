"""Metadata that the user sets. Text, as the command line gives it, is read as the type that its key has."""

import json
import re
from typing import Any

import numpy as np

from ..errors import InvalidArgument
from ..model import Config
from .checkpoint import tensor_shapes
from .gguf.file import ARRAY, SCALARS, STRING
from .gguf.write import encoded

_LLAMA_CPP_TYPES = {"int": int, "float": float, "bool": bool, "str": str}
_ACCEPTED: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}  # by NumPy's kind
_LAYOUT_KEYS = ("general.architecture", "general.alignment", "general.type", "split.")


def json_override(key: str, value: Any, current: Any) -> Any:
    value = _parsed(key, value, isinstance(current, str))
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise InvalidArgument(f"{key} cannot be {value!r:.60} in JSON") from None
    return float(value) if type(current) is float and type(value) is int else value


def gguf_override(key: str, value: Any, current: Any) -> Any:
    """A key keeps its type, because llama.cpp refuses a file in which it has another."""
    if key.startswith(_LAYOUT_KEYS):
        raise InvalidArgument(f"{key} describes the file's own layout, so it cannot be overridden")
    codes = [] if current is None else np.frombuffer(encoded(current)[:8].ljust(8, b"\0"), "<I").tolist()
    is_list = codes[:1] == [ARRAY]
    code = codes[is_list] if codes else None
    value = _parsed(key, value, code == STRING and not is_list)
    items = value if isinstance(value, list) else [value]
    kinds = set(map(type, items))
    if code is None:
        fits = kinds in ({str}, {bool}) or kinds <= {int, float}
    elif code in SCALARS:
        fits = kinds <= _ACCEPTED[np.dtype(SCALARS[code]).kind]
    else:
        fits = kinds <= {str}
    if not fits or (code is not None and is_list != isinstance(value, list)):
        what = "text" if code == STRING else np.dtype(SCALARS[code]).name if code in SCALARS else "numbers or text"
        raise InvalidArgument(f"{key} holds {'a list of ' * is_list}{what}, so it cannot be {value!r:.60}")
    try:
        with np.errstate(over="raise"):
            encoded(np.array(value, SCALARS[code]) if code in SCALARS else value)
    except (OverflowError, FloatingPointError):
        raise InvalidArgument(f"{value!r:.60} is out of range for {key}") from None
    return np.array(value, SCALARS[code]) if code in SCALARS else value


def check_same_tensors(config: Config, overridden: Config) -> None:
    """An override must not make the result unloadable."""
    written, described = tensor_shapes(config), tensor_shapes(overridden)
    if unfit := [name for name in written | described if written.get(name) != described.get(name)]:
        raise InvalidArgument(f"the overrides describe a model that the tensors do not fit, starting at {unfit[0]}")


def _parsed(key: str, value: Any, is_text: bool) -> Any:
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
