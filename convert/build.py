"""Puts a checkpoint's tensors into a model."""

import warnings

import torch
from torch import nn

from ..kernels import extension, native
from ..model import Decoder
from ..model.weights import Linear, Matrix
from .checkpoint import PER_LAYER_TABLE, Checkpoint, skeleton


def build_model(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None) -> Decoder:
    """On the CPU, matrices stay mapped from the file. Under float32, dense ones are converted, for exact gradients."""
    model = skeleton(checkpoint.config)
    for name, stored in checkpoint.tensors.items():
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        if not isinstance(module, Matrix):
            setattr(module, attribute, nn.Parameter(stored.dequantize().to(device)))
        elif name == PER_LAYER_TABLE:  # nearly half of all weights, read one row a token: it stays in the file
            module.set_weight(stored.data, stored.packing)
        else:
            widen = dtype == torch.float32 and stored.packing is None
            module.set_weight(stored.data.to(device, dtype if widen else None), stored.packing)
    if checkpoint.config.tied_head:
        model.lm_head.set_weight(model.embed_tokens.weight, model.embed_tokens.packing)
    for module in model.modules():
        if isinstance(module, Linear) and dtype is not None:
            module.compute_dtype = dtype
    if device.type == "cpu":
        extension.warn_once_if_slow()
    if slow := sorted({t.packing for t in checkpoint.tensors.values() if t.packing} - set(native.PACKINGS)):
        message = f"{', '.join(slow)} weights have no native kernel and will be very slow; Q4_K_M has one"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return model.eval()
