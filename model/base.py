"""The base of our modules, and what tells whether a module's Python can be skipped."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from ..kernels.torch_internals import HookTable, backward_hook_tables, forward_hook_tables

# torch's layers that treat each token by itself, and always alike.
_PLAIN_LAYERS = {nn.Identity, nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Sequential, nn.ModuleList}
_PLAIN_LAYERS |= {nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.GELU, nn.SiLU, nn.Mish, nn.ELU, nn.Softplus, nn.Tanh, nn.Sigmoid}
# The files of those that draw random numbers or keep statistics.
_TORCH_UNPREDICTABLE = {f"torch.nn.modules.{name}" for name in ("dropout", "batchnorm", "instancenorm")}
_Module = TypeVar("_Module", bound=nn.Module)


class Block(nn.Module):
    """An `nn.Module` whose output follows from its inputs, weights and attributes alone.

    Deriving directly from it, or from `Decoder`, is that promise. It lets the engine replay a step without the Python,
    and reuse a prefix.
    """

    _as_written: ClassVar[dict[str, Any]]  # a class's own members, before anyone could patch them

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._as_written = dict(vars(cls))


_promised: weakref.WeakSet[type] = weakref.WeakSet()  # the classes of models that have been registered


def promise(model_class: type) -> None:
    """Makes a `Block`'s promise for a model's class, and for the classes of the modules that it builds."""
    _promised.add(model_class)


def promised_classes(model: nn.Module) -> set[type]:
    """Of a registered model: its own class, and those of the modules that it is built with."""
    if type(model) not in _promised:
        return set()
    classes = {type(module) for module in without_weights(type(model), model.config).modules()}
    return {cls for cls in classes if cls.__module__ not in _TORCH_UNPREDICTABLE and cls is not nn.RReLU}


def without_weights(build: Callable[[Any], _Module], config: object) -> _Module:
    """A model on the meta device, where its weights take no memory."""
    try:
        with torch.device("meta"):
            return build(config)
    except (NotImplementedError, RuntimeError):  # a user's class reads the values of a tensor that it makes
        with torch.random.fork_rng(devices=[]):
            model = build(config)
    # Not `.to("meta")`, which would untie shared parameters.
    empty: dict[int, Any] = {id(each): each.to("meta") for each in model.buffers()}
    empty |= {id(each): nn.Parameter(each.to("meta"), each.requires_grad) for each in model.parameters()}
    return copy.deepcopy(model, empty)


def is_predictable(module: nn.Module) -> bool:
    """Whether its class is known to keep a `Block`'s promise."""
    if type(module) is nn.Dropout:
        return not (module.training and module.p)
    has_promised = any(base.__name__ in ("Block", "Decoder") and is_ours(base) for base in type(module).__bases__)
    return has_promised or is_ours(type(module)) or type(module) in _PLAIN_LAYERS


def is_observed(module: nn.Module) -> bool:
    """Whether a hook or a patched method would notice if the module were not called."""
    return any(forward_hooks(module)) or any(backward_hook_tables(module)) or is_patched(module)


def forward_hooks(module: nn.Module) -> tuple[HookTable, ...]:
    """The tables of the hooks that a call of it runs: torch's, and an attention module's own."""
    return *forward_hook_tables(module), vars(module).get("_attention_hooks", {})


def is_patched(module: nn.Module) -> bool:
    """Whether one of its methods has been replaced, on itself or on its class."""
    own_functions = (name for name, value in vars(module).items() if callable(value))
    return any(_is_patch_of(module, name) for name in own_functions) or any(map(_has_patch, own_classes(module)))


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Its attributes that are plain values, such as `eps`."""
    plain = int | float | str | tuple | None
    return {name: value for name, value in vars(module).items() if isinstance(value, plain)}


def own_classes(module: nn.Module) -> list[type]:
    return [cls for cls in type(module).__mro__ if cls not in (Block, nn.ModuleList, nn.Module, object)]


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith(f"{__package__}.")


def _is_patch_of(module: nn.Module, function: str) -> bool:
    """Another author's block may hold a function of its own, such as an activation."""
    return not isinstance(module, Block) or is_ours(type(module)) or hasattr(type(module), function)


def _has_patch(cls: type) -> bool:
    if issubclass(cls, Block):
        written = cls._as_written
        changed = (name for name, member in vars(cls).items() if callable(member) and member is not written.get(name))
        return any(name == "__call__" or not name.startswith("__") for name in changed)  # decorators add such methods
    # By its code, because `functools.wraps` copies the other names.
    code = getattr(vars(cls).get("forward"), "__code__", None)
    return "forward" in vars(cls) and (not code or code.co_qualname != f"{cls.__qualname__}.forward")
