"""Gemma 4's checkpoint formats: two head sizes, partial RoPE, double-width FFNs, experts, and Ollama's dialect."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from ...errors import BadCheckpoint, UnsupportedModel
from ...model import Config, Gemma4, Gemma4Config
from ...model.specs import ExpertsSpec
from ..checkpoint import Stored
from ..fields import Fields
from ..selection import Selection
from . import experts
from .assumed import Assumed
from .gemma import PER_LAYER_MODULES, PER_LAYER_TABLE, GemmaFiles, llama_cpp_kv_sources, per_layer_with_layers
from .gguf_keys import ROPE_FACTORS, has_rope_factors, matrix_rows
from .hf_keys import short
from .name_map import NameMap

_UNROTATED = 1.0000000150474662e30  # llama.cpp's divisor for a pair that RoPE does not turn, as a float32
_FULL = "full_attention"
_DIRECTION = "use_bidirectional_attention"
_ROPE = {_FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_IDS = {"image_token_id": "image_id", "audio_token_id": "audio_id", "video_token_id": "video_id"}
_TWO_WAY = "attention.two_way_images"  # like the ids, a GGUF key of our own, and written only where it is unusual
_DEFAULTS = {"sliding_window": 512, "hidden_size_per_layer_input": 256}
_UNIFIED_DEFAULTS = {"sliding_window": 1024, "hidden_size_per_layer_input": 0, _DIRECTION: "vision"}  # the 12B's
_LARGEST_HEAD = 1 << 12


class Gemma4Files(GemmaFiles):
    config_class: ClassVar[Any] = Gemma4Config
    model_class: ClassVar[Any] = Gemma4
    hf_model_types: ClassVar[Any] = ("gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified")
    hf_class = "Gemma4ForCausalLM"
    assumed = Assumed(rope_base=1e6, full_every=6)
    hf_defaults = {
        **GemmaFiles.hf_defaults,
        "vocab_size": 262_144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131_072,
        "rope_parameters": _ROPE,
    }
    hf_outer_keys: ClassVar[Any] = ("model_type", *_IDS)
    hf_spelling = NameMap({f"experts.{name}.weight": f"experts.{name}" for name in ("gate_up_proj", "down_proj")})
    gguf_modules = {
        **GemmaFiles.gguf_modules,
        **PER_LAYER_MODULES,
        **experts.GGUF_MODULES,
        "layer_scalar": "layer_output_scale",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }
    row_table = PER_LAYER_TABLE
    never_quantized = ("per_layer_model_proj",)
    always_float32 = experts.ROUTER
    llama_cpp_never_adapts = ("per_layer_model_projection",)
    gguf_tokenizer = "gemma4"
    tower_hint = "Gemma 4 26B-A4B and 31B have none for sound"
    tower_types: ClassVar[Any] = ("gemma4v", "gemma4a", "gemma4uv", "gemma4ua")

    def read_hf_config(self, settings: Fields) -> dict[str, Any]:
        is_unified = "unified" in settings.get("model_type", str, "")
        defaults = _UNIFIED_DEFAULTS if is_unified else _DEFAULTS
        settings = Fields(defaults | dict(settings.values), settings.origin)
        direction = settings.get(_DIRECTION, str, "")
        if direction not in ("", "vision"):
            raise UnsupportedModel(f"{settings.origin} sets {_DIRECTION} to {direction!r}, which is not supported")
        ropes = settings.section("rope_parameters")
        rope = ropes.section(_FULL)
        plain = {**ropes.values, _FULL: {"rope_theta": rope.raw("rope_theta")}}
        values = super().read_hf_config(settings.updated({_DIRECTION: None, "rope_parameters": plain}))
        if "layer_types" not in settings:
            values["sliding"] = (*values["sliding"][:-1], False)  # the last layer always has full attention
        shared = settings.get("num_kv_shared_layers", int, 0)
        k_as_v = settings.get("attention_k_eq_v", bool, False)
        if settings.get("use_double_wide_mlp", bool, False):
            values["ffn_widths"] = _doubled(values["ffn_widths"], shared)
        size, kv_heads = _full_heads(settings, values, k_as_v)
        per_layer = settings.get("hidden_size_per_layer_input", int, 0)
        return values | {
            "attention_scale": 1.0,
            "shared_kv_layers": shared,
            "full_head_dim": size,
            "full_kv_heads": kv_heads,
            "k_as_v": k_as_v,
            "rope_stretch": _stretch(rope, size),
            "per_layer_size": per_layer,
            "per_layer_vocab_size": settings.get("vocab_size_per_layer_input", int, 262_144) if per_layer else 0,
            "experts": _hf_experts(settings),
            "two_way_images": direction == "vision",
            **{field: settings.get(key, int) for key, field in _IDS.items() if key in settings},
        }

    def write_hf_config(self, config: Gemma4Config) -> dict[str, Any]:
        settings = super().write_hf_config(replace(config, rope_stretch=()))
        for key in ("query_pre_attn_scalar", "rope_scaling"):
            del settings[key]
        ropes = {
            _FULL: _rope(config) | {"rope_theta": settings.pop("rope_theta")},
            "sliding_attention": {"rope_type": "default", "rope_theta": settings.pop("rope_local_base_freq")},
        }
        is_doubled = _is_doubled(config)
        mixture = config.experts
        full = {"head_dim": config.full_head_dim, "num_key_value_heads": config.full_kv_heads}
        return settings | {
            "intermediate_size": config.ffn_widths[0] if is_doubled else settings["intermediate_size"],
            "use_double_wide_mlp": is_doubled,
            "rope_parameters": ropes,
            "global_head_dim": config.full_head_dim,
            "num_global_key_value_heads": config.full_kv_heads,
            "per_layer_config": {str(layer): full for layer, slides in enumerate(config.sliding) if not slides},
            "attention_k_eq_v": config.k_as_v,
            "num_kv_shared_layers": config.shared_kv_layers,
            "hidden_size_per_layer_input": config.per_layer_size,
            "vocab_size_per_layer_input": config.per_layer_vocab_size,
            "enable_moe_block": mixture is not None,
            "num_experts": mixture.count if mixture else None,
            "top_k_experts": mixture.used if mixture else None,
            "moe_intermediate_size": mixture.width if mixture else None,
            _DIRECTION: "vision" if config.two_way_images else None,
            **_unusual_ids(config),
        }

    def read_gguf_config(self, keys: Fields, tensors: Mapping[str, Stored]) -> dict[str, Any]:
        layers = keys.get("block_count", int)
        table = "per_layer_token_embd.weight"
        counts = keys.per_layer("attention.head_count_kv", int, layers)
        values = super().read_gguf_config(keys.updated({"expert_count": None, "attention.head_count_kv": 1}), tensors)
        size = keys.get("attention.key_length_swa", int, values["head_dim"])
        if keys.get("rope.dimension_count_swa", int, size) != size:
            raise UnsupportedModel(f"{keys.origin} uses partial RoPE on its sliding layers, which is not supported")
        sliding = values["sliding"]
        first_sliding = sliding.index(True) if True in sliding else 0
        first_full = sliding.index(False) if False in sliding else 0
        per_layer = keys.get("embedding_length_per_layer_input", int, 0)
        has_keys = f"blk.{first_full}.attn_k.weight" in tensors
        has_values = f"blk.{first_full}.attn_v.weight" in tensors
        width = keys.uniform("expert_feed_forward_length", int, layers, 0)
        return values | {
            "head_dim": size,
            "kv_heads": counts[first_sliding],
            "full_head_dim": values["head_dim"],
            "full_kv_heads": counts[first_full],
            "k_as_v": has_keys and not has_values,
            "shared_kv_layers": keys.get("attention.shared_kv_layers", int, 0),
            "per_layer_size": per_layer,
            "per_layer_vocab_size": matrix_rows(keys.origin, tensors, table) if table in tensors else 0,
            "experts": experts.read_gguf(keys, tensors, width) if keys.get("expert_count", int, 0) else None,
            "two_way_images": keys.get(_TWO_WAY, bool, not per_layer),
            **{field: keys.get(key, int) for key, field in _IDS.items() if key in keys},
        }

    def write_gguf_config(self, config: Gemma4Config) -> dict[str, Any]:
        keys = super().write_gguf_config(config) | {
            "attention.head_count_kv": [spec.attention.kv_heads for spec in config.layer_specs],
            "attention.shared_kv_layers": config.shared_kv_layers,
            "embedding_length_per_layer_input": config.per_layer_size,
            **_unusual_ids(config),
        }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: config.full_head_dim, f"{key}_swa": config.head_dim}
        if config.experts:
            keys |= experts.gguf_keys(config.experts) | {"expert_feed_forward_length": config.experts.width}
        usually_two_way = not config.per_layer_size
        if config.two_way_images != usually_two_way:
            keys[_TWO_WAY] = config.two_way_images
        return keys

    def assumed_scale(self, values: Mapping[str, Any]) -> float:
        return 1.0

    def from_gguf(self, tensors: dict[str, Stored], keys: Fields) -> dict[str, Stored]:
        """Ollama has a name of its own for the experts' scales."""
        return {name.replace("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale"): t for name, t in tensors.items()}

    def for_folder(self, config: Any, tensors: dict[str, Selection]) -> tuple[Config, dict[str, Selection]]:
        return experts.regrouped(config, tensors, joined=True)

    def is_known_tuned(self, metadata: Fields) -> bool:
        """Only Ollama labels the tokenizer this way. It needs no template, and its Gemmas are the tuned ones."""
        return (metadata.raw("tokenizer.ggml.model"), metadata.raw("tokenizer.ggml.pre")) == ("llama", "gemma4")

    def usual_template(self, config: Gemma4Config) -> str:
        return "gemma4" if config.per_layer_size else "gemma4-large"

    def tensor_with_layers(self, tensor: Selection, config: Gemma4Config, kept: list[int]) -> Selection:
        return per_layer_with_layers(tensor, config, kept)

    def llama_cpp_assumes(self, config: Gemma4Config) -> list[str]:
        broken = []
        owners = config.layers - config.shared_kv_layers
        kv_sources = [config.kv_source(layer) for layer in range(config.layers)]
        if owners < 2 or kv_sources != llama_cpp_kv_sources(config.sliding, owners):
            broken.append("that the last two owners of KV are the sliding and the full donor")
        if config.per_layer_vocab_size not in (0, config.vocab_size):
            broken.append("a per-layer row for every token")
        if not has_rope_factors(config):
            broken.append(f"a tensor {ROPE_FACTORS}")
        if config.attention_scale != 1:
            broken.append("an attention scale of 1")
        return broken

    def transformers_assumes(self, config: Gemma4Config) -> list[str]:
        broken = [] if _is_doubled(config) else super().transformers_assumes(config)
        if config.sliding[-1]:
            broken.append("that the last layer attends to everything")
        if 0 < config.per_layer_vocab_size < config.vocab_size:
            broken.append("a per-layer row for every token")
        return broken


def _doubled(widths: tuple[int, ...], sharing: int) -> tuple[int, ...]:
    """The FFN widths under use_double_wide_mlp, which doubles them in the last `sharing` layers."""
    owners = len(widths) - sharing
    return tuple(width if layer < owners else 2 * width for layer, width in enumerate(widths))


def _is_doubled(config: Config) -> bool:
    plain = config.ffn_widths[:1] * config.layers
    return config.ffn_widths != plain and config.ffn_widths == _doubled(plain, config.shared_kv_layers)


def _full_heads(settings: Fields, values: Mapping[str, Any], k_as_v: bool) -> tuple[int, int]:
    """The head size and the number of KV heads in the full-attention layers.

    Google's configs state them once, and those that transformers writes state them for each layer.
    """
    head_dim = values["head_dim"]
    kv_heads = values["kv_heads"]
    if "per_layer_config" not in settings:
        count = settings.get("num_global_key_value_heads", int, kv_heads) if k_as_v else kv_heads
        return settings.get("global_head_dim", int, 512), count
    listed = settings.section("per_layer_config")
    by_layer = {}
    for key in listed.values:
        entry = listed.section(key)
        if not key.isdecimal() or entry.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise UnsupportedModel(f"{settings.origin}: per_layer_config has {key}: {entry.values!s:.80}")
        by_layer[int(key)] = (entry.get("head_dim", int, head_dim), entry.get("num_key_value_heads", int, kv_heads))
    usual = (head_dim, kv_heads)
    in_full = {by_layer.get(layer, usual) for layer, slides in enumerate(values["sliding"]) if not slides}
    in_sliding = {by_layer.get(layer, usual) for layer, slides in enumerate(values["sliding"]) if slides}
    if len(in_full) > 1 or in_sliding - {usual}:
        raise UnsupportedModel(f"{settings.origin}: per_layer_config gives layers of one kind different heads")
    return in_full.pop() if in_full else usual


def _stretch(rope: Fields, size: int) -> tuple[float, ...]:
    """RoPE's divisor for each pair of a head. In proportional RoPE, only the first pairs rotate."""
    kind = rope.get("rope_type", str, "default")
    if kind == "default":
        return ()
    if kind != "proportional":
        raise UnsupportedModel(f"{rope.origin} uses {kind} RoPE scaling, which is not supported")
    share = rope.get("partial_rotary_factor", float, 1.0)
    if not (0 <= share <= 1 and size <= _LARGEST_HEAD):
        raise BadCheckpoint(f"{rope.origin} turns the share {share} of a head of {size}")
    turning = int(share * size // 2)
    return (rope.get("factor", float, 1.0),) * turning + (_UNROTATED,) * (size // 2 - turning)


def _rope(config: Gemma4Config) -> dict[str, Any]:
    """The inverse of `_stretch`: the rope_parameters of the full-attention layers."""
    stretch = tuple(_UNROTATED if short(factor) == short(_UNROTATED) else factor for factor in config.rope_stretch)
    if not stretch:
        return {"rope_type": "default"}
    rope = {"rope_type": "proportional", "partial_rotary_factor": 1 - stretch.count(_UNROTATED) / len(stretch)}
    if stretch[0] != 1:
        rope["factor"] = short(stretch[0])
    if _stretch(Fields(rope | {"factor": stretch[0]}, "the model"), config.full_head_dim) != stretch:
        raise UnsupportedModel("the model has RoPE factors that no config.json can express")
    return rope


def _hf_experts(settings: Fields) -> ExpertsSpec | None:
    if not settings.get("enable_moe_block", bool, False):
        return None
    width_key = "moe_intermediate_size" if "moe_intermediate_size" in settings else "expert_intermediate_size"
    count, used, width = (settings.get(key, int) for key in ("num_experts", "top_k_experts", width_key))
    return ExpertsSpec(count, used, width, joined=True)


def _unusual_ids(config: Gemma4Config) -> dict[str, int]:
    """The ids of the image, audio and video tokens that differ from the defaults, by their keys."""
    ids = {}
    for key, field in _IDS.items():
        if getattr(config, field) != getattr(Gemma4Config, field):
            ids[key] = getattr(config, field)
    return ids
