"""The towers in a GGUF of their own, which llama.cpp calls a projector or an mmproj."""

import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import BadCheckpoint, InvalidArgument
from ..checkpoint import DENSE_TYPES, Stored
from ..gguf.file import GGUFFile
from ..gguf.read import SHARD_NAME, TOWER_PREFIXES
from ..gguf.write import gguf_file
from ..output import OutputFile, OutputTensor
from .checkpoint import FORMATS, TowerCheckpoint, as_rows, checked_tower
from .format import Shapes, TowerFormat

_SECTIONS = {"image": "vision", "audio": "audio"}


def format_in(file: GGUFFile, kind: str) -> TowerFormat | None:
    """Of its tower of that kind. The file may also be one of Ollama's, which has the towers after the text model."""
    fields, names = file.fields, own_tensors(file, kind)
    types = [fields.raw(f"clip.{_SECTIONS[kind]}.projector_type"), fields.raw("clip.projector_type")]
    if f"{(architecture := fields.raw('general.architecture'))}.{_SECTIONS[kind]}.block_count" in fields:
        types.append(f"{architecture}{_SECTIONS[kind][0]}")
    return next(
        (
            tower_format
            for tower_format in FORMATS
            if tower_format.kind == kind and tower_format.type in types and names
        ),
        None,
    )


def has_tower(file: GGUFFile, kind: str) -> bool:
    return format_in(file, kind) is not None


def own_tensors(file: GGUFFile, kind: str) -> list[str]:
    names = (name for name in file.infos if name.startswith(TOWER_PREFIXES))
    return [name for name in names if name.startswith(("a.", "mm.a.")) == (kind == "audio")]


def read_projector(path: Path, kind: str) -> TowerCheckpoint | None:
    file = GGUFFile(path)
    if file.fields.raw("general.architecture") != "clip" and not any(has_tower(file, each) for each in _SECTIONS):
        raise BadCheckpoint(f"{path} is not a projector, which is a GGUF with mmproj in its name")
    if (tower_format := format_in(file, kind)) is None:
        return None
    tensors = tower_format.from_projector({name: file.tensor(name) for name in own_tensors(file, kind)})
    settings = {
        field: file.fields.get(key, type(getattr(tower_format.config_class, field)))
        for key, field in _keys(tower_format, Shapes(path, tensors)).items()
        if key in file.fields
    }
    return checked_tower(path, tower_format, settings, tensors, (path,))


def plan_projector(name: str, towers: Sequence[TowerCheckpoint], mix: str | None) -> OutputFile:
    """The towers are not quantized: a mix that is not a dense type leaves their values as they are."""
    metadata: dict[str, Any] = {"general.architecture": "clip", "general.type": "mmproj"}
    tensors = {}
    for tower in towers:
        metadata |= _metadata(tower)
        for ours, tensor in tower.tensors.items():
            stored, theirs = tower.format.for_projector(ours, tensor), tower.format.spelling.theirs(ours)
            kind = tower.format.required_type(stored, mix) or _type(theirs, stored, mix)
            tensors[theirs] = OutputTensor(stored.shape or (1,), kind, [as_rows(ours, stored)])
    return gguf_file(name, metadata | {"general.quantization_version": 2}, tensors)


def _type(name: str, stored: Stored, mix: str | None) -> str:
    is_matrix = len(stored.shape) == 2 and "conv_dw" not in name
    return "F32" if not is_matrix else mix.upper() if mix and mix.upper() in DENSE_TYPES else stored.type


def _keys(tower_format: TowerFormat, shapes: Shapes) -> dict[str, str]:
    """The fields that the tensors do not show, by llama.cpp's keys or else by keys of our own."""
    theirs = {f"clip.{_SECTIONS[tower_format.kind]}.{key}": field for key, field in tower_format.clip_keys.items()}
    covered = {*theirs.values(), *tower_format.sizes(shapes)}
    others = (each.name for each in fields(tower_format.config_class) if each.name not in covered)
    return theirs | {f"gemma3n.{tower_format.kind}.{field}": field for field in others}


def _metadata(tower: TowerCheckpoint) -> dict[str, Any]:
    config, tower_format, section = tower.config, tower.format, _SECTIONS[tower.kind]
    theirs: dict[str, Any] = {
        "projector_type": tower_format.type,
        "projection_dim": config.hidden_size,
        "embedding_length": config.width,
        "feed_forward_length": 4 * config.width,
        "attention.layer_norm_epsilon": config.norm_eps,
    }
    theirs |= tower_format.write_clip(config)
    metadata: dict[str, Any] = {f"clip.has_{section}_encoder": True}
    if tower.kind == "image":
        theirs |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
        metadata["clip.use_gelu"] = True
    metadata |= {f"clip.{section}.{key}": value for key, value in theirs.items()}
    for key, field in _keys(tower_format, Shapes("the tower", tower.tensors)).items():
        if (value := getattr(config, field)) != getattr(type(config), field) or key.startswith("clip."):
            metadata[key] = np.float64(value) if isinstance(value, float) else value
    return metadata


def choose_projector(model: str, candidates: Sequence[str]) -> str | None:
    """Among projectors that are known to be for this model, such as those of its repository.

    By their file names: the model's own, else one that names no model, else the only one; and the most precise.
    """
    model = SHARD_NAME.sub(r"\1.gguf", model)
    families = {name: family(name) for name in candidates}
    preferences = [family(model), ""]
    if len(set(families.values())) == 1:
        preferences += families.values()
    for wanted in preferences:
        if matching := [name for name in candidates if families[name] == wanted]:
            return min(matching, key=lambda name: (name != projector_name(model), _precision(name), name))
    if candidates:
        raise InvalidArgument(
            f"there are several projectors. Name one with --media, as FILE or owner/repo:FILE: {', '.join(candidates)}"
        )
    return None


def projector_name(model: str) -> str:
    return f"mmproj-{model}"


def family(name: str) -> str:
    """What is left of a file's name without its shard number, its type and the usual words."""
    name = SHARD_NAME.sub(r"\1.gguf", Path(name).name).lower()
    name = re.sub(r"\.gguf$|mmproj", "", name)
    name = re.sub(r"(?<![a-z0-9])(model|ud|i?q\d\w*|b?fp?(16|32))(?![a-z0-9])", "", name)
    return re.sub(r"[\W_]", "", name)


def _precision(name: str) -> int:
    return next((rank for rank, kind in enumerate(("bf16", "f16", "f32")) if kind in name.lower()), 3)
