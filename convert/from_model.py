"""A model in memory, edits included, as a checkpoint or as a transformers model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import BadCheckpoint, InvalidArgument, MissingExtra
from ..model import Decoder
from ..model.blocks import Steer
from ..model.specs import Purpose
from ..model.weights import LowRank
from .adapters.lora import with_updates
from .architectures import architecture_of
from .checkpoint import DENSE_TYPES, HEAD, TABLE, Checkpoint, Factors, Stored
from .fitting import fit_to_model, skeleton
from .hf.config import config_json, generation_json
from .hf.export import folder_tensors, lossless_type
from .selection import select_all


def snapshot(model: nn.Module, origin: Checkpoint) -> Checkpoint:
    """`origin` with the model's present weights, which are not copied. Its adapters are merged as it is written."""
    if any(isinstance(module, Steer) and module.direction is not None for module in model.modules()):
        raise InvalidArgument("a model file has no place for a control vector. Call set_control_vector(None) first")
    adapters = {path: module for path, module in model.named_modules() if isinstance(module, LowRank)}
    weights = {n: w for n, w in model.state_dict(keep_vars=True).items() if n.rpartition(".")[0] not in adapters}
    tensors = {}
    for name, weight in weights.items():
        owner, _, attribute = name.rpartition(".")
        packing = getattr(model.get_submodule(owner), "packing", None) if attribute == "weight" else None
        is_plain = packing is not None or weight.dtype in DENSE_TYPES.values()
        tensors[name] = Stored(weight.detach() if is_plain else weight.detach().float(), packing)
    if origin.config.tied_head and weights.get(HEAD) is weights.get(TABLE):
        tensors.pop(HEAD, None)
    try:
        config, tensors = fit_to_model(Path("the model"), origin.config, tensors, file_name=str)
    except BadCheckpoint as error:
        raise InvalidArgument(f"{error}. Only weights may differ from those loaded: merge any added modules") from None
    _require_same_structure(model, skeleton(config))
    updates = [(p.partition(".adapters.")[0], Factors(m.a, m.b * m.scale)) for p, m in adapters.items()]
    return with_updates(replace(origin, config=config, tensors=tensors, files=()), updates)


def _require_same_structure(model: nn.Module, loaded: nn.Module) -> None:
    """A file records weights and the config, so it would lose a moved layer or a changed constant."""
    found = dict(model.named_modules(remove_duplicate=False))
    for name, expected in loaded.named_modules():
        constants = {key: value for key, value in vars(expected).items() if type(value) in (int, float)}
        module = found.get(name)
        if type(module) is not type(expected) or any(getattr(module, key) != value for key, value in constants.items()):
            raise InvalidArgument(f"{name or 'the model'} was moved, replaced or changed. Only weights can be saved")


def _transformers(method: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise MissingExtra(f"{method} needs the transformers package: pip install transformers") from None
    return transformers


def as_transformers(model: Decoder, origin: Checkpoint) -> Any:
    _transformers("as_transformers")
    model.config.require_purpose("be one of transformers' causal language models", Purpose.GENERATE)
    if any(spec.memory == "state" for spec in model.config.attention_specs):
        raise InvalidArgument("as_transformers needs keys and values, and transformers' caches hold no recurrent state")
    from .live.model import LiveForCausalLM

    return LiveForCausalLM.of(model, origin)


def to_transformers(checkpoint: Checkpoint, dtype: torch.dtype | None) -> Any:
    transformers = _transformers("to_transformers")
    architecture = architecture_of(checkpoint.config)
    config, tensors = architecture.for_folder(checkpoint.config, select_all(checkpoint.tensors, checkpoint.updates))
    if broken := architecture.transformers_assumes(config):
        raise InvalidArgument(f"transformers cannot hold this model. It assumes {'; '.join(broken)}")
    if not hasattr(transformers, architecture.hf_class):
        raise InvalidArgument(f"transformers {transformers.__version__} has no {architecture.hf_class}")
    kind = next((name for name, each in DENSE_TYPES.items() if each == dtype), None) or lossless_type(tensors)
    state = {}
    for name, tensor in folder_tensors(checkpoint, config, tensors, kind, keep_values=False).items():
        state[name] = torch.empty(tensor.shape, dtype=DENSE_TYPES[kind])
        for block, step in zip(tensor.parts[0].blocks(), tensor.steps(name), strict=True):
            state[name].view(-1, tensor.shape[-1])[block] = step().data
    settings = config_json(checkpoint, config, kind)
    model = getattr(transformers, settings["architectures"][0]).from_pretrained(
        None, config=transformers.AutoConfig.for_model(**settings), state_dict=state, dtype=DENSE_TYPES[kind]
    )
    model.name_or_path = model.config.name_or_path = ""  # it has none, but would pass for a repository named "None"
    model.generation_config = transformers.GenerationConfig(**generation_json(checkpoint))
    return model
