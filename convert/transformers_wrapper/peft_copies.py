"""PEFT's `modules_to_save` trains a copy of each named module. A copy of a packed matrix must be unpacked for that."""

from collections.abc import Iterator

from torch import nn

from ...errors import InvalidArgument
from ...model.weights import Linear, Matrix
from .head import PackedHead

_COPY = ".modules_to_save."  # in the path of each copy


def unpack_copies(model: nn.Module) -> None:
    for path, module in list(_packed_copies(model)):
        if isinstance(module, Matrix):
            module.set_weight(module.dequantize())
        else:
            head = Linear(1, 1)
            head.set_weight(module.weight[:])
            model.set_submodule(path, head)


def require_unpacked_copies(model: nn.Module) -> None:
    """Refuses packed copies in a second adapter. PEFT adds one without notice, so `unpack_copies` never ran for it."""
    for path, _ in _packed_copies(model):
        raise InvalidArgument(
            f"modules_to_save cannot train {path.partition(_COPY)[0]} in a second adapter, because its matrices are "
            "packed. Unpack them before as_transformers, with module.set_weight(module.dequantize())"
        )


def _packed_copies(model: nn.Module) -> Iterator[tuple[str, Matrix | PackedHead]]:
    for path, module in model.named_modules():
        if _COPY in path and (isinstance(module, PackedHead) or (isinstance(module, Matrix) and module.packing)):
            yield path, module
