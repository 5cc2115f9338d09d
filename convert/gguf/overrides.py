"""Overrides of GGUF metadata (--override-kv)."""

from typing import Any

import numpy as np

from ...errors import InvalidArgument
from ..overrides import parsed
from .file import ARRAY, SCALARS, STRING
from .write import encoded

_ACCEPTED: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}  # by NumPy's kind
_LAYOUT_KEYS = ("general.architecture", "general.alignment", "general.type", "split.")


def gguf_override(key: str, value: Any, current: Any) -> Any:
    """A key keeps its type, because llama.cpp refuses a file in which it has another."""
    if key.startswith(_LAYOUT_KEYS):
        raise InvalidArgument(f"{key} describes the file's own layout, so it cannot be overridden")
    code, is_list = _type_of(current)
    value = parsed(key, value, code == STRING and not is_list)
    items = value if isinstance(value, list) else [value]
    kinds = set(map(type, items))
    if code is None:
        fits = kinds in ({str}, {bool}) or kinds <= {int, float}
    elif code in SCALARS:
        fits = kinds <= _ACCEPTED[np.dtype(SCALARS[code]).kind]
    else:
        fits = kinds <= {str}
    if not fits or (code is not None and is_list != isinstance(value, list)):
        what = f"a list of {_type_name(code)}" if is_list else _type_name(code)
        raise InvalidArgument(f"{key} holds {what}, so it cannot be {value!r:.60}")
    try:
        with np.errstate(over="raise"):
            typed = np.array(value, SCALARS[code]) if code in SCALARS else value
            encoded(typed)  # raises if a number is out of range
    except (OverflowError, FloatingPointError):
        raise InvalidArgument(f"{value!r:.60} is out of range for {key}") from None
    return typed


def _type_of(value: Any) -> tuple[int | None, bool]:
    """GGUF's type code for a value, or for its items if it is a list, and whether it is. A new key has no code."""
    if value is None:
        return None, False
    data = encoded(value)
    code = int.from_bytes(data[:4], "little")
    if code == ARRAY:
        return int.from_bytes(data[4:8], "little"), True
    return code, False


def _type_name(code: int | None) -> str:
    if code == STRING:
        return "text"
    if code in SCALARS:
        return np.dtype(SCALARS[code]).name
    return "numbers or text"
