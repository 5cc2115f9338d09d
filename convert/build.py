"""Puts a checkpoint's tensors into a model, on a device."""

import math
import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from .. import kernels
from ..kernels import devices
from ..kernels.cpu import extension, native
from ..kernels.memory import mapped_copy, require_intact
from ..kernels.ops.products import row_tiles
from ..kernels.unpack import TORCH_UNPACKERS
from ..model import Backbone, Decoder
from ..model.weights import Linear, Matrix, Routed
from .architectures import architecture_of
from .checkpoint import Checkpoint, Stored
from .fitting import skeleton

_ROOMY = 0.6  # the share of free memory that unpacked weights may take unasked


@dataclass(frozen=True)
class Placement:
    """Where the weights go, and in what form. `load` explains the fields."""

    device: torch.device
    dtype: torch.dtype | None = None
    unpack: bool | None = None
    table_on_device: bool = False
    automatic: bool = False  # whether nobody asked for this device

    def stays_mapped(self, checkpoint: Checkpoint, name: str) -> bool:
        """A per-layer table is nearly half of all weights, and is read one row a token."""
        return name == _row_table(checkpoint) and (self.device.type == "cpu" or not self.table_on_device)

    def dense_type(self, checkpoint: Checkpoint, name: str, unpack: bool) -> torch.dtype | None:
        """The type that a matrix is converted to, if any. Dense ones become float32 for its exact gradients."""
        stored = checkpoint.tensors[name]
        if name == _row_table(checkpoint):
            return None
        if stored.packing is None:
            return self.dtype if self.dtype == torch.float32 else None
        needs_host = self.device.type != "cpu" and stored.packing not in TORCH_UNPACKERS
        return self.dtype or torch.float16 if unpack or (needs_host and self.unpack is None) else None

    def device_bytes(self, checkpoint: Checkpoint, unpack: bool) -> int:
        total = 0
        for name, stored in checkpoint.tensors.items():
            dtype = self.dense_type(checkpoint, name, unpack)
            size = math.prod(stored.shape) * dtype.itemsize if dtype else stored.data.nbytes
            total += 0 if self.stays_mapped(checkpoint, name) else size
        return total

    def unpacks(self, checkpoint: Checkpoint) -> bool:
        """By default, only on a GPU that has the memory for it, and no kernels for packed weights."""
        if self.unpack is not None or self.device.type == "cpu" or devices.has_gpu_kernels(self.device):
            return bool(self.unpack)
        return self.device_bytes(checkpoint, True) <= _ROOMY * (devices.free_memory(self.device) or 0)

    def settled(self, checkpoint: Checkpoint) -> "Placement":
        """Unpacking at every use is slower than the CPU's kernels, so nobody gets that without being told."""
        packed = any(stored.packing for name, stored in checkpoint.tensors.items() if name != _row_table(checkpoint))
        has_kernels = self.device.type == "cpu" or devices.has_gpu_kernels(self.device)
        if not packed or has_kernels or self.unpack is not None or self.unpacks(checkpoint):
            return self
        size = devices.readable_size(self.device_bytes(checkpoint, True))
        problem = f"{self.device} has no kernels for packed weights, and too little memory for {size} of unpacked ones"
        if self.automatic and extension.active != extension.REFERENCE:
            warnings.warn(f"{problem}. Using the CPU", RuntimeWarning, stacklevel=3)
            return replace(self, device=torch.device("cpu"))
        warnings.warn(f'{problem}. The device "cpu" is probably faster', RuntimeWarning, stacklevel=3)
        return self

    def advice(self) -> str:
        choices = ["unpack=True"] * bool(self.unpack) + ["table_on_device=True"] * self.table_on_device
        choices += ["dtype=float32"] * (self.dtype == torch.float32)
        leave_out = f"Leave out {' or '.join(choices)}, or use" if choices else "Use"
        return f'{leave_out} a smaller quantization, a slice of the model or the device "cpu"'


def build_model(checkpoint: Checkpoint, placement: Placement) -> Backbone:
    """On the CPU, matrices stay mapped from the file."""
    device, unpack = placement.device, placement.unpacks(checkpoint)
    devices.require_memory(device, placement.device_bytes(checkpoint, unpack), "the model", placement.advice())
    model = skeleton(checkpoint.config)
    with devices.explaining_memory(device, "the model", placement.advice()):
        for name, stored in checkpoint.tensors.items():
            owner, _, attribute = name.rpartition(".")
            module = model.get_submodule(owner)
            if not isinstance(module, Matrix) or attribute != "weight":
                setattr(module, attribute, nn.Parameter(stored.dequantize().to(device)))
            elif dtype := placement.dense_type(checkpoint, name, unpack):
                module.set_weight(_converted(stored, device, dtype))
            elif device.type != "cpu" and not placement.stays_mapped(checkpoint, name):
                module.set_weight(stored.data.to(device), stored.packing)
            elif stored.packing:  # slicing may have copied it out of its file
                module.set_weight(mapped_copy(stored.data), stored.packing)
            else:
                module.set_weight(stored.data)
    require_intact(stored.data for stored in checkpoint.tensors.values())
    if isinstance(model, Decoder) and checkpoint.config.tied_head:
        model.tie_head()
    for module in model.modules():
        if isinstance(module, Linear | Routed) and placement.dtype is not None:
            module.compute_dtype = placement.dtype
    _warn_if_slow(model, device)
    return model.eval()


def _row_table(checkpoint: Checkpoint) -> str | None:
    return architecture_of(checkpoint.config).row_table


def _converted(stored: Stored, device: torch.device, dtype: torch.dtype) -> Tensor:
    if stored.packing is None:
        return stored.data.to(device, dtype)
    dense = torch.empty(stored.shape, dtype=dtype, device=device)
    for rows in row_tiles(stored.data, stored.packing):
        dense[rows].copy_(kernels.dequantize(stored.data[rows], stored.packing, dtype))
    return dense


def _warn_if_slow(model: Backbone, device: torch.device) -> None:
    if device.type == "cpu":
        extension.warn_once_if_slow()
    packings = {module.packing for module in model.modules() if isinstance(module, Matrix) and module.packing}
    if slow := sorted(packings - set(native.PACKINGS)):
        message = f"{', '.join(slow)} weights have no native kernel and will be very slow"
        advice = "Pass --unpack (in Python, unpack=True), or convert the model with --type q4_k_m"
        warnings.warn(f"{message}. {advice}", RuntimeWarning, stacklevel=4)
