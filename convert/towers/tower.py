"""One sense's weights, whatever file they came from: checking them, and putting them into modules."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import BadCheckpoint, InvalidArgument
from ...kernels import devices
from ...model.towers import Hearing, HearingConfig, Sense, SenseConfig, Sight, SightConfig
from ...model.weights import Matrix
from ..caveats import warn
from ..checkpoint import DENSE_TYPES, Stored, some
from ..selection import Selection

MODULES = {"image": ("vision_tower", "embed_vision"), "audio": ("audio_tower", "embed_audio")}
ENCODER = "vision_tower.timm_model."
STEM_BIAS = f"{ENCODER}conv_stem.conv.bias"
_ADVICE = 'Lower the capacity, or use the device "cpu"'


@dataclass(frozen=True)
class Tower:
    kind: str
    config: SenseConfig
    tensors: dict[str, Stored]  # by their paths in the sense, which are Hugging Face's
    files: tuple[Path, ...] = ()


def kind_of(path: str) -> str | None:
    """Of the sense that has this module or tensor."""
    return next((kind for kind, modules in MODULES.items() if path.partition(".")[0] in modules), None)


def checked_tower(
    origin: object, kind: str, settings: Mapping[str, Any], tensors: dict[str, Stored], files: tuple[Path, ...]
) -> Tower:
    """settings: those fields of its config that a file states. The widths come from the tensors."""
    try:
        sizes = _sizes(origin, kind, tensors)
        config = SightConfig(**settings, **sizes) if kind == "image" else HearingConfig(**settings, **sizes)
    except InvalidArgument as error:
        raise BadCheckpoint(f"{origin} describes an impossible {kind} tower: {error}") from None
    is_launch_era = kind == "image" and STEM_BIAS not in tensors
    tensors = _without_launch_fault(tensors) if is_launch_era else tensors
    shapes = {name: tuple(weight.shape) for name, weight in _skeleton(config).named_parameters()}
    if missing := [name for name in shapes if name not in tensors]:
        raise BadCheckpoint(f"{origin} lacks the tensor {some(missing)}")
    if unknown := [name for name in tensors if name not in shapes]:
        raise BadCheckpoint(f"{origin} has a tensor that its {kind} tower has no place for: {some(unknown)}")
    if is_launch_era:
        warn(f"{origin} has Gemma 3n's first image weights, whose kernels were transposed. They are turned back")
    return Tower(kind, config, {name: _shaped(origin, name, tensors[name], shapes[name]) for name in shapes}, files)


def build_sense(tower: Tower, device: torch.device, dtype: torch.dtype | None) -> Sense:
    """On the CPU, its matrices stay mapped from the file. Only float32 is passed on: float16 would overflow."""
    sense, task = _skeleton(tower.config), f"the {tower.kind} tower"
    devices.require_memory(device, sum(each.data.nbytes for each in tower.tensors.values()), task, _ADVICE)
    with devices.explaining_memory(device, task, _ADVICE):
        for name, stored in tower.tensors.items():
            owner, _, attribute = name.rpartition(".")
            is_large = stored.packing is None and len(stored.shape) > 1
            if isinstance(module := sense.get_submodule(owner), Matrix):
                module.set_weight(stored.data.to(device), stored.packing)
            else:
                setattr(module, attribute, nn.Parameter((stored.data if is_large else stored.dequantize()).to(device)))
    for module in sense.modules():
        if hasattr(module, "compute_dtype") and dtype == torch.float32:
            module.compute_dtype = dtype  # type: ignore[assignment]
    return sense.eval()


def tower_of(kind: str, sense: Sense) -> Tower:
    """With its present weights, which are not copied."""
    tensors = {}
    for name, weight in sense.state_dict().items():
        packing = getattr(sense.get_submodule(name.rpartition(".")[0]), "packing", None)
        tensors[name] = Stored(weight if packing or weight.dtype in DENSE_TYPES.values() else weight.float(), packing)
    if tensors.keys() != _skeleton(sense.config).state_dict().keys():
        raise InvalidArgument(f"the {kind} tower has gained or lost a module. Only weights can be saved")
    return Tower(kind, sense.config, tensors)


def as_rows(name: str, stored: Stored) -> Selection:
    """For writing, which goes by the rows of a matrix."""
    return Selection(name, replace(stored, data=stored.data.flatten(1)) if stored.data.ndim > 2 else stored)


def _skeleton(config: SenseConfig) -> Sense:
    with torch.device("meta"):
        return Sight(config) if isinstance(config, SightConfig) else Hearing(config)  # type: ignore[arg-type]


def _sizes(origin: object, kind: str, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    def size(name: str, axis: int = 0) -> int:
        if name not in tensors or not tensors[name].shape or not all(tensors[name].shape):
            raise BadCheckpoint(f"{origin} lacks the tensor {name}")
        return tensors[name].shape[axis]

    embedder = MODULES[kind][1]
    projection, table = f"{embedder}.embedding_projection.weight", f"{embedder}.embedding.weight"
    sizes = {"hidden_size": size(projection), "width": size(projection, -1), "hard_ids": size(table)}
    if kind == "image":
        norms = ("conv_stem.bn", "blocks.0.0.bn2", *(f"blocks.{stage}.0.pw_proj.bn" for stage in (1, 2, 3)))
        return sizes | {"stage_widths": tuple(size(f"{ENCODER}{norm}.weight") for norm in norms)}
    return sizes | {
        "channels": tuple(size(f"audio_tower.subsample_conv_projection.conv_{i}.norm.weight") for i in (0, 1)),
        "conv_size": size("audio_tower.conformer.0.lconv1d.depthwise_conv1d.weight", -1),
    }


def _shaped(origin: object, name: str, tensor: Stored, shape: tuple[int, ...]) -> Stored:
    """GGUF adds and drops axes of length 1."""
    if tensor.shape == shape:
        return tensor
    if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
        raise BadCheckpoint(f"{origin}: tensor {name} has shape {list(tensor.shape)}, not {list(shape)}")
    return Stored(tensor.dequantize().view(shape)) if tensor.packing else replace(tensor, data=tensor.data.view(shape))


def _without_launch_fault(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """The weights of June 2025 are known by their missing bias."""
    kernels = {name: t for name, t in tensors.items() if len(t.shape) == 4 and math.prod(t.shape[2:]) > 1}
    turned = {name: Stored(tensor.data.transpose(2, 3).contiguous()) for name, tensor in kernels.items()}
    return tensors | turned | {STEM_BIAS: Stored(torch.zeros(tensors[f"{ENCODER}conv_stem.bn.weight"].shape))}
