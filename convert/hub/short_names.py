"""Gemma 3n's short names."""

import re

_SHORT = re.compile(r"(?:gemma3n:)?(e[24]b)(?:(?::|-it-)(\w+))?|gemma3n(?::latest)?", re.I)


def full_name(name: str) -> str:
    """The hub's name for "e2b", "e4b:Q8_0" or "gemma3n:e2b". Any other name is returned as it is."""
    short = _SHORT.fullmatch(name.strip())
    if not short:
        return name
    size = (short[1] or "e4b").upper()  # as in Ollama, plain "gemma3n" is E4B
    quant = (short[2] or "Q4_K_M").upper().replace("FP16", "F16")
    return f"unsloth/gemma-3n-{size}-it-GGUF:{quant}"
