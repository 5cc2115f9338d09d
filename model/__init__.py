"""The mathematics, as stateless modules. Start at gemma3n.py."""

from .backbone import Backbone
from .base import Block
from .config import Config
from .decoder import Decoder
from .gemma3 import Gemma3, Gemma3Config
from .gemma3n import AltUp, AltUpConfig, Gemma3n, Gemma3nConfig, Gemma3nLayer, Laurel, LaurelConfig
from .gemma4 import Gemma4, Gemma4Config
from .llama import Llama, LlamaConfig

__all__ = [
    "AltUp",
    "AltUpConfig",
    "Backbone",
    "Block",
    "Config",
    "Decoder",
    "Gemma3",
    "Gemma3Config",
    "Gemma3n",
    "Gemma3nConfig",
    "Gemma3nLayer",
    "Gemma4",
    "Gemma4Config",
    "Laurel",
    "LaurelConfig",
    "Llama",
    "LlamaConfig",
]
