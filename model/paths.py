"""Module paths as addresses. In a pattern, `*` stays within one part of a path, and `**` spans any number."""

import difflib
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial

from torch import Tensor, nn

from ..errors import InvalidArgument
from .attention import Attending, LayerTokens
from .backbone import Backbone

Hook = Callable[[Tensor], Tensor | None]
# What a path may end with, beside a module's name.
INPUT, SCORES, WEIGHTS = ENDINGS = (".input", ".scores", ".weights")


def addressed(model: nn.Module, patterns: Iterable[str], wildcards_match_weights: bool = False) -> list[str]:
    """The paths that match. Only a pattern with one of the `ENDINGS` matches a path with it."""
    named = model.named_modules(remove_duplicate=False)
    modules = {path: module for path, module in named if path and not isinstance(module, nn.ModuleList)}
    attending = [path for path, module in modules.items() if isinstance(module, Attending)]
    by_ending = {
        "": list(modules),
        WEIGHTS: [path + WEIGHTS for path in attending],
        SCORES: [path + SCORES for path in attending],
        INPUT: [path + INPUT for path in modules],
    }
    chosen: set[str] = set()
    for pattern in patterns:
        ending = ending_of(str(pattern))
        others = by_ending[WEIGHTS] if wildcards_match_weights and not ending else []
        chosen.update(select([pattern], by_ending[ending] + others))
    return [path for paths in by_ending.values() for path in paths if path in chosen]


def ending_of(path: str) -> str:
    return next((ending for ending in ENDINGS if path.endswith(ending)), "")


@contextmanager
def hooked(model: nn.Module, path: str, hook: Hook) -> Iterator[None]:
    """The hook gets what the path names, with its batch axis, and may return something in its place."""
    ending = ending_of(path)
    module = model.get_submodule(path.removesuffix(ending))
    with _at_own_place(model, path, hook) as own_hook:
        if ending == INPUT:
            handle = module.register_forward_pre_hook(partial(_on_input, path, own_hook))
        elif ending:
            assert isinstance(module, Attending)
            handle = module.register_attention_hook("scores" if ending == SCORES else "weights", own_hook)
        else:
            handle = module.register_forward_hook(lambda module, args, output: own_hook(output))
        with handle:
            yield


def layer_of(path: str) -> int | None:
    """The place in `model.layers` that the path lies in, if any."""
    match = re.match(r"layers\.(\d+)", path)
    return int(match[1]) if match else None


def attention_weights_path(layer: int) -> str:
    return f"layers.{layer}.self_attn{WEIGHTS}"


def batch_axis(path: str, model: nn.Module) -> int:
    """1 in an output that has residual streams first, and otherwise 0."""
    return 1 if isinstance(model, Backbone) and model.has_streams(path) else 0


def token_axis(path: str, model: nn.Module) -> int:
    """Once the batch's axis is gone. In attention's scores and weights, it is that of the queries."""
    return 1 if ending_of(path) in (SCORES, WEIGHTS) else batch_axis(path, model)


def _on_input(path: str, hook: Hook, module: nn.Module, args: tuple) -> tuple | None:
    if not args or not isinstance(args[0], Tensor):
        raise InvalidArgument(f"{path} names nothing: that module is not called with a tensor first")
    edited = hook(args[0])
    return None if edited is None else (edited, *args[1:])


@contextmanager
def _at_own_place(model: nn.Module, path: str, hook: Hook) -> Iterator[Hook]:
    """One layer may stand at several places. The hook that this gives acts only at the place that the path names."""
    place = layer_of(path)
    layers = list(model.layers) if isinstance(model, Backbone) else []
    if place is None or not layers or layers.count(layers[place]) == 1:
        yield hook
        return
    present = threading.local()

    def note_place(module: nn.Module, args: tuple) -> None:
        present.place = next((arg.layer for arg in args if isinstance(arg, LayerTokens)), place)

    with layers[place].register_forward_pre_hook(note_place, prepend=True):
        yield lambda x: hook(x) if getattr(present, "place", place) == place else None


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
