"""Reads a Hugging Face folder, single or sharded, multimodal or text-only, as a `Checkpoint`."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from ...errors import BadCheckpoint, FileAccessError, ModelNotFound, UnsupportedModel
from ...kernels.memory import MappedFile
from ..architectures import hf_architecture
from ..checkpoint import (
    DENSE_TYPES,
    HEAD,
    Checkpoint,
    Stored,
    fallback_template,
    model_name,
    sampling_defaults,
    special_tokens,
)
from ..default_options import folder_options
from ..diagnose import PICKLE_ADVICE, diagnose
from ..fields import Fields
from ..fitting import fit_to_model, unused_tensors
from ..norm_shift import shifted
from ..pooling_config import stored_pooling_config
from .card import folder_provenance
from .compressed_tensors import INTEGER_TYPES, decompressed
from .config import check_weight_types, read_config
from .names import text_tensor_names
from .sentence_transformers import folder_pooling_config
from .shards import INDEX, WEIGHTS, complete_sets, has_weights, read_index, text_shards
from .tokenizer import read_chat_template, read_tokenizer, side_file_stamps

CONFIG = "config.json"
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_folder(folder: Path) -> Checkpoint:
    outer = Fields.from_json(folder / CONFIG)
    architecture = hf_architecture(outer)
    paths = tuple(_weight_files(folder))
    tensors = _text_tensors(folder, outer, paths)
    config = read_config(outer, len(tensors))
    tensors = architecture.from_folder(tensors, config)
    unused = unused_tensors(config, tensors)
    config, tensors = fit_to_model(folder, config, tensors, file_name=str)
    tensors, norms = shifted(config, tensors)

    settings = Fields.from_json(folder / "tokenizer_config.json", optional=True)
    generation = Fields.from_json(folder / "generation_config.json", optional=True)
    tokenizer = read_tokenizer(folder, architecture, settings, [generation, outer, outer.section("text_config")])
    template = read_chat_template(folder, settings)
    if not template:
        template = fallback_template(tokenizer, architecture.usual_template(config), model_name(folder))
    sampling = sampling_defaults(generation, {key: key for key in _SAMPLING_KEYS})
    if not generation.get("do_sample", bool, True):
        sampling["temperature"] = 0.0
    hf_config = dict(outer.get("text_config", dict, outer.values))
    stored_pooling = stored_pooling_config(Fields(hf_config, outer.origin), architecture.usual_pooling_config)
    checkpoint = Checkpoint(
        path=folder,
        format="Hugging Face",
        config=config,
        tensors=tensors,
        tokenizer=tokenizer,
        chat_template=template,
        sampling=sampling,
        options=folder_options(generation),
        unused=unused,
        unshifted_norms=norms,
        provenance=folder_provenance(folder),
        hf_config=hf_config,
        multimodal="text_config" in outer,
        hf_generation=dict(generation.values),
        files=paths,
        tokenizer_stamps=side_file_stamps(folder),
        suppressed=special_tokens(folder, generation, "suppress_tokens", config.vocab_size),
        pooling_config=folder_pooling_config(folder, outer, config, template, stored_pooling),
    )
    return architecture.completed(checkpoint)


def _weight_files(folder: Path) -> list[Path]:
    files = [path.name for path in folder.iterdir() if path.exists()]
    if WEIGHTS in files:
        return [folder / WEIGHTS]
    if not has_weights(files):
        if any(folder.glob("pytorch_model*.bin")):
            raise UnsupportedModel(f"{folder} has only a pickled PyTorch checkpoint, {PICKLE_ADVICE}")
        raise ModelNotFound(f"{folder} has no weights: {WEIGHTS} is missing")
    index = read_index(folder / INDEX) if INDEX in files else {}
    shards = text_shards(folder, files, index)
    found = {name for shard in shards for name in _tensor_names(folder / shard)}
    if not found.issuperset(index):  # the index is stale, so any shard may hold text tensors
        shards = next((whole for whole in complete_sets(files) if shards[0] in whole), shards)
    return [folder / shard for shard in shards]


def _text_tensors(folder: Path, outer: Fields, paths: tuple[Path, ...]) -> dict[str, Stored]:
    """The text model's tensors, under our names."""
    files = [map_safetensors(path, DENSE_TYPES | INTEGER_TYPES) for path in paths]
    loaded = {name: tensor for tensors, _ in files for name, tensor in tensors.items()}
    others = {name: kind for _, types in files for name, kind in types.items()}
    check_weight_types(outer, {name: tensor.type for name, tensor in loaded.items() if name not in others} | others)
    loaded = decompressed(outer, loaded)
    names = text_tensor_names(loaded, hf_architecture(outer))
    if loaded and set(names.values()) <= {HEAD}:
        example = max(loaded, key=lambda name: "layers." in name)
        raise BadCheckpoint(f"{folder} has no tensors named as in transformers' text model. One of them is {example}")
    their_names = {ours: name for name, ours in names.items()}
    for name, ours in names.items():
        if ours != HEAD and their_names[ours] != name:
            raise BadCheckpoint(f"{folder} holds two models: it has both {name} and {their_names[ours]}")
    return {ours: loaded[name] for ours, name in their_names.items()}


def _tensor_names(path: Path) -> list[str]:
    """The names in a safetensors file. The library checks the header as it reads them."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as checked:  # for torch, it would reserve memory for the whole file
            return checked.keys()
    except SafetensorError as error:
        raise diagnose(path) or BadCheckpoint(f"{path} is truncated or damaged ({error}). Download it again") from None
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error}") from None


def map_safetensors(
    path: Path, mapped_types: Mapping[str, torch.dtype] = DENSE_TYPES
) -> tuple[dict[str, Stored], dict[str, str]]:
    """Maps a safetensors file. Returns its tensors of those types, and the types of all that are not dense."""
    names = _tensor_names(path)
    # We map the file ourselves, so that a conversion can free the pages that it has read.
    file = MappedFile(path)
    start = 8 + int.from_bytes(file.memory[:8], "little")
    header = json.loads(file.memory[8:start])
    tensors = {}
    others = {}
    for name in names:
        first, end = header[name]["data_offsets"]
        kind = header[name]["dtype"]
        if kind in mapped_types:
            values = file.values(start + first, end - first, mapped_types[kind])
            tensors[name] = Stored(values.view(header[name]["shape"]), None, file)
        if kind not in DENSE_TYPES:
            others[name] = kind
    return tensors, others
