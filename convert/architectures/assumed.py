"""What an architecture's settings are where a file does not state them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Assumed:
    rope_base: float = 1e4
    full_every: int = 1  # every so many layers, one attends to everything; the others slide
    logit_cap: float = 0.0  # 0 is none


def sliding_layers(full_every: int, layers: int) -> tuple[bool, ...]:
    return tuple(full_every < 1 or (layer + 1) % full_every != 0 for layer in range(layers))
