"""The mathematics, as stateless modules. Start at gemma3n.py."""

from collections.abc import Callable

from .config import Config
from .decoder import Decoder
from .gemma3 import Gemma3
from .gemma3n import Gemma3n
from .llama import Llama

ARCHITECTURES: dict[str, Callable[[Config], Decoder]] = {"gemma3n": Gemma3n, "gemma3": Gemma3, "llama": Llama}

__all__ = ["ARCHITECTURES", "Config", "Decoder", "Gemma3", "Gemma3n", "Llama"]
