"""What the files of all Gemmas have in common."""

from ...model import Config
from .base import Architecture

_TEXT_ROWS, _TABLE_ROWS = 262_144, (262_208, 262_400)


class GemmaFiles(Architecture):
    hf_defaults = {"head_dim": 256, "num_attention_heads": 8, "rms_norm_eps": 1e-6, "tie_word_embeddings": True}
    hf_activation = ("hidden_activation", "gelu_pytorch_tanh")
    hf_sampling = {"temperature": 1.0, "top_k": 64, "top_p": 0.95}  # Google's; without any, transformers is greedy
    gguf_modules = {
        **Architecture.gguf_modules,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    always_adds_bos, adds_space_prefix = True, False

    def is_longer_table(self, rows: int, config: Config) -> bool:
        """Gemma's tables end in rows for images and sound, which many of its GGUF files leave out."""
        return config.vocab_size == _TEXT_ROWS and rows in _TABLE_ROWS
