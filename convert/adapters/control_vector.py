"""Control vectors, and llama.cpp's GGUF form of them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...errors import BadCheckpoint, InvalidArgument
from ...errors.checks import check_int
from ...files.reading import user_path
from ..gguf.side_files import CONTROL_VECTOR, check_side_file, open_side_file, write_side_file


@dataclass(eq=False, repr=False)
class ControlVector:
    directions: dict[int, Tensor]  # by layer: what is added to its output, [hidden]
    architecture: str = ""  # of the model that it was made for

    def __post_init__(self) -> None:
        try:
            self.directions = {
                check_int("a layer", layer): torch.as_tensor(vector).float()
                for layer, vector in self.directions.items()
            }
            is_valid = all(direction.ndim == 1 for direction in self.directions.values())
        except (AttributeError, TypeError, ValueError, RuntimeError):
            is_valid = False
        if not is_valid:
            raise InvalidArgument("a control vector's directions are {layer number: vector [hidden]}")

    def __repr__(self) -> str:
        layers = f"{min(self.directions)} to {max(self.directions)}" if self.directions else "none"
        return f"ControlVector({len(self.directions)} directions, layers {layers})"

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> Path:
        dest = user_path(path)
        if min(self.directions, default=0) < 1:
            raise InvalidArgument("a control vector's file needs at least one direction, and has no place for layer 0")
        check_side_file(dest, CONTROL_VECTOR, force)
        metadata = {
            "general.architecture": "controlvector",
            "controlvector.model_hint": self.architecture,
            "controlvector.layer_count": len(self.directions),
        }
        tensors = {f"direction.{layer}": vector for layer, vector in sorted(self.directions.items())}
        write_side_file(dest, metadata, tensors)
        return dest


def read_control_vector(path: str | os.PathLike[str]) -> ControlVector:
    file = open_side_file(user_path(path), CONTROL_VECTOR)
    directions: dict[int, Tensor] = {}
    for name, info in file.infos.items():
        parts = re.fullmatch(r"direction\.([1-9]\d{0,8})", name)
        if not parts or len(info.shape) != 1:
            raise BadCheckpoint(f"{path}: tensor {name} is not a vector named direction.N, with N from 1")
        directions[int(parts[1])] = file.tensor(name).dequantize().clone()
    if not directions:
        raise BadCheckpoint(f"{path} holds no direction")
    return ControlVector(directions, file.fields.get("controlvector.model_hint", str, ""))
