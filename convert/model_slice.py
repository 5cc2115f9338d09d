"""A MatFormer slice of a loaded model, over the same memory."""

import copy
from itertools import chain

from torch import Tensor, nn

from ..errors import InvalidArgument
from ..model import Backbone
from ..model.base import forward_hooks
from ..model.blocks import GatedMLP
from ..model.weights import Linear
from .checkpoint import Stored
from .selection import Selection
from .slicing import Slice


def live_slice(model: Backbone, cut: Slice) -> Backbone:
    """It has modules of its own, whose weights are the model's or views of them."""
    model.require_fitting_layers()
    if any(any(forward_hooks(module)) for module in model.modules()):
        raise InvalidArgument(
            "a slice would keep the hooks for ever. Make it outside the lm.edit block, or remove them"
        )
    kept, widths = cut.layers_and_widths(model.config)
    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    sliced = copy.deepcopy(model, dict(shared))
    layers = []
    for place, width in zip(kept, widths, strict=True):
        layer = sliced.layers[place]
        if layer in layers:  # a repeated layer may get another width at each place
            layer = copy.deepcopy(model.layers[place], dict(shared))
        if width < model.config.ffn_widths[place]:
            _narrow(getattr(layer, "mlp", None), width, place)
        layers.append(layer)
    sliced.layers = nn.ModuleList(layers).train(model.training)
    sliced.follow_layers()
    return sliced


def _narrow(mlp: nn.Module | None, width: int, place: int) -> None:
    """Keeps the first units."""
    if not isinstance(mlp, GatedMLP) or {type(mlp.gate_proj), type(mlp.up_proj), type(mlp.down_proj)} != {Linear}:
        raise InvalidArgument(f"layer {place} has no plain gated FFN, so its width cannot be changed")
    for linear in (mlp.gate_proj, mlp.up_proj):
        _set_part(linear, Stored(linear.weight.detach()[:width], linear.packing))
        if linear.bias is not None:
            linear.bias = nn.Parameter(linear.bias.detach()[:width])
        for adapter in linear.adapters:
            adapter.b = nn.Parameter(adapter.b.detach()[:width])
    down = mlp.down_proj
    _set_part(down, _leading_columns(down.weight.detach(), down.packing, width))
    for adapter in down.adapters:
        adapter.a = nn.Parameter(adapter.a.detach()[:, :width])


def _set_part(linear: Linear, part: Stored) -> None:
    is_trained = linear.weight.requires_grad
    linear.set_weight(part.data, part.packing)
    linear.weight.requires_grad_(is_trained)


def _leading_columns(weight: Tensor, packing: str | None, width: int) -> Stored:
    whole = Stored(weight, packing)
    selection = Selection("", whole, columns=(range(width),))
    if selection.splits_blocks:
        return Stored(selection.whole().data.to(weight.device))
    view = weight[:, : weight.shape[1] * width // whole.shape[1]]
    # Only the CPU's kernels can skip the rest of a row.
    return Stored(view if weight.is_cpu else view.contiguous(), packing)
