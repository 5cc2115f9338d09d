"""The towers in a Hugging Face folder: reading one, and what a folder needs besides its text model."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...errors import UnsupportedModel
from ...text import Tokenizer
from ..architectures import ONLY_HERE, architecture_of
from ..caveats import warn
from ..checkpoint import Checkpoint, Stored
from ..fields import Fields
from ..hf.export import FolderPlan
from ..hf.names import our_name
from ..hf.read import CONFIG, map_safetensors
from ..hf.shards import INDEX, WEIGHTS, complete_sets, read_index
from ..output import OutputTensor
from .checkpoint import FORMATS, TowerCheckpoint, as_rows, checked_tower, kind_of
from .format import TowerFormat

PROCESSOR, PREPROCESSOR = "processor_config.json", "preprocessor_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
SECTIONS = {"image": "vision_config", "audio": "audio_config"}
_PROCESSOR_PARTS = {"image": "image_processor", "audio": "feature_extractor"}


def has_section(folder: Path, kind: str) -> bool:
    return SECTIONS[kind] in Fields.from_json(folder / CONFIG, optional=True)


def own_names(names: Iterable[str], kind: str) -> dict[str, str]:
    """A file's names for the tensors of that tower, mapped to ours."""
    return {name: our_name(name) for name in names if kind_of(our_name(name)) == kind}


def weight_files(files: Sequence[str], index: Path | None, kind: str) -> list[str]:
    """Which of a folder's files may hold the tower. They are not all there if it was downloaded only for its text."""
    if WEIGHTS in files:
        return [WEIGHTS]
    indexed = read_index(index, lambda names: own_names(names, kind)).values() if index else ()
    sets = complete_sets(files)
    is_stale = len(sets) == 1 and set(indexed).isdisjoint(files)
    return sets[0] if is_stale else sorted(set(indexed))


def local_weight_files(folder: Path, kind: str) -> list[Path]:
    files = [path.name for path in folder.iterdir() if path.exists()]
    return [folder / name for name in weight_files(files, folder / INDEX if INDEX in files else None, kind)]


def read_tower(folder: Path, paths: Sequence[Path], kind: str) -> TowerCheckpoint | None:
    """folder: has the settings. paths: safetensors files. None if they hold nothing of that tower."""
    tensors: dict[str, Stored] = {}
    for stored, others in map(map_safetensors, paths):
        if name := next(iter(own_names(others, kind)), None):
            raise UnsupportedModel(f"{folder}: tensor {name} is {others[name]}. Use the plain weights")
        tensors |= {ours: stored[name] for name, ours in own_names(stored, kind).items()}
    outer = Fields.from_json(folder / CONFIG)
    model_type = outer.get("model_type", str, "").removesuffix(ONLY_HERE)
    tower_format = next((each for each in FORMATS if each.kind == kind and model_type in each.wholes), None)
    if not tensors or tower_format is None:
        return None
    return checked_tower(folder, tower_format, _settings(folder, outer, tower_format), tensors, tuple(paths))


def _settings(folder: Path, outer: Fields, tower_format: TowerFormat) -> dict[str, Any]:
    kind = tower_format.kind
    section = outer.section(SECTIONS[kind])
    for key, value in tower_format.fixed.items():
        if key in section and section.raw(key) != value:
            raise UnsupportedModel(f"{outer.origin}: the {kind} tower's {key} is {section.raw(key)!r:.60}, not {value}")
    settings = {
        field: fields.get(key, type(getattr(tower_format.config_class, field)))
        for fields, keys in ((outer, tower_format.outer_keys), (section, tower_format.section_keys))
        for key, field in keys.items()
        if key in fields
    }
    nested = Fields.from_json(folder / PROCESSOR, optional=True).section(_PROCESSOR_PARTS[kind])
    processor = nested if nested.values else Fields.from_json(folder / PREPROCESSOR, optional=True)
    return settings | tower_format.read_folder(section, processor)


def with_towers(
    text: FolderPlan, towers: Sequence[TowerCheckpoint], checkpoint: Checkpoint, mix: str | None
) -> FolderPlan:
    """The layout of Google's folders."""
    if not towers:
        return text
    tower_format, unmet = towers[0].format, list(text.unmet)
    if tower_format.needs_both_towers and len(towers) < len(SECTIONS):
        unmet.append("both towers, and gives a missing one random weights")
    elif broken := tower_format.transformers_assumes([tower.config for tower in towers], checkpoint.config):
        warn(f"transformers won't take images or sound with this folder, though gemma3n will. It needs {broken}")
    architecture = architecture_of(checkpoint.config)
    alone, within = architecture.hf_prefix(checkpoint.config), architecture.hf_multimodal_prefix
    tensors = {within + n.removeprefix(alone) if n.startswith(alone) else n: t for n, t in text.tensors.items()}
    for name, stored in (item for tower in towers for item in tower.tensors.items()):
        kind = mix.upper() if mix else "F32" if stored.packing else stored.type
        tensors[within.replace("language_model.", name)] = OutputTensor(stored.shape, kind, [as_rows(name, stored)])
    files = dict(text.text_files)
    if checkpoint.tokenizer and _TOKENIZER_CONFIG in files:
        settings = _marker_settings(towers, checkpoint.tokenizer) | json.loads(files[_TOKENIZER_CONFIG])
        files[_TOKENIZER_CONFIG] = (json.dumps(settings, indent=2) + "\n").encode()
    config = _config_json(text.settings[CONFIG], towers)
    return FolderPlan(text.settings | {CONFIG: config} | _processor_files(towers), files, tensors, unmet)


def _config_json(text: Mapping[str, Any], towers: Sequence[TowerCheckpoint]) -> dict[str, Any]:
    """text: the config.json that the text model alone would have."""
    wholes = towers[0].format.wholes
    whole = next((name for name in wholes if text["model_type"] == f"{name}_text"), next(iter(wholes)))
    values = {key: value for key, value in text.items() if key == "dtype" or key.endswith("_token_id")}
    values |= {
        "architectures": [wholes[whole]],
        "model_type": whole,
        "tie_word_embeddings": text["tie_word_embeddings"],
    }
    values["text_config"] = {key: v for key, v in text.items() if key != "architectures"} | {
        "model_type": f"{whole}_text"
    }
    for tower_format, config in ((tower.format, tower.config) for tower in towers):
        values |= {key: getattr(config, field) for key, field in tower_format.outer_keys.items()}
        section = {key: getattr(config, field) for key, field in tower_format.section_keys.items()}
        values[SECTIONS[tower_format.kind]] = section | tower_format.fixed | tower_format.write_section(config)
    return values


def _processor_files(towers: Sequence[TowerCheckpoint]) -> dict[str, dict[str, Any]]:
    """What transformers' processor needs in order to prepare images and sound as we do."""
    files: dict[str, dict[str, Any]] = {PROCESSOR: {}, PREPROCESSOR: {}}
    for tower in towers:
        for settings, own in zip(files.values(), tower.format.write_processor(tower.config), strict=True):
            settings |= own
    return {name: settings for name, settings in files.items() if settings}


def _marker_settings(towers: Sequence[TowerCheckpoint], tokenizer: Tokenizer) -> dict[str, str]:
    """The entries of tokenizer_config.json by which that processor finds its tokens."""
    ids = {
        key: getattr(t.config, field) for t in towers for key, field in t.format.outer_keys.items() if "_id" in field
    }
    more = {key: piece for key, piece in towers[0].format.more_markers.items() if piece in tokenizer.markers.ids}
    return more | {
        key.rpartition("_")[0]: tokenizer.piece(token) for key, token in ids.items() if token < len(tokenizer)
    }
