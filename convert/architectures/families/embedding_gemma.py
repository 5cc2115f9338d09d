"""EmbeddingGemma 2's checkpoint formats. They are Gemma 4's, but for the two-way sliding window.

config.json gives the window's radius, GGUF gives twice that, and our config has the radius plus one.
"""

from collections.abc import Mapping
from typing import Any

from ....model.families.embedding_gemma import EmbeddingGemma, EmbeddingGemmaConfig
from ....text.embedding import PoolingConfig
from ...checkpoint import Stored
from ...fields import Fields
from ..base import Architecture
from ..gemma4 import Gemma4Files
from ..name_map import NameMap

_CONTEXT = 8192  # what it was trained for; its files claim Gemma 4's
_TASKS = {
    "query": "search result",
    "QuestionAnswering": "question answering",
    "FactChecking": "fact checking",
    "CodeRetrieval": "code retrieval",
    "Classification": "classification",
    "Clustering": "clustering",
    "SentenceSimilarity": "sentence similarity",
}
_PROMPTS = {name: f"task: {task} | query: " for name, task in _TASKS.items()} | {"document": "title: none | text: "}
_IN_A_LAYER = ("per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm")
_BEFORE_THE_LAYERS = ("per_layer_model_projection", "per_layer_projection_norm")


class EmbeddingGemmaFiles(Gemma4Files):
    config_class = EmbeddingGemmaConfig
    model_class = EmbeddingGemma
    hf_model_types = ("embedding_gemma2_text", "embedding_gemma2")
    hf_class = "EmbeddingGemma2TextModel"
    hf_defaults = Gemma4Files.hf_defaults | {"rope_parameters": {}}
    hf_spelling = NameMap(
        {name: f"ple_block.{name}" for name in _IN_A_LAYER} | {name: f"ple.{name}" for name in _BEFORE_THE_LAYERS}
    )
    hf_multimodal_prefix = "language_model."
    gguf_modules = Gemma4Files.gguf_modules | {"embedding_projection": "output"}
    tower_types = ("gemma4v", "gemma4a")
    always_adds_eos = True
    usual_pooling_config = PoolingConfig("mean", True, _PROMPTS)

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        values = super().read_hf_config(settings)
        return _as_encoder(values, values["window"], settings.get("embedding_dim", int, 768))

    def write_hf_config(self, config: Any) -> dict[str, Any]:
        own = {"sliding_window": config.window - 1, "embedding_dim": config.embedding_size}
        return super().write_hf_config(config) | own

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        values = super().read_gguf_config(keys, tensors)
        return _as_encoder(values, values["window"] // 2, keys.get("embedding_length_out", int))

    def write_gguf_config(self, config: Any) -> dict[str, Any]:
        own = {"attention.sliding_window": 2 * (config.window - 1), "embedding_length_out": config.embedding_size}
        return super().write_gguf_config(config) | own | {"attention.causal": False}

    def hf_prefix(self, config: Any) -> str:
        return ""

    def llama_cpp_assumes(self, config: Any) -> list[str]:
        return Architecture.llama_cpp_assumes(self, config)


def _as_encoder(values: dict[str, Any], radius: int, embedding_size: int) -> dict[str, Any]:
    own = {"window": radius + 1, "context_length": min(values["context_length"], _CONTEXT)}
    return values | own | {"embedding_size": embedding_size, "per_layer_vocab_size": 0, "tied_head": False}
