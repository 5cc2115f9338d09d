"""How each architecture is stored in GGUF files and Hugging Face folders, one file each. Start at base.py."""

from .assumed import Assumed
from .base import Architecture, NamedSlice
from .families.bert import BertFiles
from .families.deepseek2 import DeepSeek2Files
from .families.embedding_gemma import EmbeddingGemmaFiles
from .families.gemma4_assistant import AssistantFiles
from .families.granite import GraniteFiles
from .families.ministral3 import Ministral3Files
from .families.rwkv7 import RWKV7Files
from .families.t5 import T5Files
from .gemma3 import Gemma3Files
from .gemma3n import Gemma3nFiles
from .gemma4 import Gemma4Files
from .gguf_format import GGUFFormat
from .hf_format import HFFormat
from .llama import LlamaFiles
from .name_map import NameMap
from .registry import (
    ONLY_HERE,
    architecture_of,
    gguf_architecture,
    gguf_format_of,
    hf_architecture,
    hf_format_of,
    register,
    register_subclass,
    registered,
    stored_config,
)

__all__ = [
    "ONLY_HERE",
    "Architecture",
    "Assumed",
    "GGUFFormat",
    "HFFormat",
    "NameMap",
    "NamedSlice",
    "architecture_of",
    "gguf_architecture",
    "gguf_format_of",
    "hf_architecture",
    "hf_format_of",
    "register",
    "register_subclass",
    "registered",
    "stored_config",
]

register(Gemma3nFiles())
register(Gemma3Files())
register(LlamaFiles())
register(Gemma4Files())
register(AssistantFiles())
register(EmbeddingGemmaFiles())
register(GraniteFiles())
register(BertFiles())
register(T5Files())
register(RWKV7Files())
register(DeepSeek2Files())
register(Ministral3Files())
