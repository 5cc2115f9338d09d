"""A GGUF model, single or split, as a `Checkpoint`."""

import re
from dataclasses import replace
from pathlib import Path

from ...errors import BadCheckpoint, ModelNotFound, UnsupportedModel
from ...model import Config
from ...text import ChatTemplate
from ..architectures.gemma3 import is_ollama_gemma3, is_ollama_gemma3n, repaired_gemma3
from ..checkpoint import (
    ARCHITECTURES,
    PER_LAYER_TABLE,
    Checkpoint,
    Stored,
    fallback_template,
    fit_to_model,
    sampling_defaults,
    unused_kv,
)
from ..fields import Fields
from ..norm_shift import read_unshifted
from .config import ROPE_FACTORS, matrix_shape, read_config
from .file import GGUFFile
from .names import STACKED, gguf_layout, gguf_name, interleaved_rows, is_interleaved
from .tokenizer import read_tokenizer, suits_llama_cpp

SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_SIDE_FILES = {
    "adapter": "a LoRA adapter",
    "mmproj": "a vision or audio projector",
    "projector": "a vision or audio projector",
    "clip": "a vision or audio projector",
    "imatrix": "an importance matrix",
    "controlvector": "a control vector",
}
SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
PER_LAYER_ROWS = "gemma3n.vocab_size_per_layer_input"  # our own key: it tells real zero rows from padding
_MAX_PADDING_ROWS = 1024


def side_file_kind(fields: Fields) -> str | None:
    """What the file is, unless it is a language model."""
    labels = (fields.get(key, str, "") for key in ("general.type", "general.architecture"))
    return next((_SIDE_FILES[label] for label in labels if label in _SIDE_FILES), None)


def read_gguf(path: Path) -> Checkpoint:
    shards = _open_shards(path)
    path, fields = shards[0].path, shards[0].fields
    if kind := side_file_kind(fields):
        raise BadCheckpoint(f"{path} is {kind}, not a language model. Pass the model that it belongs to")
    architecture = fields.get("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise UnsupportedModel(f"{path} has the architecture {architecture!r}; supported: {', '.join(ARCHITECTURES)}")
    # Ollama keeps the vision and audio towers in the same file.
    towers = ("v.", "a.", "mm.")
    stored = {name: shard.tensor(name) for shard in shards for name in shard.infos if not name.startswith(towers)}
    if needs_repair := is_ollama_gemma3(fields):
        fields = repaired_gemma3(fields, matrix_shape(path, stored, "token_embd.weight")[0])
    config = read_config(path, architecture, fields, stored)
    stored.pop(ROPE_FACTORS, None)
    tensors, file_names = _rename(path, config, stored)
    unused = unused_kv(config, tensors)
    config, tensors = fit_to_model(path, config, tensors, lambda name: file_names.get(name, name))
    tensors |= _half_split_heads(config, tensors)
    if architecture == "gemma3n":
        table, rows = tensors[PER_LAYER_TABLE], fields.get(PER_LAYER_ROWS, int, 0)
        tensors[PER_LAYER_TABLE] = table[:rows] if 0 < rows <= table.shape[0] else _without_padding(table)
        config = replace(config, per_layer_vocab_size=tensors[PER_LAYER_TABLE].shape[0])

    tokenizer = read_tokenizer(path, architecture, fields)
    if source := fields.get("tokenizer.chat_template", str, ""):
        template: ChatTemplate | None = ChatTemplate(source)
    else:
        names = " ".join([path.name, *(fields.get(f"general.{key}", str, "") for key in ("name", "finetune"))])
        # Ollama keeps a template beside the file, and its Gemmas are the tuned ones.
        template = fallback_template(tokenizer, names, known_tuned=needs_repair or is_ollama_gemma3n(fields))
    sampling = sampling_defaults(Fields(fields.values, path, "general.sampling."), SAMPLING_KEYS)
    values = shards[0].encoded_values
    if needs_repair or not suits_llama_cpp(fields, config.vocab_size):  # a conversion then writes it afresh
        values = {key: value for key, value in values.items() if not key.startswith("tokenizer.ggml.")}
    norms = read_unshifted(fields)
    files = tuple(shard.path for shard in shards)
    return Checkpoint(path, "GGUF", config, tensors, tokenizer, template, sampling, unused, norms, values, files=files)


def _open_shards(path: Path) -> list[GGUFFile]:
    given = GGUFFile(path)
    count = given.fields.get("split.count", int, 1)
    if count <= 1:
        return [given]
    name = SHARD_NAME.fullmatch(path.name)
    if not name or int(name[3]) != count:
        raise BadCheckpoint(
            f"{path} is one of {count} shards, which must be named NAME-00001-of-{count:05}.gguf and on"
        )
    shards = []
    for index in range(count):
        sibling = path.with_name(f"{name[1]}-{index + 1:05}-of-{count:05}.gguf")
        if not sibling.exists():
            raise ModelNotFound(f"the shard {sibling} is missing. Download all {count} shards into one folder")
        shards.append(given if sibling == path else GGUFFile(sibling))
        if shards[-1].fields.get("split.no", int) != index:
            raise BadCheckpoint(f"{sibling} says that it is shard {shards[-1].fields.get('split.no', int) + 1}")
    names = [name for shard in shards for name in shard.infos]
    if not len(names) == len(set(names)) == shards[0].fields.get("split.tensors.count", int, len(names)):
        raise BadCheckpoint(f"the shards beside {path} do not belong together. Download them again")
    return shards


def _rename(path: Path, config: Config, stored: dict[str, Stored]) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors under our names, with stacks taken apart, and the file's name for each."""
    # The widest form of the model names every tensor that a file may have.
    layout = gguf_layout(replace(config, shared_kv_layers=0, tied_head=False))
    tensors = {}
    for name, tensor in stored.items():
        if name not in layout:
            tensors[name] = tensor
            continue
        shape, parts = layout[name]
        if name not in STACKED:
            tensors[parts[0]] = tensor
        elif tensor.shape == shape or (1, *tensor.shape) == shape:
            stack = replace(tensor, data=tensor.data.view(len(parts), shape[1], -1))
            tensors |= {part: stack[index] for index, part in enumerate(parts)}
        else:
            raise BadCheckpoint(f"{path}: tensor {name} has shape {list(tensor.shape)}, not {list(shape)}")
    return tensors, {part: gguf_name(part, config.architecture) for _, parts in layout.values() for part in parts}


def _half_split_heads(config: Config, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Whole rows move, still packed."""
    return {
        name: tensor[interleaved_rows(tensor.shape[0], config).argsort()]
        for name, tensor in tensors.items()
        if is_interleaved(name, config)
    }


def _without_padding(table: Stored) -> Stored:
    """llama.cpp's converter pads the per-layer table with zero rows, for ids that should read row 0."""
    rows = table.shape[0]
    for used in range(rows, max(rows - _MAX_PADDING_ROWS, 0), -1):
        if table[used - 1].dequantize().any():
            return table[:used]
    return table
