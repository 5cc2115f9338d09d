"""The registry of architectures, and finding the one for a config or a file."""

import inspect
import sys
from typing import NamedTuple

from ...errors import InvalidArgument, UnsupportedModel
from ...model import Backbone, Config
from ...model.base import promise
from ..fields import Fields
from .base import Architecture
from .custom import PREFIX, as_class, custom_architecture, require_storable
from .gguf_format import GGUFFormat
from .hf_format import HFFormat

_BY_NAME: dict[str, Architecture] = {}
_REQUIRED = ("config_class", "model_class", "hf_model_types", "hf_class")

# Appended to the architecture's name if llama.cpp or transformers would run a file wrongly, so that they refuse it.
ONLY_HERE = "-for-gemma3n-only"


def register(architecture: Architecture) -> None:
    """From now on, models of this architecture load, convert and save. It replaces an earlier one of its name."""
    if not isinstance(architecture, Architecture):
        raise InvalidArgument(f"register takes an instance of a subclass of Architecture, not {architecture!r:.80}")
    missing = [name for name in _REQUIRED if not hasattr(architecture, name)]
    if missing:
        raise InvalidArgument(f"{type(architecture).__name__} must set {', '.join(missing)}")
    for other in registered():
        shared = set(other.hf_model_types) & set(architecture.hf_model_types)
        if shared and other.name != architecture.name:
            raise InvalidArgument(f"the model type {min(shared)!r} belongs to the architecture {other.name} already")
    _BY_NAME[architecture.name] = architecture


class _Subclass(NamedTuple):
    model_class: type[Backbone]
    parent: Architecture
    config_classes: dict[str, type[Config]]  # those that a file of it may name
    architectures: dict[str, Architecture]  # made so far, by the name of the config's class


_SUBCLASSES: dict[str, _Subclass] = {}  # by the name of the model's class


def register_subclass(model_class: type[Backbone], config_class: type[Config] | None) -> None:
    """It replaces an earlier class of its name, as when a notebook's cell runs again."""
    is_class = isinstance(model_class, type)
    parent = _parent(model_class) if is_class else None
    if parent is None or parent.model_class is model_class:
        raise InvalidArgument(f"register takes your own subclass of a model such as Gemma3n, not {model_class!r:.80}")
    try:
        inspect.signature(model_class).bind("a config")
    except TypeError:
        raise InvalidArgument(f"{model_class.__name__} must be built from its config alone, to be loaded") from None
    base = parent.config_class
    if config_class is not None and not (isinstance(config_class, type) and issubclass(config_class, base)):
        raise InvalidArgument(f"the config's class must derive from {base.__name__}, unlike {config_class!r:.80}")
    beside = vars(sys.modules[model_class.__module__]).values() if model_class.__module__ in sys.modules else ()
    imported = [each for each in beside if isinstance(each, type) and issubclass(each, base)]
    defined = [each for each in _descendants(base) if each.__module__ == model_class.__module__]
    candidates = [base, *defined, *imported, *([config_class] if config_class else [])]
    _SUBCLASSES[model_class.__name__] = _Subclass(model_class, parent, {cls.__name__: cls for cls in candidates}, {})
    promise(model_class)


def stored_config(model: Backbone) -> Config:
    """The model's config as a checkpoint has it. That of a registered subclass names its own architecture."""
    config = model.config
    subclass = _SUBCLASSES.get(type(model).__name__)
    if subclass is None or subclass.model_class is not type(model):
        if type(model) is not architecture_of(config).model_class and _parent(type(model)):
            name = type(model).__name__
            if subclass:
                raise InvalidArgument(
                    f"the model cannot be saved: {name} was defined again since it was built. "
                    "Call gemma3n.register(type(lm.model)), or load its state_dict into a model of the new class"
                )
            raise InvalidArgument(f"the model cannot be saved: it is a {name}. Call gemma3n.register({name}) first")
        return config
    require_storable(config)
    name = type(config).__name__
    if subclass.config_classes.get(name) is not type(config):
        subclass.config_classes[name] = type(config)
        subclass.architectures.pop(name, None)
    return as_class(config, _custom("the model", subclass.model_class.__name__, name).config_class)


def _descendants(cls: type[Config]) -> list[type[Config]]:
    """In the order of their definition, as far as they have one base."""
    return [each for child in cls.__subclasses__() for each in (child, *_descendants(child))]


def _parent(cls: type) -> Architecture | None:
    """The architecture of the nearest base that has one."""
    by_class = {architecture.model_class: architecture for architecture in registered()}
    return next((by_class[base] for base in cls.__mro__ if base in by_class), None)


def _custom(origin: object, model_name: str, config_name: str) -> Architecture:
    subclass = _SUBCLASSES.get(model_name)
    if subclass is None:
        raise UnsupportedModel(
            f"{origin} was saved from the class {model_name:.80}. In Python, define that class and its config, "
            f"call gemma3n.register({model_name:.80}), and load it again"
        )
    if config_name not in subclass.config_classes:
        raise UnsupportedModel(
            f"{origin} needs the config class {config_name:.80}. Call gemma3n.register({model_name}, {config_name:.80})"
        )
    if config_name not in subclass.architectures:
        made = custom_architecture(subclass.parent, subclass.model_class, subclass.config_classes[config_name])
        subclass.architectures[config_name] = made
    return subclass.architectures[config_name]


def registered() -> list[Architecture]:
    return list(_BY_NAME.values())


def architecture_of(config: Config) -> Architecture:
    """A user's own config class may have a name of its own, and still belongs to the architecture that it extends."""
    names = [vars(cls)["architecture"] for cls in type(config).__mro__ if "architecture" in vars(cls)]
    known = (name for name in names if name in _BY_NAME or name.startswith(PREFIX))
    return _named("the model", next(known, config.architecture))


def gguf_format_of(config: Config) -> GGUFFormat:
    """`architecture_of` for GGUF's code. The narrower type keeps that code from using the other format's members."""
    return architecture_of(config)


def hf_format_of(config: Config) -> HFFormat:
    """`architecture_of` for the code that reads and writes folders."""
    return architecture_of(config)


def gguf_architecture(metadata: Fields) -> GGUFFormat:
    return _named(metadata.origin, metadata.get("general.architecture", str).removesuffix(ONLY_HERE))


def hf_architecture(settings: Fields) -> HFFormat:
    """`settings` is the whole of config.json."""
    model_type = settings.get("model_type", str).removesuffix(ONLY_HERE)
    if model_type.startswith(PREFIX):
        return _named(settings.origin, model_type)
    for architecture in registered():
        if model_type in architecture.hf_model_types:
            return architecture
    raise _unsupported(settings.origin, model_type)


def _named(origin: object, name: str) -> Architecture:
    if name.startswith(PREFIX):
        model_name, _, config_name = name.removeprefix(PREFIX).partition("-")
        return _custom(origin, model_name, config_name)
    if name not in _BY_NAME:
        raise _unsupported(origin, name)
    return _BY_NAME[name]


def _unsupported(origin: object, name: str) -> UnsupportedModel:
    return UnsupportedModel(f"{origin} has the architecture {name!r}; supported: {', '.join(_BY_NAME)}")
