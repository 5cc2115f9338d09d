"""MatFormer slices: a model with fewer layers, or with the leading units of each FFN."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..errors import InvalidArgument
from ..errors.checks import whole
from ..model import Config
from .checkpoint import PER_LAYER_TABLE, Checkpoint
from .selection import Selection, select_all

_E4B_LAYERS, _E4B_SHARING, _E4B_ONLY, _E2B_WIDTH = 35, 15, tuple(range(20, 25)), 8192


@dataclass(frozen=True)
class Slice:
    pruned: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()  # none, one for all layers, or one for each
    to_e2b: bool = False

    @classmethod
    def checked(cls, prune_layers: object, ffn_widths: object, name: object) -> "Slice":
        """From the options of `load` and `convert_model`."""
        pruned, widths = _integers("prune_layers", prune_layers), _integers("ffn_widths", ffn_widths)
        if name is None:
            return cls(pruned, widths)
        if str(name).lower() != "e2b":
            raise InvalidArgument(f'the only named slice is "e2b", not {name!r}')
        if pruned or widths:
            raise InvalidArgument("the e2b slice chooses its own layers and widths; leave out one or the other")
        return cls(_E4B_ONLY, (_E2B_WIDTH,), to_e2b=True)

    def select(self, checkpoint: Checkpoint) -> tuple[Config, dict[str, Selection]]:
        """The slice's config and tensors, with those unused K and V tensors that the source has."""
        source = checkpoint.config
        kept = self._kept_layers(source)
        config = replace(
            source,
            ffn_widths=self._ffn_widths(source, kept),
            sliding=tuple(source.sliding[layer] for layer in kept),
            sparsity_quantiles=tuple(q for layer, q in enumerate(source.sparsity_quantiles) if layer in kept),
            shared_kv_layers=sum(layer >= source.owning_layers for layer in kept),
        )
        tensors = {}
        for name, tensor in select_all(checkpoint.tensors | checkpoint.unused, checkpoint.updates).items():
            if not (parts := re.fullmatch(r"layers\.(\d+)\.(.+)", name)):
                tensors[name] = _without_layers(tensor, kept, source.per_layer_size) if self.pruned else tensor
            elif int(parts[1]) in kept:
                layer = kept.index(int(parts[1]))
                tensors[f"layers.{layer}.{parts[2]}"] = _narrowed(tensor, config.ffn_widths[layer])
        return config, tensors

    def apply(self, checkpoint: Checkpoint) -> Checkpoint:
        """The slice as a checkpoint in memory."""
        config, tensors = self.select(checkpoint)
        norms = checkpoint.unshifted_norms
        return replace(
            checkpoint,
            config=config,
            tensors={name: t.whole() for name, t in tensors.items() if t.name in checkpoint.tensors},
            unused={name: t.whole() for name, t in tensors.items() if t.name in checkpoint.unused},
            unshifted_norms={name: norms[t.name] for name, t in tensors.items() if t.name in norms},
        )

    def _kept_layers(self, config: Config) -> list[int]:
        like_e4b = (config.layers, config.shared_kv_layers) == (_E4B_LAYERS, _E4B_SHARING)
        if self.to_e2b and not (like_e4b and min(config.ffn_widths) >= _E2B_WIDTH):
            raise InvalidArgument(
                f"the e2b slice needs Gemma 3n E4B: {_E4B_LAYERS} layers, of which {_E4B_SHARING} share KV, with FFNs "
                f"of at least {_E2B_WIDTH}. This model has {config.layers}, {config.shared_kv_layers} and "
                f"{min(config.ffn_widths)}"
            )
        if outside := [layer for layer in self.pruned if not 0 <= layer < config.layers]:
            raise InvalidArgument(f"cannot prune layer {outside[0]}: the layers are 0 to {config.layers - 1}")
        kept = [layer for layer in range(config.layers) if layer not in self.pruned]
        if not kept:
            raise InvalidArgument("cannot prune every layer")
        for donor in self.pruned:
            if readers := [str(layer) for layer in kept if config.kv_source(layer) == donor]:
                raise InvalidArgument(
                    f"cannot prune layer {donor}: it is the donor of the keys and values for layer {', '.join(readers)}"
                )
        return kept

    def _ffn_widths(self, config: Config, kept: list[int]) -> tuple[int, ...]:
        widths = self.widths or config.ffn_widths
        if len(widths) == config.layers:
            widths = tuple(widths[layer] for layer in kept)
        elif len(widths) == 1:
            widths *= len(kept)
        elif len(widths) != len(kept):
            raise InvalidArgument(f"there are {len(widths)} FFN widths for {len(kept)} layers. Give one, or one each")
        for layer, width in zip(kept, widths, strict=True):
            if not 0 < width <= config.ffn_widths[layer]:
                raise InvalidArgument(f"layer {layer}'s FFN width can be 1 to {config.ffn_widths[layer]}, not {width}")
        return widths


def _integers(option: str, value: object) -> tuple[int, ...]:
    if value is None:
        return ()
    values: list[Any] = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    return tuple(whole(f"each of {option}", item) for item in values)


def _without_layers(tensor: Selection, kept: list[int], size: int) -> Selection:
    """Two tensors outside the layers have a block of `size` for each layer."""
    if tensor.name == PER_LAYER_TABLE:
        return replace(tensor, columns=tuple(range(layer * size, (layer + 1) * size) for layer in kept))
    if tensor.name == "per_layer_model_projection.weight":
        return tensor.with_rows(torch.arange(tensor.shape[0]).view(-1, size)[kept].flatten())
    return tensor


def _narrowed(tensor: Selection, width: int) -> Selection:
    if tensor.name.endswith(("mlp.gate_proj.weight", "mlp.up_proj.weight")) and width < tensor.shape[0]:
        return tensor.with_rows(torch.arange(width))
    if tensor.name.endswith("mlp.down_proj.weight") and width < tensor.shape[1]:
        return replace(tensor, columns=(range(width),))
    return tensor
