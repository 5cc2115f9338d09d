"""What follows when a user inserts, deletes, reorders or repeats the layers of a model that exists.

A layer takes its own settings along: its kind of attention, whether it owns keys and values, its FFN, and its part of
the per-layer embeddings. A module that does not show one of these gets that of its place.
"""

import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from torch import nn

from .attention import Attention
from .blocks import GatedMLP, GaussianTopK
from .config import Config, kv_sharing_fields

_Part = TypeVar("_Part", bound=nn.Module)


class _LayerSettings(NamedTuple):
    slides: bool
    shares_kv: bool
    ffn_width: int
    sparsity_quantile: float | None


def config_for(layers: list[nn.Module], config: Config) -> Config:
    """`config`, with the settings of these layers. Raises `InvalidArgument` if they make no model."""
    settings = [_settings(layer, config, min(place, config.layers - 1)) for place, layer in enumerate(layers)]
    quantiles = tuple(each.sparsity_quantile for each in settings)
    is_any_sparse = any(quantile is not None for quantile in quantiles)
    return replace(
        config,
        ffn_widths=tuple(each.ffn_width for each in settings),
        sliding=tuple(each.slides for each in settings),
        sparsity_quantiles=quantiles if is_any_sparse else (),
        **kv_sharing_fields([each.shares_kv for each in settings]),
    )


def have_moved(layers: Iterable[nn.Module], earlier: list[weakref.ref[nn.Module]]) -> bool:
    """Whether one of the earlier layers now stands at another one's place. A new module there is no move."""
    then = [reference() for reference in earlier]
    return any(layer is not old and layer in then for layer, old in zip(layers, then, strict=False))


def per_layer_indices(model: nn.Module) -> list[int]:
    """The part of the per-layer embeddings that each of its layers reads."""
    indices = []
    for place, layer in enumerate(model.get_submodule("layers")):  # type: ignore[arg-type, var-annotated]
        own = (module.per_layer_index for module in layer.modules() if "per_layer_index" in vars(module))
        indices.append(next(own, place))
    return indices


def _settings(layer: nn.Module, config: Config, place: int) -> _LayerSettings:
    settings = _LayerSettings(
        slides=config.sliding[place],
        shares_kv=config.kv_source(place) != place,
        ffn_width=config.ffn_widths[place],
        sparsity_quantile=config.ffn_spec(place).sparsity_quantile,
    )
    attention = _part(layer, "self_attn", Attention)
    if attention is not None and attention.has_kv:
        settings = settings._replace(slides=attention.kind == "sliding", shares_kv=not attention.owns_kv)
    mlp = _part(layer, "mlp", GatedMLP)
    if mlp is not None:
        quantile = mlp.sparsity.quantile if isinstance(mlp.sparsity, GaussianTopK) else None
        width = getattr(mlp.up_proj, "out_features", settings.ffn_width)
        settings = settings._replace(ffn_width=width, sparsity_quantile=quantile)
    return settings


def _part(layer: nn.Module, name: str, cls: type[_Part]) -> _Part | None:
    """The layer, or that part of it, may be wrapped in a user's own module."""
    found = (module for path, module in layer.named_modules() if isinstance(module, cls) and name in path.split("."))
    return next(found, None)
