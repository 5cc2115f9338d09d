"""A Hugging Face folder, single or sharded, multimodal or text-only, as a `Checkpoint`."""

import json
from collections.abc import Iterable
from pathlib import Path

from ..errors import BadCheckpoint, FileAccessError, ModelNotFound, UnsupportedModel
from .checkpoint import (
    DENSE_TYPES,
    HEAD,
    TABLE,
    Checkpoint,
    Stored,
    fallback_template,
    fit_to_model,
    model_name,
    sampling_defaults,
    unused_kv,
)
from .diagnose import PICKLE_ADVICE, diagnose
from .fields import Fields
from .hf_config import read_architecture, read_config
from .hf_tokenizer import read_chat_template, read_tokenizer, side_file_stamps
from .mapped import MappedFile
from .norm_shift import is_shifted

CONFIG, INDEX, WEIGHTS = "config.json", "model.safetensors.index.json", "model.safetensors"
PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.", "")
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_folder(folder: Path) -> Checkpoint:
    outer = Fields.from_json(folder / CONFIG)
    architecture = read_architecture(outer)
    paths = tuple(_weight_files(folder))
    files = list(map(map_safetensors, paths))
    loaded = {name: tensor for tensors, _ in files for name, tensor in tensors.items()}
    unreadable = {name: kind for _, others in files for name, kind in others.items()}
    names = text_tensor_names([*loaded, *unreadable])
    if name := next(filter(unreadable.__contains__, names), None):
        raise UnsupportedModel(f"{folder}: tensor {name} is {unreadable[name]}; supported: F32, F16, BF16")
    config = read_config(folder / CONFIG, outer, len(names))
    tensors = {ours: loaded[name] for name, ours in names.items()}
    unused = unused_kv(config, tensors)
    config, tensors = fit_to_model(folder, config, tensors, file_name=str)
    norms = {name: tensor.data for name, tensor in tensors.items() if is_shifted(name, config)}
    tensors |= {name: Stored(norm.float() + 1) for name, norm in norms.items()}

    settings = Fields.from_json(folder / "tokenizer_config.json", optional=True)
    generation = Fields.from_json(folder / "generation_config.json", optional=True)
    tokenizer = read_tokenizer(folder, architecture, settings, [generation, outer, outer.section("text_config")])
    template = read_chat_template(folder, settings) or fallback_template(tokenizer, model_name(folder))
    sampling = sampling_defaults(generation, {key: key for key in _SAMPLING_KEYS})
    if not generation.get("do_sample", bool, True):
        sampling["temperature"] = 0.0
    checkpoint = Checkpoint(folder, "Hugging Face", config, tensors, tokenizer, template, sampling, unused, norms)
    checkpoint.hf_config = dict(outer.get("text_config", dict, outer.values))
    checkpoint.multimodal = "text_config" in outer
    checkpoint.hf_generation = dict(generation.values)
    checkpoint.files, checkpoint.tokenizer_stamps = paths, side_file_stamps(folder)
    return checkpoint


def text_tensor_names(names: Iterable[str]) -> dict[str, str]:
    """The file's names for the tensors of the text model, mapped to ours."""
    names = [name for name in names if not name.endswith("rotary_emb.inv_freq")]
    prefix = next((p for p in PREFIXES if any(name.startswith((p + TABLE, p + "layers.")) for name in names)), "")
    ours = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    return ours | {name: HEAD for name in names if name.endswith(HEAD)}


def text_shards(index_path: Path) -> list[str]:
    """The shards that hold the text model. Those with only vision or audio tensors are not needed."""
    weight_map = Fields(Fields.from_json(index_path).get("weight_map", dict), index_path)
    shards = sorted({weight_map.get(name, str) for name in text_tensor_names(weight_map.values)})
    if outside := [shard for shard in shards if Path(shard).name != shard or not shard.endswith(".safetensors")]:
        raise BadCheckpoint(f"{index_path} names {outside[0]!r}, which is not a safetensors file beside it")
    return shards


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / INDEX).exists():
        paths = [folder / shard for shard in text_shards(folder / INDEX)]
        if missing := [path for path in paths if not path.exists()]:
            raise ModelNotFound(f"the shard {missing[0]} is missing. Download every shard into one folder")
        return paths
    if any(folder.glob("model-*.safetensors")):
        raise ModelNotFound(f"{folder} has shards but no {INDEX}. Download it too")
    if any(folder.glob("pytorch_model*.bin")):
        raise UnsupportedModel(f"{folder} has only a pickled PyTorch checkpoint, {PICKLE_ADVICE}")
    raise ModelNotFound(f"{folder} has no weights: {WEIGHTS} is missing")


def map_safetensors(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors that we can read, and the types of the others."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as checked:  # for torch, it would reserve memory for the whole file
            names = checked.keys()
    except SafetensorError as error:
        raise diagnose(path) or BadCheckpoint(f"{path} is truncated or damaged ({error}). Download it again") from None
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error}") from None
    # The library has checked the header. The mapping is our own, so that a conversion can give its pages back.
    file = MappedFile(path)
    start = 8 + int.from_bytes(file.memory[:8], "little")
    header, tensors, others = json.loads(file.memory[8:start]), {}, {}
    for name in names:
        (first, end), kind = header[name]["data_offsets"], header[name]["dtype"]
        if kind in DENSE_TYPES:
            values = file.values(start + first, end - first, DENSE_TYPES[kind])
            tensors[name] = Stored(values.view(header[name]["shape"]), None, file)
        else:
            others[name] = kind
    return tensors, others
