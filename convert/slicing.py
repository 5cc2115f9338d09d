"""MatFormer slices: a model with fewer layers, or with the leading units of each FFN."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..errors import InvalidArgument
from ..errors.checks import check_int
from ..model import Config
from .architectures import NamedSlice, architecture_of, registered
from .checkpoint import Checkpoint
from .selection import Selection, select_all


@dataclass(frozen=True)
class Slice:
    pruned: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()  # none, one for all layers, or one for each
    name: str | None = None  # of a slice that an architecture defines, in place of the other two

    @classmethod
    def checked(cls, prune_layers: object, ffn_widths: object, name: object) -> "Slice":
        """From the options of `load` and `convert_model`."""
        pruned = _integers("prune_layers", prune_layers)
        widths = _integers("ffn_widths", ffn_widths)
        if name is None:
            return cls(pruned, widths)
        known = _named_slices()
        wanted = str(name).lower()
        if wanted not in known:
            raise InvalidArgument(f"the only named slice is {' or '.join(map(json.dumps, known))}, not {name!r}")
        if pruned or widths:
            raise InvalidArgument(f"the {wanted} slice chooses its own layers and widths; leave out one or the other")
        return cls(name=wanted)

    def layers_and_widths(self, config: Config) -> tuple[list[int], tuple[int, ...]]:
        """The layers that it keeps of such a model, and the width of each one's FFN."""
        if self.name:
            # If the name is another architecture's, its check raises an error that names the model it needs.
            named = architecture_of(config).named_slices.get(self.name) or _named_slices()[self.name]
            named.check(config)
            return Slice(named.pruned, (named.ffn_width,)).layers_and_widths(config)
        kept = self._kept_layers(config)
        return kept, self._ffn_widths(config, kept)

    def select(self, checkpoint: Checkpoint) -> tuple[Config, dict[str, Selection]]:
        """The slice's config and tensors, with those unused K and V tensors that the source has."""
        source = checkpoint.config
        architecture = architecture_of(checkpoint.config)
        kept, widths = self.layers_and_widths(source)
        is_pruned = len(kept) < source.layers
        config = replace(source, ffn_widths=widths, **architecture.with_layers(source, kept))
        for layer, width in zip(kept, config.ffn_widths, strict=True):
            if width < source.ffn_widths[layer] and not _has_plain_ffn(checkpoint, layer):
                raise InvalidArgument(f"layer {layer} has no plain gated FFN, so its width cannot be changed")
        tensors = {}
        for name, tensor in select_all(checkpoint.tensors | checkpoint.unused, checkpoint.updates).items():
            parts = re.fullmatch(r"layers\.(\d+)\.(.+)", name)
            if parts is None:
                tensors[name] = architecture.tensor_with_layers(tensor, source, kept) if is_pruned else tensor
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
        outside = [layer for layer in self.pruned if not 0 <= layer < config.layers]
        if outside:
            raise InvalidArgument(f"cannot prune layer {outside[0]}: the layers are 0 to {config.layers - 1}")
        kept = [layer for layer in range(config.layers) if layer not in self.pruned]
        if not kept:
            raise InvalidArgument("cannot prune every layer")
        for donor in self.pruned:
            readers = [str(layer) for layer in kept if config.kv_source(layer) == donor]
            if readers:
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
    return tuple(check_int(f"each of {option}", item) for item in values)


def _named_slices() -> dict[str, NamedSlice]:
    return {name: named for architecture in registered() for name, named in architecture.named_slices.items()}


def _has_plain_ffn(checkpoint: Checkpoint, layer: int) -> bool:
    return f"layers.{layer}.mlp.gate_proj.weight" in checkpoint.tensors


def _narrowed(tensor: Selection, width: int) -> Selection:
    """A layer's tensor with only the first `width` units of the FFN."""
    if tensor.name.endswith(("mlp.gate_proj.weight", "mlp.up_proj.weight")) and width < tensor.shape[0]:
        return tensor.with_rows(torch.arange(width))
    if tensor.name.endswith("mlp.down_proj.weight") and width < tensor.shape[1]:
        return replace(tensor, columns=(range(width),))
    return tensor
