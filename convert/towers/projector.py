"""The towers in a GGUF of their own, which llama.cpp calls a projector or an mmproj."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import BadCheckpoint, InvalidArgument
from ...model.towers import HearingConfig, SightConfig
from ..checkpoint import DENSE_TYPES, Stored
from ..gguf.file import GGUFFile
from ..gguf.read import SHARD_NAME
from ..gguf.write import gguf_file
from ..output import OutputFile, OutputTensor
from .tower import ENCODER, STEM_BIAS, Tower, as_rows, checked_tower

_TYPES = {"image": ("vision", "gemma3nv"), "audio": ("audio", "gemma3na")}
# Their keys for fields of the config. The other fields go under keys of our own, where they are not Gemma 3n's.
_KEYS = {
    "image": {"image_size": "image_size"},
    "audio": {"block_count": "layers", "attention.head_count": "heads", "num_mel_bins": "mel_bins"},
}
_FROM_TENSORS = ("hidden_size", "width", "hard_ids", "stage_widths", "channels", "conv_size")
_CONFIGS = {"image": SightConfig, "audio": HearingConfig}
_EMBEDDER = {
    "embedding.": "embedding.",
    "embedding_projection.": "input_projection.",
    "hard_embedding_norm.": "hard_emb_norm.",
    "soft_embedding_norm.": "soft_emb_norm.",
}
_FEED_FORWARD = {"pre_layer_norm": "norm", "ffw_layer_1": "up", "ffw_layer_2": "down", "post_layer_norm": "post_norm"}
_LAYER = {
    **{f"ffw_layer_start.{ours}.": f"ffn_{theirs}." for ours, theirs in _FEED_FORWARD.items()},
    **{f"ffw_layer_end.{ours}.": f"ffn_{theirs}_1." for ours, theirs in _FEED_FORWARD.items()},
    **{f"attention.attn.{each}_proj.": f"attn_{each}." for each in "qkv"},
    "attention.pre_attn_norm.": "ln1.",
    "attention.attn.relative_position_embedding.pos_proj.": "linear_pos.",
    "attention.attn.per_dim_scale": "per_dim_scale",
    "attention.post.": "attn_out.",
    "attention.post_norm.": "ln2.",
    "lconv1d.pre_layer_norm.": "conv_norm.",
    "lconv1d.linear_start.": "conv_pw1.",
    "lconv1d.depthwise_conv1d.": "conv_dw.",
    "lconv1d.conv_norm.": "norm_conv.",
    "lconv1d.linear_end.": "conv_pw2.",
    "norm.": "layer_pre_norm.",
}
_SUBSAMPLING = "audio_tower.subsample_conv_projection."
# How a name begins, in ours and in theirs. # stands for a number. The first that fits counts.
_PREFIXES = {
    **{f"embed_audio.{ours}": f"mm.a.{theirs}" for ours, theirs in _EMBEDDER.items()},
    **{f"embed_vision.{ours}": f"mm.{theirs}" for ours, theirs in _EMBEDDER.items()},
    **{f"audio_tower.conformer.#.{ours}": f"a.blk.#.{theirs}" for ours, theirs in _LAYER.items()},
    f"{_SUBSAMPLING}conv_#.norm.": "a.conv1d.#.norm.",
    f"{_SUBSAMPLING}conv_#.conv.": "a.conv1d.#.",
    f"{_SUBSAMPLING}input_proj_linear.": "a.pre_encode.out.",
    f"{ENCODER}blocks.": "v.blk.",
    ENCODER: "v.",
}


def has_sense(file: GGUFFile, kind: str) -> bool:
    section, projector_type = _TYPES[kind]
    is_named = projector_type in (
        file.fields.raw(f"clip.{section}.projector_type"),
        file.fields.raw("clip.projector_type"),
    )
    return is_named and bool(own_tensors(file, kind))


def own_tensors(file: GGUFFile, kind: str) -> list[str]:
    return [name for name in file.infos if name.startswith(("a.", "mm.a.")) == (kind == "audio")]


def read_projector(path: Path, kind: str) -> Tower | None:
    file, defaults = GGUFFile(path), _CONFIGS[kind]
    if file.fields.raw("general.architecture") != "clip":
        raise BadCheckpoint(f"{path} is not a projector, which is a GGUF with mmproj in its name")
    if not has_sense(file, kind):
        return None
    stored, ours = own_tensors(file, kind), [(theirs, ours) for ours, theirs in _PREFIXES.items()]
    settings = {
        field: file.fields.get(key, type(getattr(defaults, field)))
        for key, field in _keys(kind).items()
        if key in file.fields
    }
    if "layers" in settings:
        settings["layers"] = min(settings["layers"], len(stored))  # a wild number would take for ever
    return checked_tower(path, kind, settings, {_renamed(name, ours): file.tensor(name) for name in stored}, (path,))


def plan_projector(name: str, towers: Sequence[Tower], mix: str | None) -> OutputFile:
    """The towers are not quantized: a mix that is not a dense type leaves their values as they are."""
    metadata: dict[str, Any] = {"general.architecture": "clip", "general.type": "mmproj"}
    tensors = {}
    for tower in towers:
        metadata |= _metadata(tower)
        for ours, stored in tower.tensors.items():
            if ours == STEM_BIAS or ours.endswith(".gamma"):  # llama.cpp needs these to broadcast over pixels
                stored = replace(stored, data=stored.data.view(1, -1, 1, 1))
            theirs = _renamed(ours, _PREFIXES.items())
            tensors[theirs] = OutputTensor(stored.shape, _type(stored, mix), [as_rows(ours, stored)])
    return gguf_file(name, metadata | {"general.quantization_version": 2}, tensors)


def _type(stored: Stored, mix: str | None) -> str:
    is_matrix = len(stored.shape) == 2 or (
        len(stored.shape) == 4 and stored.shape[2:] == (1, 1) and stored.shape[0] > 1
    )
    return "F32" if not is_matrix else mix.upper() if mix and mix.upper() in DENSE_TYPES else stored.type


def _keys(kind: str) -> dict[str, str]:
    theirs = {f"clip.{_TYPES[kind][0]}.{key}": field for key, field in _KEYS[kind].items()}
    others = (each.name for each in fields(_CONFIGS[kind]) if each.name not in (*theirs.values(), *_FROM_TENSORS))
    return theirs | {f"gemma3n.{kind}.{field}": field for field in others}


def _metadata(tower: Tower) -> dict[str, Any]:
    config, (section, projector_type) = tower.config, _TYPES[tower.kind]
    # llama.cpp insists on these keys, though few mean anything for these towers.
    theirs: dict[str, Any] = {
        "projector_type": projector_type,
        "projection_dim": config.hidden_size,
        "embedding_length": config.width,
        "feed_forward_length": 4 * config.width,
        "attention.layer_norm_epsilon": config.norm_eps,
    }
    if isinstance(config, SightConfig):
        theirs |= {"block_count": 128, "attention.head_count": 8, "patch_size": config.image_size // config.soft_tokens}
        theirs |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    metadata = {f"clip.has_{section}_encoder": True} | {f"clip.{section}.{key}": v for key, v in theirs.items()}
    for key, field in _keys(tower.kind).items():
        if (value := getattr(config, field)) != getattr(type(config), field) or key.startswith("clip."):
            metadata[key] = np.float64(value) if isinstance(value, float) else value
    return metadata


def _renamed(name: str, prefixes: Iterable[tuple[str, str]]) -> str:
    numbers = re.findall(r"(?<=[._])\d+(?=\.)", name)[:1] or [""]
    for old, new in ((each.replace("#", numbers[0]) for each in pair) for pair in prefixes):
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def choose_projector(model: str, candidates: Sequence[str]) -> str | None:
    """By their file names: the model's own, else one that names no model, else the only one; and the most precise."""
    model, families = SHARD_NAME.sub(r"\1.gguf", model), {name: _family(name) for name in candidates}
    for wanted in (_family(model), "", *(set(families.values()) if len(set(families.values())) == 1 else ())):
        if matching := [name for name in candidates if families[name] == wanted]:
            if model and wanted not in (_family(model), ""):
                print(f"Using the towers in {matching[0]}, which lies beside {model}", file=sys.stderr)
            return min(matching, key=lambda name: (name != projector_name(model), _precision(name), name))
    if candidates:
        raise InvalidArgument(
            f"there are several projectors. Name one with --media, as FILE or owner/repo:FILE: {', '.join(candidates)}"
        )
    return None


def projector_name(model: str) -> str:
    return f"mmproj-{model}"


def _family(name: str) -> str:
    """What is left of a file's name without its type and the usual words."""
    words = r"\.gguf$|mmproj|\b(model|ud|i?q\d\w*|b?fp?(16|32))\b"
    return re.sub(r"[\W_]", "", re.sub(words, "", Path(name).name.lower()))


def _precision(name: str) -> int:
    return next((rank for rank, kind in enumerate(("bf16", "f16", "f32")) if kind in name.lower()), 3)
