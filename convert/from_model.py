"""Turns a loaded model, with its edits, into a checkpoint or into a transformers model."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..errors import BadCheckpoint, InvalidArgument, MissingExtra
from ..kernels.nested import tensors_in
from ..kernels.torch_internals import MEMBER_TABLES
from ..model import Backbone, Config, Decoder
from ..model.blocks import Steer
from ..model.rearranging import per_layer_indices
from ..model.weights import Matrix
from .adapters.lora import with_updates
from .architectures import architecture_of, stored_config
from .checkpoint import DENSE_TYPES, HEAD, TABLE, Checkpoint, Factors, Stored
from .fitting import fit_to_model, skeleton
from .hf.config import config_json, generation_json
from .hf.export import arranged_for_folder, folder_tensors, lossless_type
from .selection import Selection, select_all
from .structure import require_as_built, stored_weights

_PER_LAYER_PROJECTION = "per_layer_model_projection.weight"


def snapshot(model: Backbone, origin: Checkpoint) -> Checkpoint:
    """`origin` with the model's present config and weights, which are not copied. Writing it merges the adapters."""
    if any(isinstance(module, Steer) and module.direction is not None for module in model.modules()):
        raise InvalidArgument("a model file has no place for a control vector. Call set_control_vector(None) first")
    model.require_fitting_layers()
    config = stored_config(model)
    try:
        tensors = _text_weights(model, config)
        if config.tied_head and _is_tied(model):
            del tensors[HEAD]
        rearranged = _per_layer_selections(model, config, tensors)
        tensors |= {name: selection.whole() for name, selection in rearranged.items()}
        config, tensors = fit_to_model(Path("the model"), config, tensors, file_name=str)
    except BadCheckpoint as error:
        raise InvalidArgument(
            f"{error}. Only weights and the config fit in a file, so the config must describe every module and layer"
        ) from None
    as_built = skeleton(config)
    require_as_built(model, as_built)
    _require_no_loose_tensors(as_built)
    unused = {name: tensor for name, tensor in origin.unused.items() if name not in tensors}
    checkpoint = replace(origin, format="memory", config=config, tensors=tensors, unused=unused, files=())
    return with_updates(checkpoint, _adapter_updates(model, rearranged))


def _require_no_loose_tensors(as_built: Backbone) -> None:
    """A model is loaded into a skeleton, where a tensor that its class makes as a plain attribute would stay empty."""
    for path, module in as_built.named_modules():
        for name, value in vars(module).items():
            if any(tensor.is_meta for tensor in tensors_in(value)) and name not in MEMBER_TABLES:
                place = f"{path}.{name}".lstrip(".")
                raise InvalidArgument(f"the model cannot be saved: {place} holds a plain tensor. Use register_buffer")


def _is_tied(model: Backbone) -> bool:
    weights = model.state_dict(keep_vars=True)
    return HEAD in weights and weights[HEAD] is weights.get(TABLE)


def _text_weights(model: Backbone, config: Config) -> dict[str, Stored]:
    """With the buffers that a state leaves out, since a model that is loaded cannot compute them."""
    tensors = stored_weights(model)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        is_packed = name in tensors and tensors[name].packing
        if not buffer.is_floating_point() and not is_packed:
            tensors[name] = Stored(buffer)
        elif name not in tensors and ".adapters." not in name:
            tensors[name] = Stored(buffer.float())
    as_stored = architecture_of(config).as_stored
    return {name: each if each.packing else replace(each, data=as_stored(each.data)) for name, each in tensors.items()}


def _per_layer_selections(model: Backbone, config: Config, tensors: dict[str, Stored]) -> dict[str, Selection]:
    """After layers were rearranged: the tensors with a part for each layer, in the layers' present order."""
    if not config.per_layer_size or _PER_LAYER_PROJECTION not in tensors:
        return {}
    indices = per_layer_indices(model)
    parts = tensors[_PER_LAYER_PROJECTION].shape[0] // config.per_layer_size
    if indices == list(range(parts)):
        return {}
    if not all(0 <= index < parts for index in indices):
        raise InvalidArgument(f"each layer's per_layer_index must be below {parts}, but they are {indices}")
    wholes = select_all({name: each for name, each in tensors.items() if not name.startswith("layers.")}, {})
    selections = {
        name: architecture_of(config).tensor_with_layers(each, config, indices) for name, each in wholes.items()
    }
    return {name: selection for name, selection in selections.items() if selection is not wholes[name]}


def _adapter_updates(model: Backbone, rearranged: dict[str, Selection]) -> Iterator[tuple[str, Factors]]:
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Matrix):
            selection = rearranged.get(f"{path}.weight")
            rows = slice(None) if selection is None or selection.rows is None else selection.rows
            for adapter in module.adapters:
                yield path, Factors(adapter.a, (adapter.b * adapter.scale)[rows])


def _import_transformers(method: str) -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise MissingExtra(f"{method} needs the transformers package: pip install transformers") from None
    return transformers


def as_transformers(model: Backbone, origin: Checkpoint) -> Any:
    _import_transformers("as_transformers")
    model.config.require_causal_lm("be one of transformers' causal language models")
    if any(spec.memory == "state" for spec in model.config.attention_specs):
        raise InvalidArgument("as_transformers needs keys and values, and transformers' caches hold no recurrent state")
    from .transformers_wrapper.model import WrapperForCausalLM

    assert isinstance(model, Decoder)
    return WrapperForCausalLM.of(model, origin)


def to_transformers(checkpoint: Checkpoint, dtype: torch.dtype | None) -> Any:
    transformers = _import_transformers("to_transformers")
    architecture = architecture_of(checkpoint.config)
    tensors = select_all(checkpoint.tensors, checkpoint.updates)
    config, tensors = arranged_for_folder(checkpoint, checkpoint.config, tensors)
    broken = architecture.transformers_assumes(config)
    if broken:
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
    model.name_or_path = model.config.name_or_path = (
        ""  # otherwise it is the text "None", which looks like a repository
    )
    model.generation_config = transformers.GenerationConfig(**generation_json(checkpoint))
    return model
