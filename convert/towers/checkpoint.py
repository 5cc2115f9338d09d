"""One tower's weights, whatever file they came from: checking them, and putting them into modules."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import BadCheckpoint, InvalidArgument
from ...kernels import devices
from ...model.towers import Tower, TowerConfig
from ...model.weights import LowRank, Matrix
from ..checkpoint import Stored, some
from ..selection import Selection
from ..structure import require_as_built, stored_weights
from .format import Shapes, TowerFormat
from .gemma3n import Gemma3nAudioFormat, Gemma3nVisionFormat
from .gemma4 import FramesFormat, Gemma4AudioFormat, Gemma4VisionFormat, PatchesFormat

MODULES = {"image": ("vision_tower", "vision_embedder", "embed_vision"), "audio": ("audio_tower", "embed_audio")}
FORMATS = (
    Gemma3nVisionFormat(),
    Gemma3nAudioFormat(),
    Gemma4VisionFormat(),
    Gemma4AudioFormat(),
    PatchesFormat(),
    FramesFormat(),
)
_ADVICE = 'Lower the capacity, or use the device "cpu"'


@dataclass(frozen=True)
class TowerCheckpoint:
    kind: str
    config: TowerConfig
    tensors: dict[str, Stored]  # by their paths in the tower, which are Hugging Face's
    files: tuple[Path, ...] = ()

    @property
    def format(self) -> TowerFormat:
        return _format_of(self.config)


def kind_of(path: str) -> str | None:
    """Of the tower that has this module or tensor."""
    return next((kind for kind, modules in MODULES.items() if path.partition(".")[0] in modules), None)


def checked_tower(
    origin: object,
    tower_format: TowerFormat,
    settings: Mapping[str, Any],
    tensors: dict[str, Stored],
    files: tuple[Path, ...],
) -> TowerCheckpoint:
    """settings: those fields of its config that a file states. The widths come from the tensors."""
    kind, fields = tower_format.kind, {**settings, **tower_format.sizes(Shapes(origin, tensors))}
    if "layers" in fields:
        fields["layers"] = min(fields["layers"], len(tensors))  # a wild number would take for ever
    try:
        config = tower_format.config_class(**fields)
        shapes = {name: tuple(weight.shape) for name, weight in _skeleton(config).named_parameters()}
    except InvalidArgument as error:
        raise BadCheckpoint(f"{origin} describes an impossible {kind} tower: {error}") from None
    tensors = tower_format.repaired(origin, tensors)
    if missing := [name for name in shapes if name not in tensors]:
        raise BadCheckpoint(f"{origin} lacks the tensor {some(missing)}")
    if unknown := [name for name in tensors if name not in shapes]:
        raise BadCheckpoint(f"{origin} has a tensor that its {kind} tower has no place for: {some(unknown)}")
    return TowerCheckpoint(
        kind, config, {name: _shaped(origin, name, tensors[name], shapes[name]) for name in shapes}, files
    )


def build_tower(tower: TowerCheckpoint, device: torch.device, dtype: torch.dtype | None) -> Tower:
    """On the CPU, its matrices stay mapped from the file. Only float32 is passed on: float16 would overflow."""
    modules, task = _skeleton(tower.config), f"the {tower.kind} tower"
    devices.require_memory(device, sum(each.data.nbytes for each in tower.tensors.values()), task, _ADVICE)
    with devices.explaining_memory(device, task, _ADVICE):
        for name, stored in tower.tensors.items():
            owner, _, attribute = name.rpartition(".")
            if isinstance(module := modules.get_submodule(owner), Matrix) and attribute == "weight":
                module.set_weight(stored.data.to(device), stored.packing)
            else:
                values = stored.dequantize() if stored.packing else stored.data
                setattr(module, attribute, nn.Parameter((values if values.ndim > 1 else values.float()).to(device)))
    for module in modules.modules():
        if hasattr(module, "compute_dtype") and dtype == torch.float32:
            module.compute_dtype = dtype  # type: ignore[assignment]
    return modules.eval()


def tower_of(kind: str, modules: Tower) -> TowerCheckpoint:
    """With its present weights, which are not copied."""
    built, tensors = _skeleton(modules.config), stored_weights(modules)
    require_as_built(modules, built, f"the {kind} tower")
    shapes = {name: tuple(weight.shape) for name, weight in built.state_dict().items()}
    has_adapters = any(isinstance(module, LowRank) for module in modules.modules())
    if has_adapters or {name: tensor.shape for name, tensor in tensors.items()} != shapes:
        raise InvalidArgument(f"the {kind} tower has gained, lost or resized a weight. Only their values can be saved")
    return TowerCheckpoint(kind, modules.config, tensors)


def as_rows(name: str, stored: Stored) -> Selection:
    """For writing, which goes by the rows of a matrix."""
    data = torch.atleast_1d(stored.data)
    return Selection(name, replace(stored, data=data.flatten(1) if data.ndim > 2 else data))


def _format_of(config: TowerConfig) -> TowerFormat:
    return next(tower_format for tower_format in FORMATS if tower_format.config_class is type(config))


def _skeleton(config: TowerConfig) -> Tower:
    with torch.device("meta"):
        return type(_format_of(config)).tower_class(config)


def _shaped(origin: object, name: str, tensor: Stored, shape: tuple[int, ...]) -> Stored:
    """GGUF adds and drops axes of length 1."""
    if tensor.shape == shape:
        return tensor
    if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
        raise BadCheckpoint(f"{origin}: tensor {name} has shape {list(tensor.shape)}, not {list(shape)}")
    return Stored(tensor.dequantize().view(shape)) if tensor.packing else replace(tensor, data=tensor.data.view(shape))
