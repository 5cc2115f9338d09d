"""The pools that a model's attention needs."""

import sys
from functools import partial

from torch import Tensor

from ..cache import Layout, PoolSpec
from ..model import Backbone, Config
from ..model.specs import AttentionSpec


def cache_layout(model: Backbone) -> Layout:
    """A pool for each kind of attention."""
    config = model.config
    sources = [_source_layer(config, spec) for spec in config.attention_specs]
    pools = []
    for kind, spec in config.attention_kinds.items():
        layers = [layer for layer, each in enumerate(config.attention_specs) if each.kind == kind]
        pool = PoolSpec(
            name=kind,
            layers=tuple(layer for layer in layers if sources[layer] == layer),
            kv_heads=spec.kv_heads,
            key_size=spec.key_size,
            value_size=spec.value_size,
            window=spec.window,
            frequencies=partial(_present_frequencies, model, kind),
            reach=_reach(spec),
            memory=spec.memory,
        )
        pools.append(pool)
    return Layout(tuple(pools), tuple(sources), heads=tuple(spec.heads for spec in config.attention_specs))


def have_same_layout(a: Config, b: Config) -> bool:
    def needs(config: Config) -> list[tuple]:
        return [(spec.kind, spec.kv_source, spec.common_to_kind) for spec in config.attention_specs]

    return needs(a) == needs(b)


def _source_layer(config: Config, spec: AttentionSpec) -> int:
    """The layer whose cells hold the keys and values that this attention reads."""
    if spec.direction == "both ways":
        # Such a text is never continued, so each layer can write over the last one's keys and values.
        return config.attention_kinds[spec.kind].kv_source
    return spec.kv_source


def _reach(spec: AttentionSpec) -> int:
    """How many later positions of its own segment a query sees."""
    if spec.direction == "causal":
        return 0
    if spec.direction == "both ways" and spec.window:
        return spec.window - 1
    return sys.maxsize // 2


def _present_frequencies(model: Backbone, kind: str) -> Tensor:
    return model.frequencies[kind]
