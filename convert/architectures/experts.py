"""Mixture-of-experts tensors and keys. A file has the gate and up matrices either joined in one tensor, or apart."""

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
ROUTER = ("ffn_gate_inp", "router.")  # kept in float32, since a small error would choose other experts
_JOINED = ".experts.gate_up_proj.weight"
_GATE = ".experts.gate_proj.weight"
_UP = ".experts.up_proj.weight"


def read_gguf(keys: Fields, names: Iterable[str], width: int) -> ExpertsSpec:
    is_joined = any("ffn_gate_up_exps" in name for name in names)
    return ExpertsSpec(keys.get("expert_count", int), keys.get("expert_used_count", int), width, is_joined)


def gguf_keys(spec: ExpertsSpec) -> dict[str, int]:
    return {"expert_count": spec.count, "expert_used_count": spec.used}


def regrouped(config: Any, tensors: Mapping[str, Selection], joined: bool) -> tuple[Any, dict[str, Selection]]:
    """The same model with its gate and up matrices joined, or apart. Nothing is read yet."""
    spec = config.experts
    if spec is None or spec.joined == joined:
        return config, dict(tensors)
    joined_rows = torch.arange(2 * spec.count * spec.width).view(spec.count, 2, spec.width)
    result = {}
    for name, tensor in tensors.items():
        if name.endswith(_JOINED):
            for half, ending in enumerate((_GATE, _UP)):
                result[name.replace(_JOINED, ending)] = tensor.with_rows(joined_rows[:, half].flatten())
        elif name.endswith(_GATE):
            up = tensors[name.replace(_GATE, _UP)].stored
            result[name.replace(_GATE, _JOINED)] = _Joined(tensor.name, tensor.stored, up=up, width=spec.width)
        elif not name.endswith(_UP):
            result[name] = tensor
    return replace(config, experts=replace(spec, joined=joined)), result


@dataclass(frozen=True, eq=False, kw_only=True)
class _Joined(Selection):
    """Gate and up as one matrix: for each expert, its `width` gate rows and then its `width` up rows."""

    up: Stored
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return 2 * self.stored.shape[0], self.stored.shape[1]

    def read(self, block: slice) -> Stored:
        rows = torch.arange(*block.indices(self.shape[0]))
        expert = rows // (2 * self.width)
        source_rows = expert * self.width + rows % self.width
        is_up = rows % (2 * self.width) >= self.width
        gate = self.stored[source_rows].dequantize().cpu()
        up = self.up[source_rows].dequantize().cpu()
        return Stored(torch.where(is_up[:, None], up, gate))
