"""The towers in a Hugging Face folder: reading one, and what a folder needs besides its text model."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...errors import UnsupportedModel
from ...model.towers import HearingConfig, SightConfig
from ...text import Tokenizer
from ..caveats import warn
from ..checkpoint import Checkpoint, Stored
from ..fields import Fields
from ..hf.export import FolderPlan
from ..hf.names import our_name
from ..hf.read import CONFIG, map_safetensors
from ..hf.shards import INDEX, WEIGHTS, complete_sets, read_index
from ..output import OutputTensor
from .tower import Tower, as_rows, checked_tower, kind_of

PROCESSOR, PREPROCESSOR = "processor_config.json", "preprocessor_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
SECTIONS = {"image": "vision_config", "audio": "audio_config"}
# Each field of a sense's config, by its key in config.json, and then by its key in the sense's section of it.
_OUTER_KEYS = {
    "image": {
        "vision_soft_tokens_per_image": "soft_tokens",
        "boi_token_id": "begin_id",
        "image_token_id": "soft_id",
        "eoi_token_id": "end_id",
    },
    "audio": {
        "audio_soft_tokens_per_image": "soft_tokens",
        "boa_token_id": "begin_id",
        "audio_token_id": "soft_id",
        "eoa_token_id": "end_id",
    },
}
_SHARED_KEYS = {"vocab_offset": "first_hard_id", "rms_norm_eps": "norm_eps"}
_SECTION_KEYS = {
    "image": _SHARED_KEYS,
    "audio": _SHARED_KEYS
    | {
        "conf_num_hidden_layers": "layers",
        "conf_num_attention_heads": "heads",
        "input_feat_size": "mel_bins",
        "conf_attention_logit_cap": "logit_cap",
        "conf_reduction_factor": "reduction",
        "conf_residual_weight": "residual_weight",
        "sscp_conv_group_norm_eps": "cumulative_norm_eps",
    },
}
_LEFT_CONTEXT = "conf_attention_context_left"  # which counts the frame itself
_FIXED: dict[str, dict[str, Any]] = {
    "image": {"model_type": "gemma3n_vision", "architecture": "mobilenetv5_300m_enc"},
    "audio": {
        "model_type": "gemma3n_audio",
        "conf_attention_context_right": 0,
        "sscp_conv_stride_size": [[2, 2], [2, 2]],
    },
}
_CONFIGS = {"image": SightConfig, "audio": HearingConfig}


def has_section(folder: Path, kind: str) -> bool:
    return SECTIONS[kind] in Fields.from_json(folder / CONFIG, optional=True)


def own_names(names: Iterable[str], kind: str) -> dict[str, str]:
    """A file's names for the tensors of that sense, mapped to ours."""
    return {name: our_name(name) for name in names if kind_of(our_name(name)) == kind}


def weight_files(files: Sequence[str], index: Path | None, kind: str) -> list[str]:
    """Which of a folder's files may hold the sense. They are not all there if it was downloaded only for its text."""
    if WEIGHTS in files:
        return [WEIGHTS]
    indexed = read_index(index, lambda names: own_names(names, kind)).values() if index else ()
    sets = complete_sets(files)
    is_stale = len(sets) == 1 and set(indexed).isdisjoint(files)
    return sets[0] if is_stale else sorted(set(indexed))


def local_weight_files(folder: Path, kind: str) -> list[Path]:
    files = [path.name for path in folder.iterdir() if path.exists()]
    return [folder / name for name in weight_files(files, folder / INDEX if INDEX in files else None, kind)]


def read_tower(folder: Path, paths: Sequence[Path], kind: str) -> Tower | None:
    """folder: has the settings. paths: safetensors files. None if they hold nothing of that sense."""
    tensors: dict[str, Stored] = {}
    for stored, others in map(map_safetensors, paths):
        if name := next(iter(own_names(others, kind)), None):
            raise UnsupportedModel(f"{folder}: tensor {name} is {others[name]}. Use the plain weights")
        tensors |= {ours: stored[name] for name, ours in own_names(stored, kind).items()}
    return (
        checked_tower(folder, kind, _settings(folder, kind, len(tensors)), tensors, tuple(paths)) if tensors else None
    )


def _settings(folder: Path, kind: str, tensor_count: int) -> dict[str, Any]:
    outer, defaults = Fields.from_json(folder / CONFIG), _CONFIGS[kind]
    section = outer.section(SECTIONS[kind])
    for key, value in _FIXED[kind].items():
        if key in section and section.raw(key) != value:
            raise UnsupportedModel(f"{outer.origin}: the {kind} tower's {key} is {section.raw(key)!r:.60}, not {value}")
    settings = {
        field: fields.get(key, type(getattr(defaults, field)))
        for fields, keys in ((outer, _OUTER_KEYS[kind]), (section, _SECTION_KEYS[kind]))
        for key, field in keys.items()
        if key in fields
    }
    if kind == "audio":
        layers = min(settings.get("layers", HearingConfig.layers), tensor_count)  # a wild number would take for ever
        return settings | {"layers": layers, "history": section.get(_LEFT_CONTEXT, int, HearingConfig.history + 1) - 1}
    nested = Fields.from_json(folder / PROCESSOR, optional=True).section("image_processor")
    size = (nested if "size" in nested else Fields.from_json(folder / PREPROCESSOR, optional=True)).section("size")
    return settings | {"image_size": size.get("height", int, SightConfig.image_size)}


def with_towers(text: FolderPlan, towers: Sequence[Tower], checkpoint: Checkpoint, mix: str | None) -> FolderPlan:
    """The layout of Google's folders."""
    if not towers:
        return text
    last_id = max(tower.config.first_hard_id + tower.config.hard_ids for tower in towers)
    if len(towers) < len(SECTIONS) or last_id != checkpoint.config.vocab_size:
        warn(
            "transformers won't take images or sound with this folder, though gemma3n will. "
            "It needs both towers, and a vocabulary with their tokens"
        )
    tensors = {re.sub(r"^model\.", "model.language_model.", name): tensor for name, tensor in text.tensors.items()}
    for name, stored in (item for tower in towers for item in tower.tensors.items()):
        kind = mix.upper() if mix else "F32" if stored.packing else stored.type
        tensors[f"model.{name}"] = OutputTensor(stored.shape, kind, [as_rows(name, stored)])
    files = dict(text.text_files)
    if checkpoint.tokenizer and _TOKENIZER_CONFIG in files:
        settings = _marker_settings(towers, checkpoint.tokenizer) | json.loads(files[_TOKENIZER_CONFIG])
        files[_TOKENIZER_CONFIG] = (json.dumps(settings, indent=2) + "\n").encode()
    config = _config_json(text.settings[CONFIG], towers)
    return FolderPlan(text.settings | {CONFIG: config} | _processor_files(towers), files, tensors)


def _config_json(text: Mapping[str, Any], towers: Sequence[Tower]) -> dict[str, Any]:
    """text: the config.json that the text model alone would have."""
    shared = {key: value for key, value in text.items() if key == "dtype" or key.endswith("_token_id")}
    values = shared | {"architectures": ["Gemma3nForConditionalGeneration"], "model_type": "gemma3n"}
    values["tie_word_embeddings"] = text["tie_word_embeddings"]
    values["text_config"] = {key: value for key, value in text.items() if key != "architectures"}
    for tower in towers:
        config = tower.config
        values |= {key: getattr(config, field) for key, field in _OUTER_KEYS[tower.kind].items()}
        section = {key: getattr(config, field) for key, field in _SECTION_KEYS[tower.kind].items()} | _FIXED[tower.kind]
        section |= {"hidden_size": config.width, "vocab_size": config.hard_ids}
        if isinstance(config, HearingConfig):
            section |= {_LEFT_CONTEXT: config.history + 1, "conf_conv_kernel_size": config.conv_size}
            section["sscp_conv_channel_size"] = config.channels
        elif isinstance(config, SightConfig) and config.stage_widths != SightConfig.stage_widths:
            section["model_args"] = {"channel_multiplier": config.stage_widths[-1] / SightConfig.stage_widths[-1]}
        values[SECTIONS[tower.kind]] = section
    return values


def _processor_files(towers: Sequence[Tower]) -> dict[str, dict[str, Any]]:
    """What transformers' processor needs in order to prepare images and sound as we do."""
    processor: dict[str, Any] = {"processor_class": "Gemma3nProcessor"}
    preprocessor = processor | {"feature_extractor_type": "Gemma3nAudioFeatureExtractor"}
    preprocessor |= {"image_processor_type": "SiglipImageProcessor", "do_normalize": False, "resample": 2}
    for tower in towers:
        processor[f"{tower.kind}_seq_length"] = tower.config.soft_tokens
        if isinstance(config := tower.config, SightConfig):
            preprocessor["size"] = {"height": config.image_size, "width": config.image_size}
        elif isinstance(config, HearingConfig):
            preprocessor["feature_size"] = config.mel_bins
    return {PROCESSOR: processor, PREPROCESSOR: preprocessor}


def _marker_settings(towers: Sequence[Tower], tokenizer: Tokenizer) -> dict[str, str]:
    """The entries of tokenizer_config.json by which that processor finds its tokens."""
    ids = {key: getattr(t.config, field) for t in towers for key, field in _OUTER_KEYS[t.kind].items() if "_id" in key}
    return {key.removesuffix("_id"): tokenizer.piece(token) for key, token in ids.items() if token < len(tokenizer)}
