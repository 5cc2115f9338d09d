"""The mathematics, as stateless modules. Start at gemma3n.py."""

from .base import Block
from .config import Config
from .decoder import Decoder
from .gemma3 import Gemma3, Gemma3Config
from .gemma3n import Gemma3n, Gemma3nConfig
from .llama import Llama, LlamaConfig

__all__ = ["Block", "Config", "Decoder", "Gemma3", "Gemma3Config", "Gemma3n", "Gemma3nConfig", "Llama", "LlamaConfig"]
