"""Reads a GGUF model, in one file or in shards, as a `Checkpoint`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import BadCheckpoint, ModelNotFound
from ...model import Config
from ...text import ChatTemplate, Tokenizer
from ..architectures import gguf_architecture, gguf_format_of
from ..architectures.gguf_keys import ROPE_FACTORS
from ..checkpoint import Checkpoint, Stored, fallback_template, sampling_defaults, special_tokens
from ..default_options import gguf_options
from ..fields import Fields
from ..fitting import fit_to_model, unused_tensors
from ..norm_shift import read_unshifted
from ..pooling_config import gguf_pooling_config
from .config import own_keys, read_config, widest_layout
from .file import GGUFFile
from .provenance import gguf_provenance
from .tensor_scales import with_scales_applied
from .tokenizer import read_tokenizer, suits_llama_cpp

SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_FUSED_QKV = re.compile(r"(?P<layer>blk\.\d+\.)attn_qkv\.(?P<role>weight|bias)")
_SIDE_FILES = {
    "adapter": "a LoRA adapter",
    "mmproj": "a vision or audio projector",
    "projector": "a vision or audio projector",
    "clip": "a vision or audio projector",
    "imatrix": "an importance matrix",
    "controlvector": "a control vector",
}
TOWER_PREFIXES = ("v.", "a.", "mm.")  # Ollama keeps the towers in the same file
SUPPRESSED = "tokenizer.ggml.suppress_tokens"
SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def side_file_kind(fields: Fields) -> str | None:
    """What the file is, unless it is a language model."""
    labels = (fields.get(key, str, "") for key in ("general.type", "general.architecture"))
    return next((_SIDE_FILES[label] for label in labels if label in _SIDE_FILES), None)


def read_gguf(path: Path, other_shards: Sequence[Path] = ()) -> Checkpoint:
    """other_shards: for a split model whose files are not named as shards, such as Ollama's blobs."""
    shards = _open_shards(path, other_shards)
    path = shards[0].path
    fields = shards[0].fields
    kind = side_file_kind(fields)
    if kind:
        raise BadCheckpoint(f"{path} is {kind}, not a language model. Pass the model that it belongs to")
    architecture = gguf_architecture(fields)
    stored = {
        name: shard.tensor(name) for shard in shards for name in shard.infos if not name.startswith(TOWER_PREFIXES)
    }
    stored = with_scales_applied(path, architecture, stored)
    stored = architecture.from_gguf(_with_qkv_apart(path, stored), own_keys(architecture, fields))
    repaired = architecture.repaired(fields, stored)
    if repaired:
        fields = repaired
    config = read_config(architecture, fields, stored)
    stored.pop(ROPE_FACTORS, None)
    tensors, file_names = _rename(path, config, stored)
    unused = unused_tensors(config, tensors)
    config, tensors = fit_to_model(path, config, tensors, lambda name: file_names.get(name, name))
    config, tensors = architecture.unpadded(config, _in_our_row_order(config, tensors), own_keys(architecture, fields))

    tokenizer = read_tokenizer(path, architecture, fields)
    values = shards[0].encoded_values
    template = _chat_template(path, fields, config, tokenizer)
    sampling = sampling_defaults(Fields(fields.values, path, "general.sampling."), SAMPLING_KEYS)
    if repaired or not suits_llama_cpp(fields, config.vocab_size):  # a conversion must then write the tokenizer anew
        values = {key: value for key, value in values.items() if not key.startswith("tokenizer.ggml.")}
    checkpoint = Checkpoint(
        path=path,
        format="GGUF",
        config=config,
        tensors=tensors,
        tokenizer=tokenizer,
        chat_template=template,
        sampling=sampling,
        options=gguf_options(fields),
        unused=unused,
        unshifted_norms=read_unshifted(config, fields),
        gguf_values=values,
        provenance=gguf_provenance(fields),
        files=tuple(shard.path for shard in shards),
        suppressed=special_tokens(path, fields, SUPPRESSED, config.vocab_size),
        pooling_config=gguf_pooling_config(own_keys(architecture, fields), architecture.usual_pooling_config),
    )
    return architecture.completed(checkpoint)


def _chat_template(path: Path, fields: Fields, config: Config, tokenizer: Tokenizer | None) -> ChatTemplate | None:
    source = fields.get("tokenizer.chat_template", str, "")
    if source:
        return ChatTemplate(source)
    architecture = gguf_format_of(config)
    names = " ".join([path.name, fields.get("general.name", str, ""), fields.get("general.finetune", str, "")])
    return fallback_template(tokenizer, architecture.usual_template(config), names, architecture.is_known_tuned(fields))


def _open_shards(path: Path, others: Sequence[Path]) -> list[GGUFFile]:
    given = GGUFFile(path)
    count = given.fields.get("split.count", int, 1)
    if count <= 1 and not others:
        return [given]
    paths = [path, *others] if others else _shard_paths(path, count)
    shards = [given if each == path else GGUFFile(each) for each in paths]
    for index, shard in enumerate(shards):
        number = shard.fields.get("split.no", int)
        if number != index:
            raise BadCheckpoint(f"{shard.path} says that it is shard {number + 1}")
    names = [name for shard in shards for name in shard.infos]
    has_duplicates = len(set(names)) != len(names)
    if has_duplicates or len(names) != shards[0].fields.get("split.tensors.count", int, len(names)):
        raise BadCheckpoint(f"the shards beside {path} do not belong together. Download them again")
    return shards


def _shard_paths(path: Path, count: int) -> list[Path]:
    name = SHARD_NAME.fullmatch(path.name)
    if not name or int(name[3]) != count:
        raise BadCheckpoint(
            f"{path} is one of {count} shards, which must be named NAME-00001-of-{count:05}.gguf and on"
        )
    paths = [path.with_name(f"{name[1]}-{index + 1:05}-of-{count:05}.gguf") for index in range(count)]
    for sibling in paths:
        if not sibling.exists():
            raise ModelNotFound(f"the shard {sibling} is missing. Download all {count} shards into one folder")
    return paths


def _with_qkv_apart(path: Path, stored: dict[str, Stored]) -> dict[str, Stored]:
    """llama.cpp's --fuse-qkv writes the rows of Q, K and V as one tensor. Whole rows are taken apart, still packed.

    No metadata tells of it. Q has a row for each column of the output projection, and K and V share the other rows.
    """
    tensors = {}
    for name, tensor in stored.items():
        fused = _FUSED_QKV.fullmatch(name)
        output = stored.get(f"{fused['layer']}attn_output.weight") if fused else None
        if fused is None or output is None:
            tensors[name] = tensor
            continue
        rows = tensor.shape[0]
        q_rows = output.shape[-1]
        if rows <= q_rows or (rows - q_rows) % 2:
            raise BadCheckpoint(f"{path}: the {rows} rows of {name} are not {q_rows} of Q and as many of K as of V")
        v_start = q_rows + (rows - q_rows) // 2
        for letter, part in (("q", tensor[:q_rows]), ("k", tensor[q_rows:v_start]), ("v", tensor[v_start:])):
            part_name = f"{fused['layer']}attn_{letter}.{fused['role']}"
            if part_name in stored:
                raise BadCheckpoint(f"{path} has both {name} and {part_name}")
            tensors[part_name] = part
    return tensors


def _rename(path: Path, config: Config, stored: dict[str, Stored]) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors under our names, with stacks taken apart, and the file's name for each."""
    layout = widest_layout(config)
    stacks = gguf_format_of(config).gguf_stacks
    tensors = {}
    for name, tensor in stored.items():
        if name not in layout:
            tensors[name] = tensor
            continue
        shape, parts = layout[name]
        if name not in stacks:
            tensors[parts[0]] = tensor
        elif tensor.shape == shape or (1, *tensor.shape) == shape:
            stack = replace(tensor, data=tensor.data.view(len(parts), shape[1], -1))
            tensors |= {part: stack[index] for index, part in enumerate(parts)}
        else:
            raise BadCheckpoint(f"{path}: tensor {name} has shape {list(tensor.shape)}, not {list(shape)}")
    return tensors, {part: name for name, (_, parts) in layout.items() for part in parts}


def _in_our_row_order(config: Config, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Undoes `gguf_row_order`. Whole rows move, so quantized ones stay packed."""
    architecture = gguf_format_of(config)
    reordered = {}
    for name, tensor in tensors.items():
        order = architecture.gguf_row_order(name, tensor.shape[0], config)
        reordered[name] = tensor if order is None else tensor[order.argsort()]
    return reordered
