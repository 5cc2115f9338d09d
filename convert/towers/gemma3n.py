"""The checkpoint formats of Gemma 3n's vision and audio towers."""

import math
from dataclasses import replace
from typing import Any

import torch

from ...model import Config
from ...model.towers import Gemma3nAudio, Gemma3nAudioConfig, Gemma3nVision, Gemma3nVisionConfig
from ..architectures.name_map import NameMap
from ..caveats import warn
from ..checkpoint import Stored
from ..fields import Fields
from .format import JSON, Shapes, TowerFormat

ENCODER = "vision_tower.timm_model"
STEM_BIAS = f"{ENCODER}.conv_stem.conv.bias"
_SHARED_KEYS = {"vocab_offset": "first_hard_id", "rms_norm_eps": "norm_eps"}
_LEFT_CONTEXT = "conf_attention_context_left"  # includes the current frame; our `history` does not
_PROCESSOR = {"processor_class": "Gemma3nProcessor"}
_PREPROCESSOR = _PROCESSOR | {"feature_extractor_type": "Gemma3nAudioFeatureExtractor"}
_PREPROCESSOR_OF_IMAGES = {"image_processor_type": "SiglipImageProcessor", "do_normalize": False, "resample": 2}

_EMBEDDER = {
    "embedding": "embedding",
    "embedding_projection": "input_projection",
    "hard_embedding_norm": "hard_emb_norm",
    "soft_embedding_norm": "soft_emb_norm",
}
FEED_FORWARD = {"pre_layer_norm": "norm", "ffw_layer_1": "up", "ffw_layer_2": "down", "post_layer_norm": "post_norm"}
LIGHT_CONVOLUTION = {
    "lconv1d.pre_layer_norm": "conv_norm",
    "lconv1d.linear_start": "conv_pw1",
    "lconv1d.depthwise_conv1d": "conv_dw",
    "lconv1d.conv_norm": "norm_conv",
    "lconv1d.linear_end": "conv_pw2",
}
_LAYER = {
    **{f"ffw_layer_start.{ours}": f"ffn_{theirs}" for ours, theirs in FEED_FORWARD.items()},
    **{f"ffw_layer_end.{ours}": f"ffn_{theirs}_1" for ours, theirs in FEED_FORWARD.items()},
    **{f"attention.attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **LIGHT_CONVOLUTION,
    "attention.pre_attn_norm": "ln1",
    "attention.attn.relative_position_embedding.pos_proj": "linear_pos",
    "attention.attn.per_dim_scale": "per_dim_scale",
    "attention.post": "attn_out",
    "attention.post_norm": "ln2",
    "norm": "layer_pre_norm",
}
_SUBSAMPLING = "audio_tower.subsample_conv_projection"


def _embedder_sizes(shapes: Shapes, embedder: str) -> JSON:
    projection = f"{embedder}.embedding_projection.weight"
    table = f"{embedder}.embedding.weight"
    return {
        "hidden_size": shapes.size(projection),
        "width": shapes.size(projection, -1),
        "hard_ids": shapes.size(table),
    }


class _Gemma3nFormat(TowerFormat):
    hf_classes = {"gemma3n": "Gemma3nForConditionalGeneration"}
    needs_both_towers = True

    def transformers_assumes(self, towers: list[Any], text: Config) -> str | None:
        has_all_tokens = max(each.first_hard_id + each.hard_ids for each in towers) == text.vocab_size
        return None if has_all_tokens else "a vocabulary with the towers' tokens"


class Gemma3nVisionFormat(_Gemma3nFormat):
    kind = "image"
    type = "gemma3nv"
    config_class = Gemma3nVisionConfig
    tower_class = Gemma3nVision
    outer_keys = {
        "vision_soft_tokens_per_image": "soft_tokens",
        "boi_token_id": "begin_id",
        "image_token_id": "soft_id",
        "eoi_token_id": "end_id",
    }
    section_keys = _SHARED_KEYS
    fixed = {"model_type": "gemma3n_vision", "architecture": "mobilenetv5_300m_enc"}
    gguf_names = NameMap(
        {f"embed_vision.{ours}": f"mm.{theirs}" for ours, theirs in _EMBEDDER.items()}
        | {f"{ENCODER}.blocks": "v.blk", ENCODER: "v"}
    )
    clip_keys = {"image_size": "image_size"}

    def sizes(self, shapes: Shapes) -> JSON:
        norms = ("conv_stem.bn", "blocks.0.0.bn2", *(f"blocks.{stage}.0.pw_proj.bn" for stage in (1, 2, 3)))
        sizes = _embedder_sizes(shapes, "embed_vision")
        return sizes | {"stage_widths": tuple(shapes.size(f"{ENCODER}.{norm}.weight") for norm in norms)}

    def repaired(self, origin: object, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """The image weights of June 2025 have transposed kernels, and are recognised by their missing stem bias."""
        if STEM_BIAS in tensors:
            return tensors
        warn(f"{origin} has Gemma 3n's first image weights, whose kernels were transposed. They are turned back")
        kernels = {name: t for name, t in tensors.items() if len(t.shape) == 4 and math.prod(t.shape[2:]) > 1}
        turned = {name: Stored(tensor.data.transpose(2, 3).contiguous()) for name, tensor in kernels.items()}
        return tensors | turned | {STEM_BIAS: Stored(torch.zeros(tensors[f"{ENCODER}.conv_stem.bn.weight"].shape))}

    def read_folder(self, section: Fields, processor: Fields) -> JSON:
        return {"image_size": processor.section("size").get("height", int, Gemma3nVisionConfig.image_size)}

    def write_section(self, config: Gemma3nVisionConfig) -> JSON:
        section: JSON = {"hidden_size": config.width, "vocab_size": config.hard_ids}
        if config.stage_widths != Gemma3nVisionConfig.stage_widths:
            section["model_args"] = {
                "channel_multiplier": config.stage_widths[-1] / Gemma3nVisionConfig.stage_widths[-1]
            }
        return section

    def write_processor(self, config: Gemma3nVisionConfig) -> tuple[JSON, JSON]:
        size = {"size": {"height": config.image_size, "width": config.image_size}}
        return _PROCESSOR | {"image_seq_length": config.soft_tokens}, _PREPROCESSOR | _PREPROCESSOR_OF_IMAGES | size

    def for_projector(self, name: str, tensor: Stored) -> Stored:
        """llama.cpp needs per-channel vectors as [1, channels, 1, 1], to broadcast them over pixels."""
        is_by_channel = name == STEM_BIAS or name.endswith(".gamma")
        return replace(tensor, data=tensor.data.view(1, -1, 1, 1)) if is_by_channel else tensor

    def required_type(self, tensor: Stored, mix: str | None) -> str | None:
        """llama.cpp has no convolution in BF16, and a depthwise one only in F16. F32 is kept, to stay exact."""
        if len(tensor.shape) != 4 or tensor.shape[0] == 1 or (mix or tensor.type).upper() == "F32":
            return None
        return "F16"

    def write_clip(self, config: Gemma3nVisionConfig) -> JSON:
        return {"block_count": 128, "attention.head_count": 8, "patch_size": config.image_size // config.soft_tokens}


class Gemma3nAudioFormat(_Gemma3nFormat):
    kind = "audio"
    type = "gemma3na"
    config_class = Gemma3nAudioConfig
    tower_class = Gemma3nAudio
    outer_keys = {
        "audio_soft_tokens_per_image": "soft_tokens",
        "boa_token_id": "begin_id",
        "audio_token_id": "soft_id",
        "eoa_token_id": "end_id",
    }
    section_keys = _SHARED_KEYS | {
        "conf_num_hidden_layers": "layers",
        "conf_num_attention_heads": "heads",
        "input_feat_size": "mel_bins",
        "conf_attention_logit_cap": "logit_cap",
        "conf_reduction_factor": "reduction",
        "conf_residual_weight": "residual_weight",
        "sscp_conv_group_norm_eps": "cumulative_norm_eps",
    }
    fixed = {
        "model_type": "gemma3n_audio",
        "conf_attention_context_right": 0,
        "sscp_conv_stride_size": [[2, 2], [2, 2]],
    }
    gguf_names = NameMap(
        {
            **{f"embed_audio.{ours}": f"mm.a.{theirs}" for ours, theirs in _EMBEDDER.items()},
            **{f"audio_tower.conformer.#.{ours}": f"a.blk.#.{theirs}" for ours, theirs in _LAYER.items()},
            f"{_SUBSAMPLING}.conv_#.norm": "a.conv1d.#.norm",
            f"{_SUBSAMPLING}.conv_#.conv": "a.conv1d.#",
            f"{_SUBSAMPLING}.input_proj_linear": "a.pre_encode.out",
        }
    )
    clip_keys = {"block_count": "layers", "attention.head_count": "heads", "num_mel_bins": "mel_bins"}

    def sizes(self, shapes: Shapes) -> JSON:
        return _embedder_sizes(shapes, "embed_audio") | {
            "channels": tuple(shapes.size(f"{_SUBSAMPLING}.conv_{i}.norm.weight") for i in (0, 1)),
            "conv_size": shapes.size("audio_tower.conformer.0.lconv1d.depthwise_conv1d.weight", -1),
        }

    def read_folder(self, section: Fields, processor: Fields) -> JSON:
        return {"history": section.get(_LEFT_CONTEXT, int, Gemma3nAudioConfig.history + 1) - 1}

    def write_section(self, config: Gemma3nAudioConfig) -> JSON:
        return {
            "hidden_size": config.width,
            "vocab_size": config.hard_ids,
            _LEFT_CONTEXT: config.history + 1,
            "conf_conv_kernel_size": config.conv_size,
            "sscp_conv_channel_size": config.channels,
        }

    def write_processor(self, config: Gemma3nAudioConfig) -> tuple[JSON, JSON]:
        preprocessor = _PREPROCESSOR | _PREPROCESSOR_OF_IMAGES | {"feature_size": config.mel_bins}
        return _PROCESSOR | {"audio_seq_length": config.soft_tokens}, preprocessor

    def write_clip(self, config: Gemma3nAudioConfig) -> JSON:
        return {}
