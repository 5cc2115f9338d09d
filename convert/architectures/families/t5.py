"""T5's checkpoint formats. Both keep the position biases of the encoder and of the decoder in their first layers."""

import re
from collections.abc import Mapping
from typing import Any

from ....errors import UnsupportedModel
from ....model import Config
from ....model.families.t5 import T5, T5Config
from ...checkpoint import Stored
from ...fields import Fields
from ...selection import Selection
from ..base import Architecture
from ..gguf_keys import matrix_rows
from ..hf_keys import short
from ..name_map import NameMap

_CONTEXT = 2048  # source and reply together. Files give the training length, but positions are relative
_FFNS = {"gated-gelu": True, "relu": False}  # whether each kind is gated
_OWN_KEYS = {"longest_distance": "attention.relative_max_distance", "scales_output": "scales_output"}


def _stack(ours: str, theirs: str, blocks: dict[str, tuple[str, str]]) -> dict[str, str]:
    """A folder's names for the encoder or the decoder, whose prefixes are `ours` and `theirs`.

    blocks: for each sublayer in order, the name of our norm before it, and its own name in a folder.
    """
    names = {f"{ours}position_bias.table": f"{theirs}.block.0.layer.0.SelfAttention.relative_attention_bias"}
    for index, (block, (norm, their_block)) in enumerate(blocks.items()):
        our_layer = f"{ours}layers.#"
        their_layer = f"{theirs}.block.#.layer.{index}"
        parts = {"gate": "wi_0", "up": "wi_1", "down": "wo"} if block == "mlp" else {each: each for each in "qkvo"}
        for our_part, their_part in parts.items():
            names[f"{our_layer}.{block}.{our_part}_proj"] = f"{their_layer}.{their_block}.{their_part}"
        names[f"{our_layer}.{norm}"] = f"{their_layer}.layer_norm"
    names[f"{ours}norm"] = f"{theirs}.final_layer_norm"
    return names


_SELF = {"self_attn": ("input_layernorm", "SelfAttention")}
_CROSS = {"cross_attn": ("cross_layernorm", "EncDecAttention")}
_MLP = {"mlp": ("pre_feedforward_layernorm", "DenseReluDense")}
_UNUSED_TENSOR = re.compile(
    r"(en|de)coder\.embed_tokens\.|.*(EncDecAttention\.relative_attention_bias|cross_attn_rel_b)"
)


class T5Files(Architecture):
    config_class = T5Config
    model_class = T5
    hf_model_types = ("t5",)
    hf_class = "T5ForConditionalGeneration"
    hf_layers_key = "num_layers"
    hf_defaults = {"feed_forward_proj": "relu", "tie_word_embeddings": True, "layer_norm_epsilon": 1e-6}
    hf_spelling = NameMap(
        _stack("encoder.", "encoder", _SELF | _MLP)
        | _stack("", "decoder", _SELF | _CROSS | _MLP)
        | {"embed_tokens.weight": "shared.weight"}
    )
    gguf_modules = {
        **Architecture.gguf_modules,
        **{f"cross_attn.{each}_proj": f"cross_attn_{each}" for each in "qkvo"},
        "self_attn.o_proj": "attn_o",
        "cross_layernorm": "cross_attn_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "position_bias.table": "blk.0.attn_rel_b",
    }
    always_adds_eos = True
    usual_markers = {"eos_token": "</s>"}
    always_float32 = ("attn_rel_b", "position_bias")
    llama_cpp_never_adapts = ("position_bias",)

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        ffn = settings.get("feed_forward_proj", str)
        if ffn not in _FFNS:
            raise UnsupportedModel(f"{settings.origin} sets feed_forward_proj to {ffn!r}, which is not supported")
        if "T5EncoderModel" in settings.items("architectures", str, []):
            raise UnsupportedModel(f"{settings.origin} is T5's encoder alone, which is not supported")
        layers = settings.get("num_layers", int)
        shapes = _shapes(
            encoder_layers=layers,
            layers=settings.get("num_decoder_layers", int, layers),
            hidden=settings.get("d_model", int),
            heads=settings.get("num_heads", int),
            size=settings.get("d_kv", int),
            width=settings.get("d_ff", int),
        )
        end_ids = settings.items("eos_token_id", int, [])
        return shapes | {
            "vocab_size": settings.get("vocab_size", int),
            "context_length": max(settings.get("n_positions", int, 0), _CONTEXT),
            "norm_eps": settings.get("layer_norm_epsilon", float),
            "buckets": settings.get("relative_attention_num_buckets", int, T5Config.buckets),
            "longest_distance": settings.get("relative_attention_max_distance", int, T5Config.longest_distance),
            "is_gated": _FFNS[ffn],
            "scales_output": settings.get("scale_decoder_outputs", bool, settings.get("tie_word_embeddings", bool)),
            "end_id": end_ids[0] if end_ids else T5Config.end_id,
            "start_id": settings.get("decoder_start_token_id", int, T5Config.start_id),
        }

    def write_hf_config(self, config: T5Config) -> dict[str, Any]:
        return {
            "vocab_size": config.vocab_size,
            "d_model": config.hidden_size,
            "num_heads": config.heads,
            "d_kv": config.head_dim,
            "d_ff": config.encoder_width,
            "num_layers": config.encoder_layers,
            "num_decoder_layers": config.layers,
            "n_positions": config.context_length,
            "layer_norm_epsilon": short(config.norm_eps),
            "relative_attention_num_buckets": config.buckets,
            "relative_attention_max_distance": config.longest_distance,
            "feed_forward_proj": next(name for name, is_gated in _FFNS.items() if is_gated == config.is_gated),
            **dict.fromkeys(("tie_word_embeddings", "scale_decoder_outputs"), config.scales_output),
            "eos_token_id": config.end_id,
            "decoder_start_token_id": config.start_id,
        }

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        layers = keys.get("block_count", int)
        unprefixed = Fields(keys.values, keys.origin)
        shapes = _shapes(
            encoder_layers=layers,
            layers=keys.get("decoder_block_count", int, layers),
            hidden=keys.get("embedding_length", int),
            heads=keys.get("attention.head_count", int),
            size=keys.get("attention.key_length", int),
            width=keys.get("feed_forward_length", int),
        )
        return shapes | {
            "vocab_size": matrix_rows(keys.origin, tensors, "token_embd.weight"),
            "context_length": max(keys.get("context_length", int), _CONTEXT),
            "norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
            "buckets": keys.get("attention.relative_buckets_count", int),
            "longest_distance": keys.get(_OWN_KEYS["longest_distance"], int, T5Config.longest_distance),
            "is_gated": "enc.blk.0.ffn_gate.weight" in tensors,
            "scales_output": keys.get(_OWN_KEYS["scales_output"], bool, "output.weight" not in tensors),
            "end_id": unprefixed.get("tokenizer.ggml.eos_token_id", int, T5Config.end_id),
            "start_id": keys.get("decoder_start_token_id", int, T5Config.start_id),
        }

    def write_gguf_config(self, config: T5Config) -> dict[str, Any]:
        return {key: getattr(config, field) for field, key in _OWN_KEYS.items()} | {
            "block_count": config.encoder_layers,
            "decoder_block_count": config.layers,
            "context_length": config.context_length,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.encoder_width,
            "attention.head_count": config.heads,
            **dict.fromkeys(("attention.key_length", "attention.value_length"), config.head_dim),
            "attention.layer_norm_rms_epsilon": float(config.norm_eps),
            "attention.relative_buckets_count": config.buckets,
            "decoder_start_token_id": config.start_id,
        }

    def hf_name(self, name: str, config: T5Config) -> str:
        """An FFN without a gate has a name of its own for its first matrix."""
        theirs = self.hf_spelling.theirs(name)
        return theirs if config.is_gated else theirs.replace(".wi_1.", ".wi.")

    def our_spelling(self, name: str) -> str:
        return super().our_spelling(name.replace(".wi.", ".wi_1."))

    def gguf_name(self, name: str) -> str:
        if name.startswith(("embed_tokens", "lm_head")):
            return super().gguf_name(name)
        if name.startswith("encoder."):
            return "enc." + super().gguf_name(name.removeprefix("encoder."))
        return "dec." + super().gguf_name(name)

    def from_folder(self, tensors: dict[str, Stored], config: T5Config) -> dict[str, Stored]:
        return {name: tensor for name, tensor in tensors.items() if not _UNUSED_TENSOR.match(name)}

    def from_gguf(self, tensors: dict[str, Stored], keys: Fields) -> dict[str, Stored]:
        return {name: tensor for name, tensor in tensors.items() if not _UNUSED_TENSOR.match(name)}

    def for_gguf(self, config: T5Config, tensors: dict[str, Selection]) -> tuple[Config, dict[str, Selection]]:
        if set(config.ffn_widths) != {config.encoder_width}:
            raise UnsupportedModel("a slice narrows only the FFNs of T5's decoder, and no file can hold two widths")
        return config, tensors

    for_folder = for_gguf

    def llama_cpp_assumes(self, config: T5Config) -> list[str]:
        held = {
            "that 128 is the longest distance": config.longest_distance == 128,
            "unscaled logits": not config.scales_output,
            "no more layers in the decoder than in the encoder": config.layers <= config.encoder_layers,
        }
        return [text for text, holds in held.items() if not holds]


def _shapes(encoder_layers: int, layers: int, hidden: int, heads: int, size: int, width: int) -> dict[str, Any]:
    layers = min(layers, 1 << 11)  # keeps a damaged count from filling memory; the config then refuses it
    stacks = {"encoder_layers": encoder_layers, "encoder_width": width, "ffn_widths": (width,) * layers}
    return stacks | {
        "hidden_size": hidden,
        "heads": heads,
        "kv_heads": heads,
        "head_dim": size,
        "sliding": (False,) * layers,
    }
