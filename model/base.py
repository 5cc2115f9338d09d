"""The base of our modules, and what tells whether a module's Python can be skipped."""

from typing import Any, ClassVar

from torch import nn

# torch's layers that treat each token by itself, and always alike.
_PLAIN_LAYERS = {nn.Identity, nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Sequential, nn.ModuleList}
_PLAIN_LAYERS |= {nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.GELU, nn.SiLU, nn.Mish, nn.ELU, nn.Softplus, nn.Tanh, nn.Sigmoid}


class Block(nn.Module):
    """An `nn.Module` whose output follows from its inputs, weights and attributes alone.

    Deriving directly from it, or from `Decoder`, is that promise. It lets the engine replay a step without the Python,
    and reuse a prefix.
    """

    latest_change: ClassVar[object] = None  # a new object whenever an attribute of any block changes
    _changed: object = None  # the same, for this one

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = name not in vars(self) or vars(self)[name] is not value
        super().__setattr__(name, value)
        if is_new and name != "training" and (name == "__class__" or not name.startswith("_")):
            self._announce()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._announce()

    def _announce(self) -> None:
        self._changed = Block.latest_change = object()


def is_predictable(module: nn.Module) -> bool:
    """Whether its class is known to keep a `Block`'s promise."""
    if type(module) is nn.Dropout:
        return not (module.training and module.p)
    has_promised = any(base.__name__ in ("Block", "Decoder") and _is_ours(base) for base in type(module).__bases__)
    return has_promised or _is_ours(type(module)) or type(module) in _PLAIN_LAYERS


def is_observed(module: nn.Module) -> bool:
    """Whether a hook or a patched method would notice if the module were not called."""
    everywhere = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
        or any(map(callable, vars(module).values()))
        or any(_is_patched(cls, *entry) for cls in own_classes(module) for entry in vars(cls).items())
    )


def own_classes(module: nn.Module) -> list[type]:
    return [cls for cls in type(module).__mro__ if cls not in (Block, nn.ModuleList, nn.Module, object)]


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith(f"{__package__}.")


def _is_patched(cls: type, name: str, method: object) -> bool:
    if not callable(method) or (name != "forward" and cls.__module__.startswith("torch.")):  # which decorates others
        return False
    code = getattr(method, "__code__", None)  # by its code, because `functools.wraps` copies the other names
    return not code or code.co_qualname != f"{cls.__qualname__}.{name}"
