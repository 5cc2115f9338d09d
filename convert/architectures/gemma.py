"""What the checkpoint formats of all Gemmas have in common."""

from dataclasses import replace

import torch

from ...model import Config
from ..selection import Selection
from .base import Architecture

_TEXT_ROWS = 262_144
_MULTIMODAL_ROWS = (262_208, 262_400)
PER_LAYER_TABLE = "embed_tokens_per_layer.weight"
PER_LAYER_MODULES = {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}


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
    query_weights = ("self_attn.q_norm.weight",)
    always_adds_bos = True
    adds_space_prefix = False

    def is_longer_table(self, rows: int, config: Config) -> bool:
        """Gemma's tables end in rows for images and sound, which many of its GGUF files leave out."""
        return config.vocab_size == _TEXT_ROWS and rows in _MULTIMODAL_ROWS


def per_layer_with_layers(tensor: Selection, config: Config, kept: list[int]) -> Selection:
    """`tensor_with_layers` for the two tensors that hold a block of per-layer inputs for each layer."""
    size = config.per_layer_size
    if tensor.name == PER_LAYER_TABLE:
        return replace(tensor, columns=tuple(range(layer * size, (layer + 1) * size) for layer in kept))
    if tensor.name == "per_layer_model_projection.weight":
        return tensor.with_rows(torch.arange(tensor.shape[0]).view(-1, size)[kept].flatten())
    return tensor


def llama_cpp_kv_sources(sliding: tuple[bool, ...], owners: int) -> list[int]:
    """The layer whose keys and values llama.cpp gives each layer, if the first `owners` layers have their own."""
    sources = []
    for layer, slides in enumerate(sliding):
        if layer < owners:
            sources.append(layer)
        elif slides:
            sources.append(owners - 2)
        else:
            sources.append(owners - 1)
    return sources
