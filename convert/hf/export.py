"""Plans the Hugging Face folder of a model, as `save_pretrained` lays it out."""

import json
import math
import struct
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...errors import BadCheckpoint, InvalidArgument
from ...files.reading import read_bytes, read_text
from ...model import Config
from ...text.backends.interchange import tokenizer_files
from ..architectures import ONLY_HERE, hf_format_of
from ..caveats import warn
from ..checkpoint import DENSE_TYPES, Checkpoint, Stored, checked_token
from ..diagnose import refuse_unread_tokenizer
from ..fields import Fields
from ..fitting import stacked_shapes
from ..norm_shift import unshifted
from ..options import WriteOptions
from ..output import OutputFile, OutputTensor, shards
from ..overrides import check_same_tensors, json_override
from ..quantize.mixes import needs_float32
from ..selection import Selection
from ..structure import describe_lost, is_same, lost_settings
from .config import config_json, generation_json, read_config
from .read import CONFIG
from .sentence_transformers import pooling_files
from .shards import INDEX, WEIGHTS
from .tokenizer import TEMPLATE_FILE, TOKENIZER_FILES, side_file_stamps


class FolderPlan(NamedTuple):
    settings: dict[str, dict[str, Any]]  # JSON files, by name. config.json comes first
    text_files: dict[str, bytes]
    tensors: dict[str, OutputTensor]
    unmet: list[str]  # what transformers assumes and the model does not satisfy


def plan_folder(
    checkpoint: Checkpoint, config: Config, tensors: dict[str, Selection], options: WriteOptions
) -> FolderPlan:
    """The plan of a text-only folder. `config` and `tensors` are the checkpoint's, or a slice's."""
    config, tensors = arranged_for_folder(checkpoint, config, tensors)
    kind = options.mix.upper() if options.mix else lossless_type(tensors)
    outputs = folder_tensors(checkpoint, config, tensors, kind, keep_values=options.mix is None)
    chosen = options.chosen_types([name for name, tensor in outputs.items() if len(tensor.shape) > 1])
    outputs |= {name: replace(outputs[name], type=kind) for name, kind in chosen.items()}

    settings = config_json(checkpoint, config, kind)
    settings |= {key: json_override(key, value, settings.get(key)) for key, value in options.overrides.items()}
    if options.overrides:
        config = _overridden(config, settings, len(outputs))
    files = {CONFIG: settings, "generation_config.json": generation_json(checkpoint)}
    unmet = hf_format_of(config).transformers_assumes(config)
    return FolderPlan(files, text_files(checkpoint, config) | pooling_files(checkpoint, config), outputs, unmet)


def arranged_for_folder(
    checkpoint: Checkpoint, config: Config, tensors: dict[str, Selection]
) -> tuple[Config, dict[str, Selection]]:
    """The same model as a folder holds it. Refuses one whose config.json would be read as another model's."""
    architecture = hf_format_of(config)
    advice = "Write a GGUF instead, by ending the destination in .gguf"
    config, tensors = architecture.for_folder(config, tensors)
    try:
        settings = Fields(config_json(checkpoint, config, "F32"), f"its {CONFIG}")
        found = read_config(settings, len(tensors))
    except BadCheckpoint as error:
        raise InvalidArgument(f"a folder cannot hold this model: {error}. {advice}") from None
    found = architecture.completed(replace(checkpoint, config=found)).config
    if architecture.query_weights and not is_same(config.attention_scale, found.attention_scale):
        tensors = _with_scaled(tensors, architecture.query_weights, config.attention_scale / found.attention_scale)
        config = replace(config, attention_scale=found.attention_scale)
    lost = lost_settings(config, found)
    if lost:
        raise InvalidArgument(
            f"the {CONFIG} of {config.architecture} has no place for {describe_lost(config, lost)}. {advice}"
        )
    return config, tensors


def _with_scaled(tensors: dict[str, Selection], endings: tuple[str, ...], factor: float) -> dict[str, Selection]:
    scaled = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(endings):
            values = tensor.read(slice(None)).dequantize().reshape(tensor.shape)
            scaled[name] = Selection(tensor.name, Stored(values * factor))
    return scaled


def closed_to_transformers(plan: FolderPlan) -> FolderPlan:
    """The plan with a model type that transformers does not know, so that it refuses the folder."""
    settings = plan.settings[CONFIG]
    marked = settings | {"model_type": settings["model_type"] + ONLY_HERE}
    return plan._replace(settings=plan.settings | {CONFIG: marked})


def folder_files(plan: FolderPlan, shard_size: int | None) -> list[OutputFile]:
    files = [_json_file(name, values) for name, values in plan.settings.items()]
    files += [OutputFile(name, data) for name, data in plan.text_files.items()]
    return files + _weight_files(plan.tensors, shard_size)


def text_files(checkpoint: Checkpoint, config: Config) -> dict[str, bytes]:
    """The tokenizer and the chat template, by file name."""
    files = _tokenizer_files(checkpoint, config)
    if checkpoint.chat_template and checkpoint.chat_template.source != _default_among_named_templates(files):
        return files | {TEMPLATE_FILE: checkpoint.chat_template.source.encode(errors="replace")}
    return files


def lossless_type(tensors: dict[str, Selection]) -> str:
    """The type of most weights. For a quantized model it is F32, because no other holds the values exactly."""
    weights: Counter[str] = Counter()
    for tensor in tensors.values():
        weights[tensor.stored.type] += math.prod(tensor.shape)
    return weights.most_common(1)[0][0] if set(weights) <= set(DENSE_TYPES) else "F32"


def folder_tensors(
    checkpoint: Checkpoint, config: Config, tensors: dict[str, Selection], kind: str, keep_values: bool
) -> dict[str, OutputTensor]:
    """The tensors under transformers' names, as `kind`. With `keep_values`, no value is rounded."""
    outputs = {}
    architecture = hf_format_of(config)
    stacked = stacked_shapes(config)
    for name, tensor in tensors.items():
        if architecture.is_shifted(name):
            tensor = replace(tensor, stored=unshifted(tensor, checkpoint))
        keeps_type = keep_values and kind != "F32" and not _narrows_exactly(tensor, kind, config)
        own = tensor.stored.type if keeps_type else kind
        outputs[architecture.hf_name(name, config)] = OutputTensor(stacked.get(name, tensor.shape), own, [tensor])
    return outputs


def _narrows_exactly(tensor: Selection, kind: str, config: Config) -> bool:
    """Whether this is a small tensor that GGUF or loading widened to float32, and `kind` holds it exactly."""
    data = tensor.stored.data
    is_widened = needs_float32(tensor.name, tensor.shape, config)
    return is_widened and torch.equal(data.to(DENSE_TYPES[kind]).float(), data.float())


def _overridden(config: Config, settings: dict[str, Any], tensor_count: int) -> Config:
    """The config that a reader will find after the overrides. Raises if the folder would not load."""
    origin = Path(f"the overridden {CONFIG}")
    try:
        fields = Fields(settings, origin)
        found = read_config(fields, tensor_count)
        check_same_tensors(config, found)
        for role in ("bos", "eos", "pad"):
            for token in fields.items(f"{role}_token_id", int, []):
                checked_token(origin, token, config.vocab_size)
    except BadCheckpoint as error:
        raise InvalidArgument(str(error)) from None
    return found


def _tokenizer_files(checkpoint: Checkpoint, config: Config) -> dict[str, bytes]:
    """A folder's own files are copied, because they can say more than we read."""
    if checkpoint.tokenizer is None:
        refuse_unread_tokenizer(checkpoint.path)
        warn(f"{checkpoint.path} has no tokenizer, so the result has none")
        return {}
    stamps = checkpoint.tokenizer_stamps
    if stamps.keys() & set(TOKENIZER_FILES) and stamps == side_file_stamps(checkpoint.path):
        return {name: _portable(checkpoint.path / name) for name in stamps}
    return tokenizer_files(checkpoint.tokenizer, config.context_length)


def _default_among_named_templates(files: dict[str, bytes]) -> str | None:
    """The default template, if tokenizer_config.json lists several. A chat_template.jinja would hide the others."""
    named = json.loads(files.get("tokenizer_config.json", b"{}")).get("chat_template")
    entries = [entry for entry in named if isinstance(entry, dict)] if isinstance(named, list) else []
    return next((entry.get("template") for entry in entries if entry.get("name") == "default"), None)


def _portable(path: Path) -> bytes:
    """The file, with JSON re-encoded as plain UTF-8, because we read encodings that transformers does not."""
    return read_text(path).encode() if path.suffix == ".json" else read_bytes(path)


def _json_file(name: str, values: dict[str, Any]) -> OutputFile:
    return OutputFile(name, (json.dumps(values, indent=2, sort_keys=True) + "\n").encode())


def _weight_files(outputs: dict[str, OutputTensor], limit: int | None) -> list[OutputFile]:
    groups = shards(outputs, limit)
    if len(groups) == 1:
        return [_safetensors_file(WEIGHTS, outputs)]
    files = [
        _safetensors_file(f"model-{number:05}-of-{len(groups):05}.safetensors", group)
        for number, group in enumerate(groups, 1)
    ]
    index = {
        "metadata": {"total_size": sum(tensor.size for tensor in outputs.values())},
        "weight_map": {name: file.name for file in files for name in file.tensors},
    }
    return [*files, _json_file(INDEX, index)]


def _safetensors_file(name: str, tensors: dict[str, OutputTensor]) -> OutputFile:
    """The safetensors package can write only tensors that are whole in memory."""
    tensors = dict(sorted(tensors.items(), key=lambda item: item[1].type != "F32"))  # widest first, for alignment
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, tensor in tensors.items():
        entries[key] = {"dtype": tensor.type, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.size]}
        offset += tensor.size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return OutputFile(name, struct.pack("<Q", len(text)) + text, tensors)
