"""The tensors that a config calls for, and checking a file's against them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch

from ..errors import BadCheckpoint
from ..kernels.ops.products import row_tiles
from ..model import Backbone, Config
from ..model.weights import Routed
from .architectures import Architecture, architecture_of
from .checkpoint import HEAD, TABLE, Stored, some


def skeleton(config: Config) -> Backbone:
    """The model without memory for its weights."""
    with torch.device("meta"):
        return architecture_of(config).model_class(config)


def tensor_shapes(config: Config) -> Mapping[str, tuple[int, ...]]:
    """Every tensor that the model needs. A tied head is not listed."""
    return _shapes(architecture_of(config), config)


@lru_cache(maxsize=32)  # loading, converting and switching adapters each ask several times
def _shapes(architecture: Architecture, config: Config) -> Mapping[str, tuple[int, ...]]:
    """The architecture is part of the key, since `register` can replace it."""
    return {name: tuple(weight.shape) for name, weight in skeleton(config).named_parameters()}


def stacked_shapes(config: Config) -> Mapping[str, tuple[int, ...]]:
    """Files give the matrices of experts an axis for the expert."""
    return _stacked_shapes(architecture_of(config), config)


@lru_cache(maxsize=32)
def _stacked_shapes(architecture: Architecture, config: Config) -> Mapping[str, tuple[int, ...]]:
    routed = {path: module for path, module in skeleton(config).named_modules() if isinstance(module, Routed)}
    return {f"{path}.weight": (m.count, m.shape[0] // m.count, m.shape[1]) for path, m in routed.items()}


def check_layer_count(origin: object, layers: int, tensors: int) -> None:
    if not 0 < layers <= tensors:
        raise BadCheckpoint(f"{origin} claims {layers} layers but has {tensors} tensors")


def fit_to_model(
    origin: Path, config: Config, tensors: dict[str, Stored], file_name: Callable[[str], str]
) -> tuple[Config, dict[str, Stored]]:
    """Checks each tensor against the model, drops the unused ones, and settles whether the head is tied."""
    unused = unused_tensors(config, tensors)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
    if HEAD in tensors:
        config = replace(config, tied_head=config.tied_head and _equal(tensors[HEAD], tensors.get(TABLE)))
        if config.tied_head:
            del tensors[HEAD]
    shapes = tensor_shapes(config)
    if missing := [file_name(name) for name in shapes if name not in tensors]:
        raise BadCheckpoint(f"{origin} lacks the tensor {some(missing)}")
    if unknown := [file_name(name) for name in tensors if name not in shapes]:
        raise BadCheckpoint(f"{origin} has a tensor that its configuration has no place for: {some(unknown)}")
    for name, shape in shapes.items():
        if len(tensors[name].shape) == 3 and tensors[name].shape == stacked_shapes(config).get(name):
            tensors[name] = replace(tensors[name], data=tensors[name].data.flatten(0, 1))
        if (found := tensors[name].shape) != shape:
            raise BadCheckpoint(f"{origin}: tensor {file_name(name)} has shape {list(found)}, not {list(shape)}")
    return config, tensors


def unused_tensors(config: Config, tensors: dict[str, Stored]) -> dict[str, Stored]:
    return {name: tensor for name, tensor in tensors.items() if architecture_of(config).is_unused(name, config)}


def _equal(a: Stored, b: Stored | None) -> bool:
    if b is None or (a.type, a.shape) != (b.type, b.shape) or a.data.ndim != 2 or not a.data.numel():
        return False
    for rows in row_tiles(a.data, a.packing):
        if not torch.equal(a.data[rows].cpu(), b.data[rows].cpu()):
            return False
        a.release()
        b.release()
    return True
