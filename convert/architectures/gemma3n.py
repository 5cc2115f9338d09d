"""Gemma 3n's checkpoint formats: its keys and tensors, the padded per-layer table, and the E2B slice of E4B."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import torch

from ...errors import BadCheckpoint, InvalidArgument
from ...model import Config, Gemma3n, Gemma3nConfig
from ..checkpoint import Stored
from ..fields import Fields
from ..selection import Selection
from .assumed import Assumed, assumes_pattern
from .base import NamedSlice
from .gemma import PER_LAYER_MODULES, PER_LAYER_TABLE, GemmaFiles, llama_cpp_kv_sources, per_layer_with_layers
from .gguf_keys import PATTERN, inserted, matrix_rows
from .hf_keys import without_dropped_layers

_PER_LAYER_ROWS = "vocab_size_per_layer_input"  # in a GGUF, a key of our own: it tells real zero rows from padding
_WITHOUT_ALTUP = "gemma3n_only_without_altup"  # in config.json, where one stream still means AltUp's weights
_MAX_PADDING_ROWS = 1024
# transformers requires a logit cap, so this stands for none. It moves a logit of 100 by 0.001, and a much larger one
# would make float16 logits underflow.
_NO_LOGIT_CAP = 16_384.0
_TEXT_ONLY_COPY = re.compile(r"(?:unsloth|ggml-org|lmstudio-community)/gemma-3n-(E[24]B)-it(?:-text)?-GGUF", re.I)
_E4B_LAYERS = 35
_E4B_SHARING = 15  # layers that share KV
_E4B_ONLY = tuple(range(20, 25))  # the layers that E2B lacks
_E2B_WIDTH = 8192  # of each FFN

# Hard-coded in llama.cpp, so a GGUF need not state them.
_OWNING_LAYERS = 20  # those with their own keys and values
_SPARSE_LAYERS = 10
_SPARSITY_QUANTILE = 1.6448533535003662  # the normal distribution's 95th percentile
_CONSTANTS = {  # by config field: the value, and the words that follow it in a message
    "streams": (4, "AltUp streams"),
    "active_stream": (0, "as the active stream"),
    "laurel_rank": (64, "as LAuReL's rank"),
    "per_layer_size": (256, "as the per-layer input's width"),
    "logit_cap": (30.0, "as the logit cap"),
}


def _require_e4b(config: Config) -> None:
    if (config.layers, config.shared_kv_layers) != (_E4B_LAYERS, _E4B_SHARING) or min(config.ffn_widths) < _E2B_WIDTH:
        raise InvalidArgument(
            f"the e2b slice needs Gemma 3n E4B: {_E4B_LAYERS} layers, of which {_E4B_SHARING} share KV, with FFNs "
            f"of at least {_E2B_WIDTH}. This model has {config.layers}, {config.shared_kv_layers} and "
            f"{min(config.ffn_widths)}"
        )


class Gemma3nFiles(GemmaFiles):
    config_class = Gemma3nConfig
    model_class = Gemma3n
    hf_model_types = ("gemma3n_text", "gemma3n")
    hf_class = "Gemma3nForCausalLM"
    assumed = Assumed(rope_base=1e6, full_every=5, logit_cap=30.0)
    hf_needs_whole_heads = True
    hf_defaults = {
        **GemmaFiles.hf_defaults,
        "vocab_size": 262_400,
        "hidden_size": 2048,
        "intermediate_size": 16_384,
        "num_hidden_layers": 35,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32_768,
        "sliding_window": 512,
        "final_logit_softcapping": 30.0,
    }
    gguf_modules = {
        **GemmaFiles.gguf_modules,
        **PER_LAYER_MODULES,
        "altup_projections": "altup_proj",
        "altup_unembed_projections": "altup_unembd_proj",
        "altup.modality_router": "altup_router",
        "altup.router_norm": "altup_router_norm",
        "altup.prediction_coefs": "altup_predict_coef",
        "altup.correction_coefs": "altup_correct_coef",
        "altup.correct_output_scale": "altup_correct_scale",
        "laurel.linear_left": "laurel_l",
        "laurel.linear_right": "laurel_r",
        "laurel.post_laurel_norm": "laurel_post_norm",
    }
    gguf_stacks = ("altup_proj.weight", "altup_unembd_proj.weight")
    row_table = PER_LAYER_TABLE
    never_quantized = ("altup", "laurel", "per_layer_model_proj")
    always_float32 = ("_coef",)
    tower_hint = "For Gemma 3n E2B as Google published it, that is unsloth/gemma-3n-E2B-it"
    tower_types = ("gemma3nv", "gemma3na")
    llama_cpp_never_adapts = ("modality_router", "per_layer_model_projection")
    named_slices = {"e2b": NamedSlice(_E4B_ONLY, _E2B_WIDTH, _require_e4b)}

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        if settings.raw("final_logit_softcapping") == _NO_LOGIT_CAP:
            settings = settings.updated({"final_logit_softcapping": None})
        streams = settings.get("altup_num_inputs", int, 4)
        return super().read_hf_config(settings) | {
            "altup_on_one_stream": streams == 1 and not settings.get(_WITHOUT_ALTUP, bool, False),
            "attention_scale": 1.0,
            "shared_kv_layers": settings.get("num_kv_shared_layers", int, 15),
            "sparsity_quantiles": _hf_sparsity(settings),
            "streams": streams,
            "active_stream": settings.get("altup_active_idx", int, 0),
            "scale_corrected_output": settings.get("altup_correct_scale", bool, True),
            "laurel_rank": settings.get("laurel_rank", int, 64),
            "per_layer_size": settings.get("hidden_size_per_layer_input", int, 256),
            "per_layer_vocab_size": settings.get(_PER_LAYER_ROWS, int, 262_144),
        }

    def write_hf_config(self, config: Gemma3nConfig) -> dict[str, Any]:
        settings = super().write_hf_config(config)
        del settings["query_pre_attn_scalar"]
        if not config.has_altup:
            settings[_WITHOUT_ALTUP] = True
        return settings | {
            "final_logit_softcapping": settings["final_logit_softcapping"] or _NO_LOGIT_CAP,
            "num_kv_shared_layers": config.shared_kv_layers,
            "activation_sparsity_pattern": list(map(_zeroed_share, config.sparsity_quantiles)),
            "altup_num_inputs": config.streams,
            "altup_active_idx": config.active_stream,
            "altup_correct_scale": config.scale_corrected_output,
            "laurel_rank": config.laurel_rank,
            "hidden_size_per_layer_input": config.per_layer_size,
            _PER_LAYER_ROWS: config.per_layer_vocab_size,
        }

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        def rows(name: str, is_left_out: bool = False) -> int:
            return 0 if is_left_out else matrix_rows(keys.origin, tensors, name)

        values = super().read_gguf_config(keys, tensors)
        # Keys say which mechanisms are left out, so that a tensor that is merely missing is reported.
        has_altup = keys.raw("altup.num_inputs") != 1 or "blk.0.altup_router.weight" in tensors
        streams = keys.get("altup.num_inputs", int, rows("blk.0.altup_router.weight", not has_altup))
        has_no_table = keys.raw("embedding_length_per_layer_input") == 0
        layers = keys.get("block_count", int)
        quantiles = keys.per_layer("activation_sparsity_scale", float, layers, _assumed_sparsity(layers))
        return values | {
            "shared_kv_layers": keys.get("attention.shared_kv_layers", int, max(layers - _OWNING_LAYERS, 0)),
            "sparsity_quantiles": tuple(None if q == -math.inf else q for q in quantiles),
            "streams": streams,
            "altup_on_one_stream": has_altup and streams == 1,
            "active_stream": keys.get("altup.active_idx", int, 0),
            "laurel_rank": rows("blk.0.laurel_l.weight", keys.raw("laurel_rank") == 0),
            "per_layer_size": keys.get(
                "embedding_length_per_layer_input", int, rows("blk.0.inp_gate.weight", has_no_table)
            ),
            "per_layer_vocab_size": rows("per_layer_token_embd.weight", has_no_table)
            or keys.get(_PER_LAYER_ROWS, int, 0),
        }

    def write_gguf_config(self, config: Gemma3nConfig) -> dict[str, Any]:
        own = {
            "embedding_length_per_layer_input": config.per_layer_size,
            "altup.active_idx": config.active_stream,
            "altup.num_inputs": config.streams,
            "activation_sparsity_scale": _gguf_sparsity(config),
        }
        if not config.laurel_rank:
            own["laurel_rank"] = 0
        keys = inserted(super().write_gguf_config(config), "feed_forward_length", own)
        return inserted(keys, PATTERN, {"attention.shared_kv_layers": config.shared_kv_layers})

    def assumed_scale(self, values: Mapping[str, Any]) -> float:
        return 1.0

    def tensor_for_gguf(self, tensor: Selection, config: Gemma3nConfig) -> Selection:
        if tensor.name == PER_LAYER_TABLE and tensor.shape[0] > config.vocab_size:
            return tensor.with_rows(torch.arange(config.vocab_size))
        return tensor

    def for_gguf(self, config: Gemma3nConfig, tensors: dict[str, Selection]) -> tuple[Config, dict[str, Selection]]:
        """GGUF has no key that turns off the scaling of AltUp's output, so the scales become ones."""
        if config.scale_corrected_output:
            return config, tensors
        scales = {name: tensor for name, tensor in tensors.items() if name.endswith("correct_output_scale")}
        ones = {name: replace(tensor, stored=Stored(torch.ones(tensor.shape))) for name, tensor in scales.items()}
        return replace(config, scale_corrected_output=True), tensors | ones

    def padded(self, config: Gemma3nConfig) -> Config:
        """llama.cpp wants a per-layer row for every token."""
        return replace(config, per_layer_vocab_size=config.vocab_size) if config.per_layer_size else config

    def padding_keys(self, config: Gemma3nConfig) -> dict[str, Any]:
        return {_PER_LAYER_ROWS: min(config.per_layer_vocab_size, self.padded(config).per_layer_vocab_size)}

    def unpadded(
        self, config: Gemma3nConfig, tensors: dict[str, Stored], keys: Fields
    ) -> tuple[Config, dict[str, Stored]]:
        if not config.per_layer_size:
            return config, tensors
        table = tensors[PER_LAYER_TABLE]
        rows = keys.get(_PER_LAYER_ROWS, int, 0)
        if not 0 < rows <= table.shape[0]:
            rows = _rows_before_padding(table)
        return replace(config, per_layer_vocab_size=rows), tensors | {PER_LAYER_TABLE: table[:rows]}

    def is_known_tuned(self, metadata: Fields) -> bool:
        """Only Ollama writes this key. It keeps the template beside the file, and its Gemmas are the tuned ones."""
        return "gemma3n.rope.freq_base_local" in metadata

    def tensor_with_layers(self, tensor: Selection, config: Gemma3nConfig, kept: list[int]) -> Selection:
        return per_layer_with_layers(tensor, config, kept)

    def towers_of_copy(self, repository: str) -> str | None:
        """Google's own repositories are gated."""
        copy = _TEXT_ONLY_COPY.fullmatch(repository)
        return f"unsloth/gemma-3n-{copy[1].upper()}-it" if copy else None

    def llama_cpp_assumes(self, config: Gemma3nConfig) -> list[str]:
        broken = super().llama_cpp_assumes(config) + assumes_pattern(self.assumed.full_every, config.sliding)
        for field, (value, words) in _CONSTANTS.items():
            if getattr(config, field) != value:
                broken.append(f"{value:g} {words}")
        kv_sources = [config.kv_source(layer) for layer in range(config.layers)]
        if kv_sources != llama_cpp_kv_sources(config.sliding, _OWNING_LAYERS):
            broken.append(f"that {_OWNING_LAYERS} layers own KV, the last two being the sliding and the full donor")
        quantiles = zip(_gguf_sparsity(config), _assumed_sparsity(config.layers), strict=True)
        if not all(math.isclose(ours, theirs, rel_tol=1e-5) for ours, theirs in quantiles):
            broken.append(f"95% sparsity in the first {_SPARSE_LAYERS} layers and none after")
        return broken

    def transformers_assumes(self, config: Gemma3nConfig) -> list[str]:
        """transformers' Gemma 3n allows a different FFN width in each layer, so the widths are not checked."""
        broken = super().transformers_assumes(replace(config, ffn_widths=config.ffn_widths[:1] * config.layers))
        mechanisms = {
            "AltUp": config.has_altup,
            "LAuReL": config.laurel_rank,
            "per-layer inputs": config.per_layer_size,
        }
        return broken + [name for name, is_present in mechanisms.items() if not is_present]


def _hf_sparsity(settings: Fields) -> tuple[float | None, ...]:
    """config.json gives the share of each layer's activations that is zeroed. The config has its normal quantile."""
    key = "activation_sparsity_pattern"
    layers = settings.get("num_hidden_layers", int)
    sparse_layers = _SPARSE_LAYERS if layers > _SPARSE_LAYERS else 0
    default = [0.95 if layer < sparse_layers else 0.0 for layer in range(layers)]
    shares = without_dropped_layers(settings, key).per_layer(key, float, layers, default)
    if not all(0 <= share < 1 for share in shares):
        raise BadCheckpoint(f"{settings.origin}: {key} must lie in [0, 1)")
    return tuple(NormalDist().inv_cdf(share) if share else None for share in shares)


def _zeroed_share(quantile: float | None) -> float:
    if quantile is None:
        return 0.0
    share = NormalDist().cdf(quantile)
    rounded = round(share, 6)  # 0.95, and not the 0.94999997 that a float32 quantile gives
    is_exact_enough = 0 < rounded < 1 and math.isclose(NormalDist().inv_cdf(rounded), quantile, rel_tol=1e-6)
    return rounded if is_exact_enough else share


def _gguf_sparsity(config: Config) -> list[float]:
    return [-math.inf if quantile is None else quantile for quantile in config.sparsity_quantiles]


def _assumed_sparsity(layers: int) -> list[float]:
    return [_SPARSITY_QUANTILE if layer < _SPARSE_LAYERS else -math.inf for layer in range(layers)]


def _rows_before_padding(table: Stored) -> int:
    """llama.cpp's converter pads the per-layer table with zero rows, for ids that should read row 0."""
    rows = table.shape[0]
    for used in range(rows, max(rows - _MAX_PADDING_ROWS, 0), -1):
        if table[used - 1].dequantize().any():
            return used
    return rows
