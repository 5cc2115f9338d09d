"""Every use of a private interface of torch. If a new release of torch changes one, this is the file to mend.

Elsewhere, modules only override the methods that `nn.Module` leaves to its subclasses, such as `_load_from_state_dict`.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree

_T = TypeVar("_T")
HookTable = dict[int, Callable[..., Any]]  # by the id of each hook's handle

# The attributes in which a module keeps its children, its parameters and its buffers.
MEMBER_TABLES = frozenset({"_modules", "_parameters", "_buffers"})


def is_functorch_active() -> bool:
    """Whether the caller runs under a transform of `torch.func`, such as `vmap`."""
    return torch._C._are_functorch_transforms_active()


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def version_counters(tensors: Iterable[Tensor]) -> tuple[int, ...]:
    """How often torch has changed each tensor in place. A tensor that was made in inference mode has no counter."""
    return tuple(map(attrgetter("_version"), tensors))


def is_alias_of(tensor: Tensor, other: Tensor) -> bool:
    """Whether the two share their storage."""
    return torch._C._is_alias_of(tensor, other)  # type: ignore[attr-defined]


def function_mode_depth() -> int:
    """How many `TorchFunctionMode`s this thread has entered."""
    return torch._C._len_torch_function_stack()


def pop_function_mode() -> None:
    torch._C._pop_torch_function_stack()


def forward_hook_tables(module: nn.Module) -> tuple[HookTable, ...]:
    """The module's own forward hooks and pre-hooks, and those that are registered for all modules."""
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        nn.modules.module._global_forward_hooks,
        nn.modules.module._global_forward_pre_hooks,
    )


def backward_hook_tables(module: nn.Module) -> tuple[HookTable, ...]:
    """The module's own backward hooks and pre-hooks, and those that are registered for all modules."""
    return (
        module._backward_hooks,
        module._backward_pre_hooks,
        nn.modules.module._global_backward_hooks,
        nn.modules.module._global_backward_pre_hooks,
    )


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's children by name. Writing to it bypasses the module's `__setattr__`."""
    return module._modules


def drop_own_tensors(module: nn.Module) -> None:
    """Removes the module's parameters and buffers, but not those of its children."""
    module._parameters.clear()
    module._buffers.clear()


def state_metadata(state: object) -> dict[str, dict[str, Any]] | None:
    """The metadata that a state dict carries for each module's path. A plain dict has none."""
    return getattr(state, "_metadata", None)


class WrapperTensor(Tensor):
    """A tensor with a shape and a type, but no storage. A subclass computes its values in `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def without_storage(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def is_mutating(operator: Any) -> bool:
    """Whether an operator that `__torch_dispatch__` was given writes to an argument."""
    return operator._schema.is_mutable


def map_instances(kind: type[_T], change: Callable[[_T], object], tree: Any) -> Any:
    """A copy of nested arguments, with `change` applied to each instance of `kind` in them."""
    return _pytree.tree_map_only(kind, change, tree)


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def extension_path() -> str:
    """The file of torch's own C extension. The libraries that it links to, such as OpenMP, can be found through it."""
    return torch._C.__file__
