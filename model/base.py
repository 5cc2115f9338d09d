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
    _as_written: ClassVar[dict[str, Any]]  # a class's own members, before anyone could patch them

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._as_written = dict(vars(cls))

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = name not in vars(self) or vars(self)[name] is not value
        super().__setattr__(name, value)
        is_read = not is_ours(type(self)) if name == "training" else name == "__class__" or not name.startswith("_")
        if is_new and is_read:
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
    has_promised = any(base.__name__ in ("Block", "Decoder") and is_ours(base) for base in type(module).__bases__)
    return has_promised or is_ours(type(module)) or type(module) in _PLAIN_LAYERS


def is_observed(module: nn.Module) -> bool:
    """Whether a hook or a patched method would notice if the module were not called."""
    everywhere = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or vars(module).get("_weights_hooks")
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
        or any(_is_patch_of(module, name) for name, value in vars(module).items() if callable(value))
        or any(map(_has_patch, own_classes(module)))
    )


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
