"""Reads and writes a projector: the GGUF, also called an mmproj, in which llama.cpp keeps the towers."""

import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import BadCheckpoint, InvalidArgument
from ..checkpoint import DENSE_TYPES, Stored
from ..gguf.file import GGUFFile
from ..gguf.provenance import provenance_keys
from ..gguf.read import SHARD_NAME, TOWER_PREFIXES
from ..gguf.write import gguf_file
from ..output import OutputFile, OutputTensor
from ..provenance import Provenance
from .checkpoint import FORMATS, TowerCheckpoint, as_rows, checked_tower
from .format import Shapes, TowerFormat

_SECTIONS = {"image": "vision", "audio": "audio"}


def format_in(file: GGUFFile, kind: str) -> TowerFormat | None:
    """The format of the file's tower of that kind, if it has one. Ollama keeps the towers in the model's own file."""
    metadata = file.fields
    section = _SECTIONS[kind]
    types = [metadata.raw(f"clip.{section}.projector_type"), metadata.raw("clip.projector_type")]
    architecture = metadata.raw("general.architecture")
    if f"{architecture}.{section}.block_count" in metadata:
        types.append(f"{architecture}{section[0]}")  # such as gemma4v
    if not own_tensors(file, kind):
        return None
    return next((each for each in FORMATS if each.kind == kind and each.type in types), None)


def has_tower(file: GGUFFile, kind: str) -> bool:
    return format_in(file, kind) is not None


def own_tensors(file: GGUFFile, kind: str) -> list[str]:
    """The names of the file's tensors that belong to the tower of that kind."""
    names = (name for name in file.infos if name.startswith(TOWER_PREFIXES))
    return [name for name in names if name.startswith(("a.", "mm.a.")) == (kind == "audio")]


def read_projector(path: Path, kind: str) -> TowerCheckpoint | None:
    file = GGUFFile(path)
    if file.fields.raw("general.architecture") != "clip" and not any(has_tower(file, each) for each in _SECTIONS):
        raise BadCheckpoint(f"{path} is not a projector, which is a GGUF with mmproj in its name")
    tower_format = format_in(file, kind)
    if tower_format is None:
        return None
    tensors = tower_format.from_projector({name: file.tensor(name) for name in own_tensors(file, kind)})
    settings = tower_format.read_fields(file.fields, _keys(tower_format, Shapes(path, tensors)))
    return checked_tower(path, tower_format, settings, tensors, (path,))


def plan_projector(name: str, towers: Sequence[TowerCheckpoint], mix: str | None, provenance: Provenance) -> OutputFile:
    """The towers are not quantized: a mix that is not a dense type leaves their values as they are."""
    metadata: dict[str, Any] = {"general.architecture": "clip", "general.type": "mmproj"}
    tensors = {}
    for tower in towers:
        metadata |= _metadata(tower)
        for ours, tensor in tower.tensors.items():
            stored = tower.format.for_projector(ours, tensor)
            theirs = tower.format.gguf_names.theirs(ours)
            kind = tower.format.required_type(stored, mix) or _type(theirs, stored, mix)
            tensors[theirs] = OutputTensor(stored.shape or (1,), kind, [as_rows(ours, stored)])
    return gguf_file(name, metadata | {"general.quantization_version": 2} | provenance_keys(provenance), tensors)


def _type(name: str, stored: Stored, mix: str | None) -> str:
    is_matrix = len(stored.shape) == 2 and "conv_dw" not in name
    if not is_matrix:
        return "F32"
    if mix and mix.upper() in DENSE_TYPES:
        return mix.upper()
    return stored.type


def _keys(tower_format: TowerFormat, shapes: Shapes) -> dict[str, str]:
    """The fields that the tensors do not show, by llama.cpp's keys or else by keys of our own."""
    theirs = {f"clip.{_SECTIONS[tower_format.kind]}.{key}": field for key, field in tower_format.clip_keys.items()}
    covered = {*theirs.values(), *tower_format.sizes(shapes)}
    others = (each.name for each in fields(tower_format.config_class) if each.name not in covered)
    return theirs | {f"gemma3n.{tower_format.kind}.{field}": field for field in others}


def _metadata(tower: TowerCheckpoint) -> dict[str, Any]:
    config = tower.config
    tower_format = tower.format
    section = _SECTIONS[tower.kind]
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
        value = getattr(config, field)
        is_default = value == getattr(type(config), field)
        if key.startswith("clip.") or not is_default:
            metadata[key] = np.float64(value) if isinstance(value, float) else value
    return metadata


def choose_projector(model: str, candidates: Sequence[str]) -> str | None:
    """Chooses by file name among projectors that may be this model's, such as those of its repository.

    It prefers one named after the model, then one that names no model, then the only one. Types break ties.
    """
    model = SHARD_NAME.sub(r"\1.gguf", model)
    families = {name: family(name) for name in candidates}
    preferences = [family(model), ""]
    if len(set(families.values())) == 1:
        preferences += families.values()
    for wanted in preferences:
        matching = [name for name in candidates if families[name] == wanted]
        if matching:
            return min(matching, key=lambda name: (name != projector_name(model), _type_rank(name), name))
    if candidates:
        raise InvalidArgument(
            f"there are several projectors. Name one with --media, as FILE or owner/repo:FILE: {', '.join(candidates)}"
        )
    return None


def projector_name(model: str) -> str:
    return f"mmproj-{model}"


def family(name: str) -> str:
    """The model that a file's name refers to: the name without shard number, type, "mmproj" and punctuation."""
    name = SHARD_NAME.sub(r"\1.gguf", Path(name).name).lower()
    name = re.sub(r"\.gguf$|mmproj", "", name)
    name = re.sub(r"(?<![a-z0-9])(model|ud|i?q\d\w*|b?fp?(16|32))(?![a-z0-9])", "", name)
    return re.sub(r"[\W_]", "", name)


def _type_rank(name: str) -> int:
    """The rank of the type in a file's name. Lower is preferred."""
    return next((rank for rank, kind in enumerate(("bf16", "f16", "f32")) if kind in name.lower()), 3)
