"""Reads and writes config.json, and writes generation_config.json."""

from dataclasses import asdict
from typing import Any

from ...errors import UnsupportedModel
from ...model import Config
from ..architectures import ONLY_HERE, hf_architecture, hf_format_of
from ..architectures.hf_keys import short
from ..checkpoint import DENSE_TYPES, Checkpoint
from ..default_options import FOLDER_KEY
from ..fields import Fields
from ..fitting import check_layer_count
from ..pooling_config import OWN_KEY, has_pooling_config
from .compressed_tensors import replaced_names
from .names import text_tensor_names

# Prefixes of the source's keys that are not copied. They repeat what is written here, or describe the source's files.
_SUPERSEDED = (
    "rope_",
    "sliding_window_pattern",
    "torch_dtype",
    "transformers",
    "auto_map",
    "quantization",
    "_",
    "gemma3n_only_",
)


def read_config(outer: Fields, tensor_count: int) -> Config:
    """`outer` is the whole of config.json, of which the text model may be a part."""
    architecture = hf_architecture(outer)
    outer = outer.updated({"model_type": outer.get("model_type", str).removesuffix(ONLY_HERE)})
    beside = {key: outer.raw(key) for key in architecture.hf_outer_keys if key in outer}
    settings = Fields(architecture.hf_defaults | beside, outer.origin)
    settings = settings.updated(outer.get("text_config", dict, outer.values))
    check_layer_count(outer.origin, settings.get(architecture.hf_layers_key, int), tensor_count)
    return architecture.make_config(outer.origin, architecture.read_hf_config(settings))


def claims_quantization(outer: Fields) -> bool:
    return "quantization_config" in outer or "quantization" in outer


def check_weight_types(outer: Fields, types: dict[str, str]) -> None:
    """Refuses tensors that cannot be read. Their types decide: a dequantized model often keeps its old config."""
    readable = replaced_names(outer, types)
    for name in text_tensor_names(types, hf_architecture(outer)):
        if types[name] in DENSE_TYPES or name in readable:
            continue
        if claims_quantization(outer):
            raise UnsupportedModel(f"{outer.origin} is quantized by another library. Use the plain weights, or a GGUF")
        raise UnsupportedModel(f"{outer.origin}: tensor {name} is {types[name]}; supported: {', '.join(DENSE_TYPES)}")


def config_json(checkpoint: Checkpoint, config: Config, kind: str) -> dict[str, Any]:
    architecture = hf_format_of(config)
    values = {key: value for key, value in checkpoint.hf_config.items() if not key.startswith(_SUPERSEDED)}
    values |= {key: token for key, token in _token_ids(checkpoint).items() if values.get(key) is None}
    values |= {
        "architectures": [architecture.hf_class],
        "model_type": architecture.hf_model_types[0],
        "dtype": str(DENSE_TYPES[kind]).removeprefix("torch."),
    }
    if has_pooling_config(checkpoint):
        values[OWN_KEY] = asdict(checkpoint.pooling_config)
    return architecture.hf_document(values | architecture.write_hf_config(config), config)


def generation_json(checkpoint: Checkpoint) -> dict[str, Any]:
    """A source folder's generation_config.json, or else one made from the checkpoint's sampling defaults."""
    values = _token_ids(checkpoint)
    if checkpoint.hf_generation:
        return values | {key: each for key, each in checkpoint.hf_generation.items() if not key.startswith(_SUPERSEDED)}
    sampling = dict(hf_format_of(checkpoint.config).hf_sampling)
    for key, value in checkpoint.sampling.items():
        sampling[key] = value if key == "top_k" else short(value)
    if "repetition_penalty" in sampling:  # it applies to greedy decoding too
        values["repetition_penalty"] = sampling.pop("repetition_penalty")
    if sampling.get("temperature") == 0:
        values["do_sample"] = False  # transformers rejects sampling options beside this
    elif sampling:
        values |= sampling
        values["do_sample"] = True
    if checkpoint.suppressed:
        values["suppress_tokens"] = checkpoint.suppressed
    if checkpoint.options:
        values[FOLDER_KEY] = checkpoint.options
    return values


def _token_ids(checkpoint: Checkpoint) -> dict[str, Any]:
    tokenizer = checkpoint.tokenizer
    if tokenizer is None:
        return {}
    stops = sorted(tokenizer.stop_ids, key=lambda token: (token != tokenizer.eos_id, token))  # EOS first
    ids = {"bos": tokenizer.bos_id, "eos": stops if len(stops) > 1 else tokenizer.eos_id, "pad": tokenizer.pad_id}
    return {f"{role}_token_id": token for role, token in ids.items() if token is not None}
