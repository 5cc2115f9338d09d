"""Freeing a model's memory at a moment of the user's choosing."""

import gc

import torch
from torch import nn

from ..kernels.torch_internals import drop_own_tensors
from ..model.arguments import refuse_closed


def free(model: nn.Module) -> None:
    """A notebook's history and tracebacks keep modules alive, so dropping our own reference is not enough."""
    on_gpu = any(parameter.is_cuda for parameter in model.parameters())
    for module in model.modules():
        drop_own_tensors(module)
        vars(module).pop("by_columns", None)
        module.register_forward_pre_hook(refuse_closed)
    gc.collect()
    if on_gpu:
        torch.cuda.empty_cache()
