"""The settings that an architecture has if its file does not state them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Assumed:
    rope_base: float = 1e4
    full_every: int = 1  # every Nth layer has full attention, and the others have a sliding window
    logit_cap: float = 0.0  # 0 means no cap


def assumes_pattern(full_every: int, sliding: tuple[bool, ...]) -> list[str]:
    """For `llama_cpp_assumes`, in architectures where llama.cpp ignores the file's list of sliding layers."""
    if sliding == sliding_layers(full_every, len(sliding)):
        return []
    return [f"that every {full_every}th layer attends to everything, and that the others slide"]


def sliding_layers(full_every: int, layers: int) -> tuple[bool, ...]:
    """Whether each layer has a sliding window. If `full_every` is 0, all do."""
    return tuple(full_every < 1 or (layer + 1) % full_every != 0 for layer in range(layers))
