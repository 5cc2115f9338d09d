"""Giving a model that exists a new config.

Modules copy their settings from the config when they are built. So the model is built twice more, without weights, from
the old config and from the new one. The difference between those two is what has to change in the real one.
"""

from typing import Any

import torch
from torch import nn

from ..errors import InvalidArgument
from .base import settings_of
from .config import Config
from .weights import Matrix


def apply_config(model: nn.Module, old: Config, new: object) -> None:
    """Updates the settings of the model's modules. Refuses, with nothing changed, a config that needs other weights."""
    if not isinstance(new, Config) or type(new) is not type(old):
        raise InvalidArgument(f"this model's config must be a {type(old).__name__}, not a {type(new).__name__}")
    with torch.device("meta"):
        before = type(model)(old)
        after = type(model)(new)
    _require_structure(model, _structure(before), _structure(after))

    old_modules = dict(before.named_modules())
    real_modules = dict(model.named_modules(remove_duplicate=False))
    updates: list[tuple[nn.Module, str, Any]] = []
    for path, module in after.named_modules():
        if path not in old_modules:
            continue
        old_settings = settings_of(old_modules[path])
        for name, value in settings_of(module).items():
            if value == old_settings.get(name) or name.startswith("_"):
                continue
            if not hasattr(real_modules.get(path), name):
                raise InvalidArgument(f"the new config changes {path}.{name}, but that module has been replaced")
            updates.append((real_modules[path], name, value))
    for module, name, value in updates:
        setattr(module, name, value)


def _structure(model: nn.Module) -> dict[str, object]:
    """The class of each module and the shape of each weight, by path."""
    structure: dict[str, object] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        structure[path] = f"a {type(module).__name__}"
        for name, weight in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            shape = module.shape if isinstance(module, Matrix) and name == "weight" else weight.shape
            structure[f"{path}.{name}"] = f"of shape {list(shape)}"
    head, table = (getattr(getattr(model, name, None), "weight", None) for name in ("lm_head", "embed_tokens"))
    structure["the head"] = "tied" if head is table else "untied"
    return structure


def _require_structure(model: nn.Module, before: dict[str, object], after: dict[str, object]) -> None:
    real = _structure(model)
    for path in before | after:
        if after.get(path) not in (before.get(path), real.get(path)):
            raise InvalidArgument(
                f"under the new config {path} is {after.get(path, 'absent')}, but in the model it is "
                f"{real.get(path, 'absent')}. Change the modules first, or build a new model from that config"
            )
