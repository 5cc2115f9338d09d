"""Gemma 3's checkpoint formats. A folder stores its norms minus one, and Ollama's GGUFs need repairs."""

from collections.abc import Mapping
from typing import Any

from ...model import Gemma3, Gemma3Config
from ..checkpoint import Stored
from ..fields import Fields
from .assumed import Assumed, assumes_pattern
from .gemma import GemmaFiles
from .gguf_keys import PATTERN, matrix_rows

_27B_LAYERS = 62  # the 27B has its own attention scale, which its GGUF does not record

_OLLAMAS_OWN_KEYS = ("tokenizer.ggml.add_padding_token", "gemma3.mm.tokens_per_image", "gemma3.rope.global.freq_base")
_RENAMED = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
}
_PER_PIECE_KEYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type")
_STRETCHED_CONTEXT = 131_072
_ROPE_STRETCH = 8.0
_GEMMA2_LOGIT_CAP = 30


class Gemma3Files(GemmaFiles):
    config_class = Gemma3Config
    model_class = Gemma3
    hf_model_types = ("gemma3_text", "gemma3")
    hf_class = "Gemma3ForCausalLM"
    assumed = Assumed(rope_base=1e6, full_every=6)
    hf_needs_whole_heads = True
    hf_defaults = {
        **GemmaFiles.hf_defaults,
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
    }

    def write_hf_config(self, config: Gemma3Config) -> dict[str, Any]:
        """transformers requires an integer here. The remaining factor is multiplied into `query_weights`."""
        settings = super().write_hf_config(config)
        return settings | {"query_pre_attn_scalar": max(round(settings["query_pre_attn_scalar"]), 1)}

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        slides = isinstance(keys.raw(PATTERN), list) or keys.raw("attention.sliding_window")
        if not slides:
            keys = keys.updated({PATTERN: 1})  # every layer has full attention
        return super().read_gguf_config(keys, tensors)

    def assumed_scale(self, values: Mapping[str, Any]) -> float:
        if len(values["ffn_widths"]) != _27B_LAYERS:
            return super().assumed_scale(values)
        return max(values["hidden_size"] / max(values["heads"], 1), 1) ** -0.5

    def is_shifted(self, name: str) -> bool:
        return name.endswith("norm.weight")

    def repaired(self, metadata: Fields, tensors: Mapping[str, Stored]) -> Fields | None:
        if not _is_ollamas(metadata):
            return None
        table_rows = matrix_rows(metadata.origin, tensors, "token_embd.weight")
        values = {usual: metadata.raw(own) for own, usual in _RENAMED.items()} | dict(metadata.values)
        # 4B and up stretch RoPE on their full layers. Only they have the long context, and a vision tower.
        has_long_context = metadata.get("gemma3.context_length", int) >= _STRETCHED_CONTEXT
        if has_long_context or "gemma3.mm.tokens_per_image" in metadata:
            values.setdefault("gemma3.rope.scaling.factor", _ROPE_STRETCH)
        if values.get("gemma3.final_logit_softcapping") == _GEMMA2_LOGIT_CAP:  # the converter's default, never applied
            del values["gemma3.final_logit_softcapping"]
        for key in _PER_PIECE_KEYS:  # the image token is listed, but has no row
            if isinstance(values.get(key), list):
                values[key] = values[key][:table_rows]
        return Fields(values, metadata.origin)

    def is_known_tuned(self, metadata: Fields) -> bool:
        """Ollama keeps a template beside the file, and its Gemmas are the tuned ones."""
        return _is_ollamas(metadata)

    def llama_cpp_assumes(self, config: Gemma3Config) -> list[str]:
        pattern = assumes_pattern(self.assumed.full_every, config.sliding) if config.window else []
        return super().llama_cpp_assumes(config) + pattern


def _is_ollamas(metadata: Fields) -> bool:
    """Ollama's migrated files lack its own keys, but only Ollama writes merges for a SentencePiece vocabulary."""
    has_needless_merges = metadata.raw("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in metadata
    return has_needless_merges or any(key in metadata for key in _OLLAMAS_OWN_KEYS)
