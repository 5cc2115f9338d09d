"""Checks the names and shapes of a file's tensors against a model or a tower."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from ..errors import BadCheckpoint
from ..kernels.ops.products import row_tiles
from ..model import Backbone, Config
from ..model.base import without_weights
from ..model.weights import Routed
from .architectures import Architecture, architecture_of
from .checkpoint import HEAD, TABLE, Stored, some

Shape = tuple[int, ...]


def skeleton(config: Config) -> Backbone:
    """The model on the meta device, where its weights take no memory."""
    return without_weights(architecture_of(config).model_class, config)


def parameter_shapes(model: nn.Module) -> dict[str, Shape]:
    return {name: tuple(weight.shape) for name, weight in model.named_parameters()}


def tensor_shapes(config: Config) -> Mapping[str, Shape]:
    """Every tensor that the model needs. A tied head is not listed."""
    return _shapes(architecture_of(config), config)


@lru_cache(maxsize=32)  # loading, converting and switching adapters each ask several times
def _shapes(architecture: Architecture, config: Config) -> Mapping[str, Shape]:
    """The architecture is part of the key, since `register` can replace it."""
    model = skeleton(config)
    tensors = dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))
    if config.tied_head:
        tensors.pop(HEAD, None)
    return {name: tuple(architecture.as_stored(tensor).shape) for name, tensor in tensors.items()}


def stacked_shapes(config: Config) -> Mapping[str, Shape]:
    """The experts' matrices as files have them: [experts, rows, columns]. The model has [experts * rows, columns]."""
    return _stacked_shapes(architecture_of(config), config)


@lru_cache(maxsize=32)
def _stacked_shapes(architecture: Architecture, config: Config) -> Mapping[str, Shape]:
    shapes: dict[str, Shape] = {}
    for path, module in skeleton(config).named_modules():
        if isinstance(module, Routed):
            rows, columns = module.shape
            shapes[f"{path}.weight"] = (module.count, rows // module.count, columns)
    return shapes


def check_layer_count(origin: object, layers: int, tensors: int) -> None:
    if not 0 < layers <= tensors:
        raise BadCheckpoint(f"{origin} claims {layers} layers but has {tensors} tensors")


def fit_tensors(
    origin: object,
    tensors: Mapping[str, Stored],
    shapes: Mapping[str, Shape],
    *,
    reshaped: Callable[[str, Stored], Stored],
    owner: str,
    file_name: Callable[[str], str] = str,
) -> dict[str, Stored]:
    """The tensors in the given shapes. Raises if one is missing, is unknown or has another shape.

    reshaped: is tried on a tensor of another shape. It returns the tensor unchanged if it cannot help.
    owner, file_name: what error messages call the model, and each tensor.
    """
    missing = [file_name(name) for name in shapes if name not in tensors]
    if missing:
        raise BadCheckpoint(f"{origin} lacks the tensor {some(missing)}")
    unknown = [file_name(name) for name in tensors if name not in shapes]
    if unknown:
        raise BadCheckpoint(f"{origin} has a tensor that its {owner} has no place for: {some(unknown)}")
    fitted = dict(tensors)
    for name, shape in shapes.items():
        if fitted[name].shape != shape:
            fitted[name] = reshaped(name, fitted[name])
        found = fitted[name].shape
        if found != shape:
            raise BadCheckpoint(f"{origin}: tensor {file_name(name)} has shape {list(found)}, not {list(shape)}")
    return fitted


def fit_to_model(
    origin: Path, config: Config, tensors: dict[str, Stored], file_name: Callable[[str], str]
) -> tuple[Config, dict[str, Stored]]:
    """`fit_tensors` for a text model. It also drops the unused tensors, and decides whether the head is tied."""
    unused = unused_tensors(config, tensors)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
    if HEAD in tensors:
        config = replace(config, tied_head=config.tied_head and _equal(tensors[HEAD], tensors.get(TABLE)))
        if config.tied_head:
            del tensors[HEAD]

    def without_expert_axis(name: str, tensor: Stored) -> Stored:
        if tensor.shape != stacked_shapes(config).get(name):
            return tensor
        return replace(tensor, data=tensor.data.flatten(0, 1))

    shapes = tensor_shapes(config)
    fitted = fit_tensors(
        origin, tensors, shapes, reshaped=without_expert_axis, owner="configuration", file_name=file_name
    )
    return config, fitted


def unused_tensors(config: Config, tensors: dict[str, Stored]) -> dict[str, Stored]:
    return {name: tensor for name, tensor in tensors.items() if architecture_of(config).is_unused(name, config)}


def _equal(a: Stored, b: Stored | None) -> bool:
    """Whether two matrices have the same type and values. They are compared in tiles, to keep memory low."""
    if b is None or a.type != b.type or a.shape != b.shape:
        return False
    if a.data.ndim != 2 or not a.data.numel():
        return False
    for rows in row_tiles(a.data, a.packing):
        if not torch.equal(a.data[rows].cpu(), b.data[rows].cpu()):
            return False
        a.release()
        b.release()
    return True
