"""Plans the GGUF files of a model: its tensors, their types, its metadata and its shards."""

import dataclasses
import json
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from ...errors import BadCheckpoint, InvalidArgument, MissingExtra
from ...kernels.unpack import SCALED_NVFP4
from ...model import Config
from ..architectures import ONLY_HERE, gguf_format_of
from ..architectures.gguf_keys import ROPE_FACTORS, has_rope_factors
from ..caveats import warn
from ..checkpoint import DENSE_TYPES, Checkpoint, Stored, model_name, sampling_defaults
from ..default_options import GGUF_KEY
from ..fields import Fields
from ..norm_shift import unshifted_metadata
from ..options import WriteOptions
from ..output import OutputFile, OutputTensor, shards
from ..overrides import check_same_tensors
from ..pooling_config import pooling_keys
from ..quantize.encode import has_libgguf, needs_libgguf, uses_importance
from ..quantize.mixes import MIXES, WRITABLE_TYPES, fitted, matrix_type, needs_float32
from ..selection import Selection
from ..structure import describe_lost, lost_settings
from .config import EXTRA_SETTINGS, config_metadata, extra_settings, gguf_layout, prefixed, read_config
from .file import GGUFFile
from .imatrix import ImportanceMatrix
from .overrides import gguf_override
from .provenance import gguf_provenance, provenance_keys
from .read import SAMPLING_KEYS, SUPPRESSED
from .tokenizer import read_tokenizer, tokenizer_metadata
from .write import encoded, gguf_file, header

_VOCABULARY_KEYS = {f"tokenizer.ggml.{key}" for key in ("tokens", "scores", "token_type", "merges")}  # slow to read


def plan_gguf(
    name: str, checkpoint: Checkpoint, config: Config, tensors: dict[str, Selection], options: WriteOptions
) -> list[OutputFile]:
    """`config` and `tensors` are the checkpoint's, or a slice's."""
    config, tensors = gguf_format_of(config).for_gguf(config, tensors)
    imatrix = ImportanceMatrix(options.imatrix, checkpoint.config, config) if options.imatrix else None
    outputs = _typed(_arranged(config, tensors), config, options)
    if imatrix:
        outputs = _weighted(outputs, imatrix, set(checkpoint.unused))
    if options.size is None or options.types_for_size:  # and not for the plan that a size only starts from
        _check_quantizing(outputs)

    metadata = _metadata(checkpoint, config, outputs, options.mix)
    if options.size:
        metadata["general.file_type"] = _file_type(outputs)
    if options.size or (options.is_calibrated and any(tensor.is_quantized_anew for tensor in outputs.values())):
        metadata["quantize.method"] = "GPTQ"
    if imatrix:
        metadata |= imatrix.metadata()
    if all(tensor.type in DENSE_TYPES for tensor in outputs.values()):
        metadata |= unshifted_metadata(checkpoint, tensors)
    metadata |= _missing_settings(checkpoint, config, metadata, outputs)
    unknown = [key for key in options.overrides if key not in metadata and "." not in key]
    metadata |= {key: gguf_override(key, value, metadata.get(key)) for key, value in options.overrides.items()}
    if unknown:
        warn(f"{unknown[0]} is a new key, which no reader knows. The model's own begin with {config.architecture}.")
    if options.overrides:
        config = _overridden(config, metadata, outputs)
    broken = _llama_cpp_assumes(config, metadata)
    if broken:
        metadata["general.architecture"] += ONLY_HERE
        assumed = "; ".join(broken)
        warn(f"llama.cpp won't run this model, so the file is marked as for gemma3n only. It assumes {assumed}")
    return _files(name, {key: encoded(value) for key, value in metadata.items()}, outputs, options.shard_size)


def _arranged(config: Config, tensors: dict[str, Selection]) -> dict[str, OutputTensor]:
    """The tensors that llama.cpp requires, in its names and shapes, and in the source's types."""
    architecture = gguf_format_of(config)
    outputs: dict[str, OutputTensor] = {}
    for name, (shape, sources) in gguf_layout(architecture.with_unused(architecture.padded(config))).items():
        parts = [architecture.tensor_for_gguf(tensors[source], config) for source in sources if source in tensors]
        if parts:
            kinds = {part.stored.type for part in parts}
        else:  # llama.cpp wants K and V in every layer. Missing ones are written as zeros, in the type of layer 0's
            in_first_layer = outputs[f"blk.0.{name.split('.', 2)[2]}"]
            kinds = {part.stored.type for part in in_first_layer.parts}
        outputs[name] = OutputTensor(shape, kinds.pop() if len(kinds) == 1 else "F32", parts)
    outputs |= {name: outputs[original] for name, original in architecture.gguf_copies.items()}
    if has_rope_factors(config):
        factors = Selection(ROPE_FACTORS, Stored(torch.tensor(config.rope_stretch, dtype=torch.float32)))
        outputs[ROPE_FACTORS] = OutputTensor(factors.shape, "F32", [factors])
    return outputs


def _typed(outputs: dict[str, OutputTensor], config: Config, options: WriteOptions) -> dict[str, OutputTensor]:
    """Gives each tensor a type: the one that `tensor_types` chooses, or else the mix's, or else its own."""
    matrices = [name for name, tensor in outputs.items() if not needs_float32(name, tensor.shape, config)]
    kinds = dict.fromkeys(outputs, "F32")
    chosen = options.chosen_types(matrices) | dict(options.types_for_size)
    is_weighted = options.is_calibrated or options.imatrix is not None
    for name in matrices:
        tensor = outputs[name]
        width = tensor.shape[-1]
        mixed = matrix_type(name, width, options.mix, config, is_weighted) if options.mix else None
        kept = tensor.type if tensor.is_copied or tensor.type in WRITABLE_TYPES else "Q8_0"
        if kept == SCALED_NVFP4:
            kept = "F32"  # no other type holds its values
        if kept not in DENSE_TYPES and any(part.update for part in tensor.parts):
            kept = "F16"  # most of an adapter's changes are smaller than a step between quantized values
        kinds[name] = fitted(chosen.get(name) or mixed or kept, width)
    unfit = [name for name in chosen if kinds[name] != chosen[name]]
    if unfit:
        name = unfit[0]
        warn(f"{name} gets {kinds[name]}: its rows of {outputs[name].shape[-1]} are not whole blocks of {chosen[name]}")
    return {name: replace(tensor, type=kinds[name]) for name, tensor in outputs.items()}


def _weighted(outputs: dict[str, OutputTensor], imatrix: ImportanceMatrix, unused: set[str]) -> dict[str, OutputTensor]:
    """Attaches each matrix's importance, which weights its quantization errors."""
    found = {
        name: imatrix.importance(name, tensor.parts[0])
        for name, tensor in outputs.items()
        if uses_importance(tensor.type) and not tensor.is_copied and tensor.parts[0].name not in unused
    }
    if all(importance is None for importance in found.values()):
        raise InvalidArgument(
            "the importance matrix would have no effect: no matrix that it has data for is being quantized below "
            "8 bits. Leave it out, or choose a type such as q4_k_m and a source that does not have that type yet"
        )
    if not has_libgguf():
        raise MissingExtra("quantizing with an importance matrix needs the libgguf package: pip install libgguf")
    missing = [name for name, importance in found.items() if importance is None and name.startswith("blk.")]
    if missing:
        warn(f"the importance matrix has no data for {len(missing)} of the layers' matrices, such as {missing[0]}")
    return {name: replace(t, importance=found.get(name)) for name, t in outputs.items()}


def _check_quantizing(outputs: dict[str, OutputTensor]) -> None:
    quantized = [tensor for tensor in outputs.values() if tensor.is_quantized_anew]
    libgguf_types = {tensor.type for tensor in quantized if needs_libgguf(tensor.type)}
    if libgguf_types and not has_libgguf():
        raise InvalidArgument(
            f"quantizing to {min(libgguf_types)} needs the libgguf package. Install it, or choose q8_0"
        )
    requantized = sum(tensor.parts[0].stored.packing is not None for tensor in quantized)
    if requantized:
        warn(
            f"{requantized} quantized tensors are quantized again, which adds error. Start from bf16 weights if you can"
        )


def _metadata(
    checkpoint: Checkpoint, config: Config, outputs: dict[str, OutputTensor], mix: str | None
) -> dict[str, Any]:
    carried = _carried_keys(checkpoint, config, outputs, mix)
    metadata = config_metadata(config) | {
        f"{config.architecture}.vocab_size": config.vocab_size,
        "general.type": "model",
        "general.name": model_name(checkpoint.path).removesuffix(".gguf"),
        "general.file_type": MIXES[mix][1] if mix else _file_type(outputs),
        "general.quantization_version": 2,
    }
    metadata |= prefixed(config, gguf_format_of(config).padding_keys(config))
    for key, option in SAMPLING_KEYS.items():
        value = checkpoint.sampling.get(option)
        if value is not None:
            metadata[f"general.sampling.{key}"] = np.int32(value) if option == "top_k" else float(value)
    if checkpoint.options:
        metadata[GGUF_KEY] = json.dumps(checkpoint.options)
    if "tokenizer.ggml.tokens" not in carried:
        metadata |= tokenizer_metadata(checkpoint.path, checkpoint.tokenizer, config)
    metadata |= {key: value for key, value in carried.items() if key != "general.architecture"}
    # A GGUF's own keys stay as they are, unless more is known than they say.
    own = gguf_provenance(_as_read({key: value for key, value in carried.items() if key.startswith("general.")}, ""))
    if own != checkpoint.provenance:
        metadata |= provenance_keys(checkpoint.provenance)
    if checkpoint.suppressed:
        metadata[SUPPRESSED] = checkpoint.suppressed
    metadata |= prefixed(config, pooling_keys(checkpoint))
    if checkpoint.chat_template:
        metadata["tokenizer.chat_template"] = checkpoint.chat_template.source
    return metadata


def _carried_keys(
    checkpoint: Checkpoint, config: Config, outputs: dict[str, OutputTensor], mix: str | None
) -> dict[str, bytes]:
    """The metadata of a GGUF source that is still true of the result."""
    stale = ["split.", "general.alignment", EXTRA_SETTINGS, f"{config.architecture}."]
    if mix is not None:
        stale.append("general.file_type")
    if not all(tensor.is_copied for tensor in outputs.values()):
        stale.append("quantize.")
    if config != checkpoint.config:
        stale += ["general.size_label", "general.parameter_count"]
    return {key: value for key, value in checkpoint.gguf_values.items() if not key.startswith(tuple(stale))}


def _file_type(outputs: dict[str, OutputTensor]) -> int:
    """llama.cpp's number for the first mix whose main type holds the most weights."""
    weights: Counter[str] = Counter()
    for tensor in outputs.values():
        weights[tensor.type] += math.prod(tensor.shape)
    numbers = [number for kind, _ in weights.most_common() for main_type, number in MIXES.values() if main_type == kind]
    return numbers[0]


def _missing_settings(
    checkpoint: Checkpoint, config: Config, metadata: dict[str, Any], outputs: dict[str, OutputTensor]
) -> dict[str, str]:
    """Reads the planned file back, and returns keys of our own for what the architecture's keys leave out."""
    architecture = gguf_format_of(config)
    without_vocabulary = {key: value for key, value in metadata.items() if key not in _VOCABULARY_KEYS}

    def lost_with(more: dict[str, str]) -> list[str]:
        found = read_config(architecture, _as_read(without_vocabulary | more, "the file"), _stand_ins(outputs))
        found = architecture.completed(replace(checkpoint, config=found)).config
        return lost_settings(architecture.padded(config), found)

    try:
        lost = lost_with({})
    except BadCheckpoint:  # its keys alone describe no valid model
        lost = [field.name for field in dataclasses.fields(config) if field.name != "tied_head"]
    extra = extra_settings(architecture.padded(config), lost)
    still_lost = lost_with(extra) if lost else []
    if still_lost:
        raise InvalidArgument(
            f"a GGUF of {config.architecture} has no place for {describe_lost(config, still_lost)}. "
            "Build the model without that, or keep its state_dict with torch.save"
        )
    return extra


def _llama_cpp_assumes(config: Config, metadata: dict[str, Any]) -> list[str]:
    broken = gguf_format_of(config).llama_cpp_assumes(config)
    extra = [key.removeprefix(EXTRA_SETTINGS) for key in metadata if key.startswith(EXTRA_SETTINGS)]
    return broken + [f"the usual {name}" for name in extra]


def _as_read(metadata: dict[str, Any], origin: object) -> Fields:
    """The metadata after it has been written and read."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (Path(folder) / "header").write_bytes(header(metadata, {}))
        return Fields(GGUFFile(Path(folder) / "header").fields.values, origin)


def _stand_ins(outputs: dict[str, OutputTensor]) -> dict[str, Stored]:
    """Stand-ins for the tensors, from which a config is read. Only RoPE's factors have values."""
    shapes = {name: Stored(torch.empty(tensor.shape, device="meta")) for name, tensor in outputs.items()}
    if ROPE_FACTORS in outputs:
        shapes[ROPE_FACTORS] = outputs[ROPE_FACTORS].parts[0].stored
    return shapes


def _overridden(config: Config, metadata: dict[str, Any], outputs: dict[str, OutputTensor]) -> Config:
    """The config that a reader will find after the overrides. Raises if the file would not load."""
    origin = Path("the overridden metadata")
    architecture = gguf_format_of(config)
    fields = _as_read(metadata, origin)
    try:
        found = read_config(architecture, fields, _stand_ins(outputs))
        tokenizer = read_tokenizer(origin, architecture, fields)
        sampling = sampling_defaults(Fields(fields.values, origin, "general.sampling."), SAMPLING_KEYS)
    except BadCheckpoint as error:
        raise InvalidArgument(str(error)) from None
    for option, value in sampling.items():
        limit = 1 if option.endswith("_p") else 1e9
        if not 0 <= value <= limit or (option == "repetition_penalty" and value == 0):
            raise InvalidArgument(f"{origin} gives {option} the impossible value {value}")
    sizes = {fields.raw(f"{config.architecture}.vocab_size"), len(tokenizer) if tokenizer else config.vocab_size}
    if sizes != {config.vocab_size}:
        raise InvalidArgument(f"{origin} must keep a vocabulary of {config.vocab_size}, as the tensors have")
    found = replace(found, tied_head=config.tied_head)
    check_same_tensors(architecture.padded(config), found)
    return found


def _files(
    name: str, metadata: dict[str, Any], outputs: dict[str, OutputTensor], limit: int | None
) -> list[OutputFile]:
    groups = shards(outputs, limit, reserved=len(header(metadata, {})))
    if len(groups) == 1:
        return [gguf_file(name, metadata, outputs)]
    files = []
    for index, group in enumerate(groups):
        split = {
            "split.no": np.uint16(index),
            "split.count": np.uint16(len(groups)),
            "split.tensors.count": np.int32(len(outputs)),
        }
        shard = f"{Path(name).stem}-{index + 1:05}-of-{len(groups):05}.gguf"
        shard_metadata = metadata | split if index == 0 else split
        files.append(gguf_file(shard, shard_metadata, group))
    return files
