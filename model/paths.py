"""Module paths as addresses. In a pattern, `*` stays within one part of a path, and `**` spans any number."""

import difflib
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..errors import InvalidArgument
from .attention import Attending
from .backbone import Backbone

_WEIGHTS = ".weights"


def addressable(model: nn.Module) -> list[str]:
    """The paths of the modules that have an output, and then those of the attention weights."""
    modules = {path: m for path, m in model.named_modules() if path and not isinstance(m, nn.ModuleList)}
    return [*modules, *(path + _WEIGHTS for path, module in modules.items() if isinstance(module, Attending))]


def hook_output(model: nn.Module, path: str, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """The hook gets what the path names, with its batch axis, and may return something in its place."""
    if is_attention_weights(path):
        owner = model.get_submodule(path.removesuffix(_WEIGHTS))
        if isinstance(owner, Attending):
            return owner.register_weights_hook(hook)
    return model.get_submodule(path).register_forward_hook(lambda module, args, output: hook(output))


def attention_weights_path(layer: int) -> str:
    return f"layers.{layer}.self_attn{_WEIGHTS}"


def is_attention_weights(path: str) -> bool:
    return path.endswith(_WEIGHTS)


def batch_axis(path: str, model: nn.Module) -> int:
    """1 in an output that has residual streams first, and otherwise 0. The tokens' axis follows it."""
    return 1 if isinstance(model, Backbone) and model.has_streams(path) else 0


def select(patterns: Iterable[str], paths: Collection[str], among: str = "module", anywhere: bool = False) -> list[str]:
    """The paths that match, in their own order. With `anywhere`, a pattern may leave out the start of a path."""
    chosen: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InvalidArgument(f'a pattern is text such as "layers.*.mlp", not {pattern!r:.80}')
        parts = pattern.split(".")
        if anywhere:
            parts.insert(0, "**")
        found = [path for path in paths if _matches(parts, path.split("."))]
        if not found:
            raise InvalidArgument(f"{pattern!r} matches no {among}. Nearby: {', '.join(neighbours(pattern, paths))}")
        chosen.update(found)
    return [path for path in paths if path in chosen]


def neighbours(pattern: str, paths: Collection[str]) -> list[str]:
    """Paths that are spelled like the pattern, or that end like it."""
    if not any(part.isdecimal() for part in pattern.split(".")):
        paths = dict.fromkeys(".".join("*" if p.isdecimal() else p for p in path.split(".")) for path in paths)

    def likeness(path: str) -> float:
        whole = difflib.SequenceMatcher(None, pattern, path)
        last_part = difflib.SequenceMatcher(None, pattern.rpartition(".")[2], path.rpartition(".")[2])
        return whole.ratio() + last_part.ratio()

    return sorted(paths, key=likeness, reverse=True)[:4]


def _matches(pattern: list[str], path: list[str]) -> bool:
    if pattern[:1] == ["**"]:
        return any(_matches(pattern[1:], path[skipped:]) for skipped in range(len(path) + 1))
    if not pattern or not path:
        return pattern == path
    return fnmatchcase(path[0], pattern[0]) and _matches(pattern[1:], path[1:])
