"""What the model must do differently under `torch.compile`, `torch.export` and `torch.func`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..kernels.checkpointed import checkpoint_passes
from ..kernels.torch_internals import is_functorch_active


def has_values(x: Tensor) -> bool:
    """Whether Python may branch on its values."""
    return not (x.is_meta or torch.compiler.is_compiling() or is_functorch_active())


def recomputed(function: Callable[..., Tensor], first: Tensor, *others: object, budget: int | None = None) -> Tensor:
    """Calls the function, and again in the backward pass, so that nothing in between has to be kept.

    budget: in training, the bytes of products with packed weights that are kept all the same.
    """
    if not torch.is_grad_enabled() or is_functorch_active():
        return function(first, *others)
    from torch.utils.checkpoint import checkpoint

    # The reentrant kind would cut the gradient that flows from sharing layers to their donors.
    if budget is None or torch.compiler.is_compiling():
        return checkpoint(function, first, *others, use_reentrant=False)
    return checkpoint(function, first, *others, use_reentrant=False, context_fn=partial(checkpoint_passes, budget))
