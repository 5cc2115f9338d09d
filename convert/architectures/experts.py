"""Experts in files. Some keep each expert's gate and up matrices in one tensor, and some in two."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...model.specs import ExpertsSpec
from ..checkpoint import Stored
from ..fields import Fields
from ..selection import Selection

GGUF_MODULES = {
    "router": "ffn_gate_inp",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.gate_proj": "ffn_gate_exps",
    "experts.up_proj": "ffn_up_exps",
    "experts.down_proj": "ffn_down_exps",
}
ROUTER = ("ffn_gate_inp", "router.")  # parts of its names. A small error there would choose other experts
_JOINED, _GATE, _UP = (f".experts.{name}_proj.weight" for name in ("gate_up", "gate", "up"))


def read_gguf(keys: Fields, names: Iterable[str], width: int) -> ExpertsSpec:
    is_joined = any("ffn_gate_up_exps" in name for name in names)
    return ExpertsSpec(keys.get("expert_count", int), keys.get("expert_used_count", int), width, is_joined)


def gguf_keys(spec: ExpertsSpec) -> dict[str, int]:
    return {"expert_count": spec.count, "expert_used_count": spec.used}


def regrouped(config: Any, tensors: Mapping[str, Selection], joined: bool) -> tuple[Any, dict[str, Selection]]:
    """The same model with its gate and up matrices joined, or apart. Nothing is read yet."""
    if (spec := config.experts) is None or spec.joined == joined:
        return config, dict(tensors)
    halves, result = torch.arange(2 * spec.count * spec.width).view(spec.count, 2, -1), {}
    for name, tensor in tensors.items():
        if name.endswith(_JOINED):
            for half, ending in enumerate((_GATE, _UP)):
                result[name.replace(_JOINED, ending)] = tensor.with_rows(halves[:, half].flatten())
        elif name.endswith(_GATE):
            up = tensors[name.replace(_GATE, _UP)].stored
            result[name.replace(_GATE, _JOINED)] = _Joined(tensor.name, tensor.stored, up=up, width=spec.width)
        elif not name.endswith(_UP):
            result[name] = tensor
    return replace(config, experts=replace(spec, joined=joined)), result


@dataclass(frozen=True, eq=False, kw_only=True)
class _Joined(Selection):
    """`width` rows of the stored gate matrices, and as many of the up matrices, in turn."""

    up: Stored
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return 2 * self.stored.shape[0], self.stored.shape[1]

    def read(self, block: slice) -> Stored:
        rows = torch.arange(*block.indices(self.shape[0]))
        own, is_up = rows // (2 * self.width) * self.width + rows % self.width, rows // self.width % 2 == 1
        gate, up = (each[own].dequantize().cpu() for each in (self.stored, self.up))
        return Stored(up.where(is_up[:, None], gate))
