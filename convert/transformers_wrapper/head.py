"""A packed output head for libraries that read `lm_head.weight` themselves, as TRL does, a block of rows at a time."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import kernels
from ...errors import InvalidArgument
from ...kernels.torch_internals import WrapperTensor, is_mutating, map_instances
from ...model import Decoder

_aten = torch.ops.aten


class UnpackedOnDemand(WrapperTensor):
    """float32 [rows, columns] that holds only packed bytes. A slice of its rows unpacks just those."""

    packed: Tensor
    packing: str

    @staticmethod
    def of(packed: Tensor, packing: str) -> "UnpackedOnDemand":
        shape = len(packed), kernels.row_width(packed, packing)
        lazy = UnpackedOnDemand.without_storage(shape, torch.float32, packed.device)
        lazy.packed = packed
        lazy.packing = packing
        return lazy

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, slice | int):
            return kernels.dequantize(self.packed[index], self.packing)
        return self._whole()[index]

    def _whole(self) -> Tensor:
        return kernels.dequantize(self.packed, self.packing)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        if function in (_aten.detach.default, _aten.alias.default):
            return cls.of(args[0].packed, args[0].packing)
        if is_mutating(function) and isinstance(args[0], cls):
            raise InvalidArgument("the head is packed, and cannot be changed. lm.model.lm_head.set_weight replaces it")
        args, kwargs = map_instances(cls, cls._whole, (args, kwargs or {}))
        return function(*args, **kwargs or {})


class PackedHead(nn.Linear):
    """An `nn.Linear` that stands for the decoder's packed head, and has no tensors of its own."""

    bias = None  # type: ignore[assignment]

    def __init__(self, decoder: Decoder) -> None:
        nn.Module.__init__(self)
        self.in_features = decoder.config.hidden_size
        self.out_features = decoder.config.vocab_size
        vars(self)["decoder"] = decoder  # plain assignment would register it as a submodule

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        head = vars(self)["decoder"].lm_head
        return UnpackedOnDemand.of(head.weight, head.packing) if head.packing else head.weight

    def forward(self, hidden: Tensor) -> Tensor:
        return vars(self)["decoder"].lm_head(hidden)
