"""What an architecture's settings are where a file does not state them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Assumed:
    rope_base: float = 1e4
    full_every: int = 1  # every so many layers, one attends to everything; the others slide
    logit_cap: float = 0.0  # 0 is none


def assumes_pattern(full_every: int, sliding: tuple[bool, ...]) -> list[str]:
    """For the architectures whose list of sliding layers llama.cpp does not read."""
    if sliding == sliding_layers(full_every, len(sliding)):
        return []
    return [f"that every {full_every}th layer attends to everything, and that the others slide"]


def sliding_layers(full_every: int, layers: int) -> tuple[bool, ...]:
    return tuple(full_every < 1 or (layer + 1) % full_every != 0 for layer in range(layers))
