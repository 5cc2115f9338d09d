"""Applies --lora and --control-vector."""

from argparse import Namespace

from ...convert import read_control_vector
from ...errors import InvalidArgument
from ..lm import LM


def apply_adapters(lm: LM, args: Namespace) -> None:
    adapters = summed(getattr(args, "lora", []))
    if adapters:
        lm.set_lora({lm.load_lora(path): scale for path, scale in adapters.items()})
    vectors = summed(getattr(args, "control_vector", []))
    layers = getattr(args, "control_vector_layers", None)
    if vectors:
        lm.set_control_vector({read_control_vector(path): scale for path, scale in vectors.items()}, layers=layers)
    elif layers:
        raise InvalidArgument("--control-vector-layers needs --control-vector")


def summed(scaled_paths: list[tuple[str, float]]) -> dict[str, float]:
    """A path that is given twice gets the sum of its scales."""
    return {path: sum(scale for other, scale in scaled_paths if other == path) for path, _ in scaled_paths}
