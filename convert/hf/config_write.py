"""config.json and generation_config.json for a model, in the form that both transformers 4 and 5 read."""

import itertools
import math
from statistics import NormalDist
from typing import Any

import numpy as np

from ...errors import UnsupportedModel
from ...model import Config
from ..checkpoint import DENSE_TYPES, Checkpoint
from ..fields import Fields
from .config import rope_stretch

_CLASSES = {
    "gemma3n": ("gemma3n_text", "Gemma3nForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
    "llama": ("llama", "LlamaForCausalLM"),
}
# Other spellings of what is written here, and what would describe the source or refer to its files.
_SUPERSEDED = ("rope_", "sliding_window_pattern", "torch_dtype", "transformers", "auto_map", "quantization", "_")
_LLAMA3_CONTEXT = 8192


def config_json(checkpoint: Checkpoint, config: Config, kind: str) -> dict[str, Any]:
    model_type, class_name = _CLASSES[config.architecture]
    values = {key: value for key, value in checkpoint.hf_config.items() if not key.startswith(_SUPERSEDED)}
    values |= {key: token for key, token in _token_ids(checkpoint).items() if values.get(key) is None}
    values |= {
        "architectures": [class_name],
        "model_type": model_type,
        "dtype": str(DENSE_TYPES[kind]).removeprefix("torch."),
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.layers,
        "intermediate_size": config.ffn_widths[0] if len(set(config.ffn_widths)) == 1 else list(config.ffn_widths),
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.context_length,
        "rms_norm_eps": _short(config.norm_eps),
        "rope_theta": _short(config.rope_base),
        "rope_scaling": _rope_scaling(checkpoint, config),
        "tie_word_embeddings": config.tied_head,
    }
    if config.architecture == "llama":
        return values | {"hidden_act": "silu"}
    values |= {
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": ["sliding_attention" if sliding else "full_attention" for sliding in config.sliding],
        "sliding_window": config.window,
        "rope_local_base_freq": _short(config.rope_base_sliding),
        "final_logit_softcapping": config.logit_cap and _short(config.logit_cap),
    }
    if config.architecture == "gemma3":
        scalar = round(config.attention_scale**-2, 3)
        return values | {"query_pre_attn_scalar": int(scalar) if scalar.is_integer() else scalar}
    return values | {
        "num_kv_shared_layers": config.shared_kv_layers,
        "activation_sparsity_pattern": [
            0.0 if quantile is None else round(NormalDist().cdf(quantile), 6) for quantile in config.sparsity_quantiles
        ],
        "altup_num_inputs": config.streams,
        "altup_active_idx": config.active_stream,
        "altup_correct_scale": config.scale_corrected_output,
        "laurel_rank": config.laurel_rank,
        "hidden_size_per_layer_input": config.per_layer_size,
        "vocab_size_per_layer_input": config.per_layer_vocab_size,
    }


def generation_json(checkpoint: Checkpoint) -> dict[str, Any]:
    values = {key: value for key, value in checkpoint.hf_generation.items() if not key.startswith(_SUPERSEDED)}
    if checkpoint.hf_generation:
        return _token_ids(checkpoint) | values
    sampling = {key: value if key == "top_k" else _short(value) for key, value in checkpoint.sampling.items()}
    if checkpoint.config.architecture != "llama":  # Gemma's published defaults; without any, transformers is greedy
        sampling = {"temperature": 1.0, "top_k": 64, "top_p": 0.95} | sampling
    penalty = {key: sampling.pop(key) for key in ["repetition_penalty"] if key in sampling}
    if sampling:  # transformers rejects sampling options beside greedy decoding
        sampling = {"do_sample": False} if sampling.get("temperature") == 0 else sampling | {"do_sample": True}
    return _token_ids(checkpoint) | penalty | sampling


def _token_ids(checkpoint: Checkpoint) -> dict[str, Any]:
    if (tokenizer := checkpoint.tokenizer) is None:
        return {}
    stops = sorted(tokenizer.stop_ids, key=lambda token: (token != tokenizer.eos_id, token))
    ids = {"bos": tokenizer.bos_id, "eos": stops if len(stops) > 1 else tokenizer.eos_id, "pad": tokenizer.pad_id}
    return {f"{role}_token_id": token for role, token in ids.items() if token is not None}


def _short(value: float) -> float:
    """GGUF's float32 turns 1e-06 into 9.999999974752427e-07."""
    return float(str(np.float32(value)))


def _rope_scaling(checkpoint: Checkpoint, config: Config) -> dict[str, Any] | None:
    if not config.rope_stretch:
        return None
    factor = _short(max(config.rope_stretch))
    if len(set(config.rope_stretch)) == 1:
        return {"rope_type": "linear", "factor": factor}
    # Only the factors are known. In Llama 3's rule, the share of a wave left unstretched is linear in its turns,
    # between 0 and 1. Two waves fix that line.
    length = min(_LLAMA3_CONTEXT, config.context_length // 2)
    turns = [length * config.rope_base ** (-i / config.head_dim) / math.tau for i in range(0, config.head_dim, 2)]
    shares = [(factor / stretch - 1) / (factor - 1) for stretch in config.rope_stretch] if factor > 1 else []
    lines = [(1.0, 4.0)]
    for (turns_a, share_a), (turns_b, share_b) in itertools.pairwise(zip(turns, shares, strict=False)):
        if share_a > share_b:
            span = (turns_a - turns_b) / (share_a - share_b)
            lines.append((turns_a - share_a * span, turns_a + (1 - share_a) * span))
    for low, high in lines:
        scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": low, "high_freq_factor": high}
        scaling["original_max_position_embeddings"] = length
        if low > 0 and np.allclose(rope_stretch(Fields(scaling, ""), config), config.rope_stretch, rtol=1e-5, atol=0):
            return scaling
    raise UnsupportedModel(f"{checkpoint.path} has RoPE factors that no config.json can express")
