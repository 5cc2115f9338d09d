"""The one table between our tensor names, which are Hugging Face's, and GGUF's."""

import re

import torch
from torch import Tensor

from ...model import Config
from ..checkpoint import tensor_shapes

_TOP_LEVEL = {
    "embed_tokens": "token_embd",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "altup_projections": "altup_proj",
    "altup_unembed_projections": "altup_unembd_proj",
    "norm": "output_norm",
    "lm_head": "output",
}
_IN_LAYER = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "altup.modality_router": "altup_router",
    "altup.router_norm": "altup_router_norm",
    "altup.prediction_coefs": "altup_predict_coef",
    "altup.correction_coefs": "altup_correct_coef",
    "altup.correct_output_scale": "altup_correct_scale",
    "laurel.linear_left": "laurel_l",
    "laurel.linear_right": "laurel_r",
    "laurel.post_laurel_norm": "laurel_post_norm",
}
_IN_LLAMA_LAYER = {"post_attention_layernorm": "ffn_norm"}  # the same name as Gemma's, for another norm
STACKED = ("altup_proj.weight", "altup_unembd_proj.weight")  # one 3-D tensor for a list of modules


def gguf_name(name: str, architecture: str) -> str:
    """GGUF's name for one of the model's tensors."""
    module = name.removesuffix(".weight")
    if layer := re.fullmatch(r"layers\.(\d+)\.(.+)", module):
        table = _IN_LAYER | _IN_LLAMA_LAYER if architecture == "llama" else _IN_LAYER
        return f"blk.{layer[1]}.{table[layer[2]]}.weight"
    return f"{_TOP_LEVEL[module.partition('.')[0]]}.weight"


def is_interleaved(name: str, config: Config) -> bool:
    """GGUF interleaves the two RoPE halves of each of Llama's query and key heads."""
    return config.architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight"))


def interleaved_rows(rows: int, config: Config) -> Tensor:
    """For each row of such a matrix in GGUF, its index in ours: [rows]"""
    return torch.arange(rows).view(-1, 2, config.head_dim // 2).transpose(1, 2).flatten()


def gguf_layout(config: Config) -> dict[str, tuple[tuple[int, ...], list[str]]]:
    """Each tensor that a GGUF of this model needs: its shape, and the names of our tensors in it."""
    layout: dict[str, tuple[tuple[int, ...], list[str]]] = {}
    for name, shape in tensor_shapes(config).items():
        stored = gguf_name(name, config.architecture)
        parts = [*layout[stored][1], name] if stored in layout else [name]
        layout[stored] = ((len(parts), *shape) if stored in STACKED else shape, parts)
    return layout
