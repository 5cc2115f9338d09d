"""GGUF metadata that the user sets."""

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
    codes = [] if current is None else np.frombuffer(encoded(current)[:8].ljust(8, b"\0"), "<I").tolist()
    is_list = codes[:1] == [ARRAY]
    code = codes[is_list] if codes else None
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
        what = "text" if code == STRING else np.dtype(SCALARS[code]).name if code in SCALARS else "numbers or text"
        raise InvalidArgument(f"{key} holds {'a list of ' * is_list}{what}, so it cannot be {value!r:.60}")
    try:
        with np.errstate(over="raise"):
            encoded(np.array(value, SCALARS[code]) if code in SCALARS else value)
    except (OverflowError, FloatingPointError):
        raise InvalidArgument(f"{value!r:.60} is out of range for {key}") from None
    return np.array(value, SCALARS[code]) if code in SCALARS else value
