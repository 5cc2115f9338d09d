"""BERT's checkpoint formats, for embedders and rerankers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ....errors import BadCheckpoint, UnsupportedModel
from ....model.families.bert import Bert, BertConfig
from ...checkpoint import Checkpoint, Stored
from ...fields import Fields
from ..base import Architecture
from ..gguf_keys import matrix_rows
from ..hf_keys import short
from ..name_map import NameMap

_RANKER = "BertForSequenceClassification"
_RANK_POOLING = 4  # llama.cpp's pooling type for a reranker
# Each module's name in a folder, and in GGUF.
_IN_A_LAYER = {
    "self_attn.q_proj": ("attention.self.query", "attn_q"),
    "self_attn.k_proj": ("attention.self.key", "attn_k"),
    "self_attn.v_proj": ("attention.self.value", "attn_v"),
    "self_attn.o_proj": ("attention.output.dense", "attn_output"),
    "post_attention_layernorm": ("attention.output.LayerNorm", "attn_output_norm"),
    "mlp.up_proj": ("intermediate.dense", "ffn_up"),
    "mlp.down_proj": ("output.dense", "ffn_down"),
    "post_feedforward_layernorm": ("output.LayerNorm", "layer_output_norm"),
}
_OUTSIDE = {
    "embed_tokens": ("embeddings.word_embeddings", "token_embd"),
    "embed_positions": ("embeddings.position_embeddings", "position_embd"),
    "embed_types": ("embeddings.token_type_embeddings", "token_types"),
    "embed_norm": ("embeddings.LayerNorm", "token_embd_norm"),
    "rank_head.pooler": ("pooler.dense", "cls"),
    "rank_head.classifier": ("classifier", "cls.output"),
}
_USUAL = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}


class BertFiles(Architecture):
    config_class = BertConfig
    model_class = Bert
    hf_model_types = ("bert",)
    hf_class = "BertModel"
    hf_defaults = {"max_position_embeddings": 512, "layer_norm_eps": 1e-12, "type_vocab_size": 2}
    hf_spelling = NameMap(
        {f"layers.#.{ours}": f"encoder.layer.#.{theirs}" for ours, (theirs, _) in _IN_A_LAYER.items()}
        | {ours: theirs for ours, (theirs, _) in _OUTSIDE.items()}
    )
    hf_outside = ("rank_head.classifier.",)
    hf_wrapper = "bert."
    gguf_modules = {ours: theirs for ours, (_, theirs) in (_IN_A_LAYER | _OUTSIDE).items()}
    always_adds_bos = always_adds_eos = True
    usual_markers = {"bos_token": "[CLS]", "eos_token": "[SEP]"}
    always_float32 = ("position_embd", "token_types", "cls.", "embed_positions", "embed_types")
    llama_cpp_never_adapts = ("embed_positions", "embed_types", "rank_head")

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        for key, usual in _USUAL.items():
            value = settings.raw(key)
            if value not in (None, usual):
                raise UnsupportedModel(f"{settings.origin} sets {key} to {value!r:.40}, which is not supported")
        classes = settings.items("architectures", str, [])
        unsupported = [name for name in classes if name.endswith(("TokenClassification", "Answering", "Choice"))]
        if unsupported:
            raise UnsupportedModel(
                f"{settings.origin} is a {unsupported[0]}; only BERT's embedders and rerankers are supported"
            )
        labels = len(settings.get("id2label", dict, {})) or settings.get("num_labels", int, 2)
        shapes = _shapes(
            layers=settings.get("num_hidden_layers", int),
            hidden=settings.get("hidden_size", int),
            heads=settings.get("num_attention_heads", int),
            width=settings.get("intermediate_size", int),
        )
        return shapes | {
            "vocab_size": settings.get("vocab_size", int),
            "context_length": settings.get("max_position_embeddings", int),
            "norm_eps": settings.get("layer_norm_eps", float),
            "token_types": settings.get("type_vocab_size", int),
            "ranks": _ranks(settings, labels if _RANKER in classes else 0),
        }

    def write_hf_config(self, config: BertConfig) -> dict[str, Any]:
        head = {"architectures": [_RANKER], "id2label": {"0": "LABEL_0"}} if config.ranks else {}
        return head | {
            "vocab_size": config.vocab_size,
            "hidden_size": config.hidden_size,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "intermediate_size": config.ffn_widths[0],
            "max_position_embeddings": config.context_length,
            "layer_norm_eps": short(config.norm_eps),
            "type_vocab_size": config.token_types,
        }

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        head = tensors.get("cls.output.weight")
        labels = 0
        if head is not None:
            labels = head.shape[0] if len(head.shape) == 2 else 1
        ranks = _ranks(keys, labels)
        if ranks and "cls.weight" not in tensors:
            raise BadCheckpoint(
                f"{keys.origin} lacks the reranker's pooler (cls.weight), without which its scores are wrong. "
                "llama.cpp's converter leaves it out: use the Hugging Face folder, or `gemma3n convert` that"
            )
        shapes = _shapes(
            layers=keys.get("block_count", int),
            hidden=keys.get("embedding_length", int),
            heads=keys.get("attention.head_count", int),
            width=keys.get("feed_forward_length", int),
        )
        return shapes | {
            "vocab_size": matrix_rows(keys.origin, tensors, "token_embd.weight"),
            "context_length": matrix_rows(keys.origin, tensors, "position_embd.weight"),
            "norm_eps": keys.get("attention.layer_norm_epsilon", float),
            "token_types": matrix_rows(keys.origin, tensors, "token_types.weight"),
            "ranks": ranks,
        }

    def write_gguf_config(self, config: BertConfig) -> dict[str, Any]:
        return {
            "block_count": config.layers,
            "context_length": config.context_length,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.ffn_widths[0],
            "attention.head_count": config.heads,
            "attention.layer_norm_epsilon": float(config.norm_eps),
            "attention.causal": False,
            **({"pooling_type": _RANK_POOLING, "classifier.output_labels": ["LABEL_0"]} if config.ranks else {}),
        }

    def tokenizer_keys(self, config: BertConfig) -> dict[str, Any]:
        return {"token_type_count": config.token_types}

    def hf_prefix(self, config: BertConfig) -> str:
        return self.hf_wrapper if config.ranks else ""

    def from_folder(self, tensors: dict[str, Stored], config: BertConfig) -> dict[str, Stored]:
        """Drops the pretraining heads. The oldest folders call a norm's tensors gamma and beta."""
        kept = {name: t for name, t in tensors.items() if not name.startswith(("cls.", "embeddings.token_type_ids"))}
        return {name.replace(".gamma", ".weight").replace(".beta", ".bias"): tensor for name, tensor in kept.items()}

    def from_gguf(self, tensors: dict[str, Stored], keys: Fields) -> dict[str, Stored]:
        """Restores the leading axis of length 1 that some writers drop."""
        restored = dict(tensors)
        for name in ("cls.output.weight", "token_types.weight"):
            if name in tensors and len(tensors[name].shape) == 1:
                restored[name] = replace(tensors[name], data=tensors[name].data[None])
        return restored

    def is_unused(self, name: str, config: BertConfig) -> bool:
        return name.startswith("rank_head.pooler.") and not config.ranks

    def completed(self, checkpoint: Checkpoint) -> Checkpoint:
        """The model needs the separator's id, which only the tokenizer knows."""
        separator = None if checkpoint.tokenizer is None else checkpoint.tokenizer.eos_id
        if separator is None:
            return checkpoint
        return replace(checkpoint, config=replace(checkpoint.config, separator_id=separator))  # type: ignore[call-arg]

    def llama_cpp_assumes(self, config: BertConfig) -> list[str]:
        if config.ranks and config.token_types > 1:
            return ["that a document's tokens are of the query's type"]
        return []


def _shapes(layers: int, hidden: int, heads: int, width: int) -> dict[str, Any]:
    size = hidden // max(heads, 1)
    attention = {"heads": heads, "kv_heads": heads, "head_dim": size, "attention_scale": max(size, 1) ** -0.5}
    return attention | {"hidden_size": hidden, "ffn_widths": (width,) * layers, "sliding": (False,) * layers}


def _ranks(settings: Fields, labels: int) -> bool:
    """Whether a model with so many labels is a reranker."""
    if labels > 1:
        raise UnsupportedModel(f"{settings.origin} is a classifier with {labels} labels; a reranker has one")
    return labels == 1
