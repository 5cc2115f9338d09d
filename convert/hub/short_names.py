"""Gemma 3n's short names."""

import re

_SHORT = re.compile(r"(?:gemma3n:)?(e[24]b)(?:(?::|-it-)(\w+))?|gemma3n(?::latest)?", re.I)


def full_name(name: str) -> str:
    """On the hub, for "e2b", "e4b:Q8_0" or "gemma3n:e2b". As in Ollama, plain "gemma3n" is E4B. Others stay."""
    if not (short := _SHORT.fullmatch(name.strip())):
        return name
    quant = (short[2] or "Q4_K_M").upper().replace("FP16", "F16")
    return f"unsloth/gemma-3n-{(short[1] or 'e4b').upper()}-it-GGUF:{quant}"
