"""The registry of architectures, and finding the one for a config or a file."""

from ...errors import InvalidArgument, UnsupportedModel
from ...model import Config
from ..fields import Fields
from .base import Architecture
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


def registered() -> list[Architecture]:
    return list(_BY_NAME.values())


def architecture_of(config: Config) -> Architecture:
    return _named("the model", config.architecture)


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
    for architecture in registered():
        if model_type in architecture.hf_model_types:
            return architecture
    raise _unsupported(settings.origin, model_type)


def _named(origin: object, name: str) -> Architecture:
    if name not in _BY_NAME:
        raise _unsupported(origin, name)
    return _BY_NAME[name]


def _unsupported(origin: object, name: str) -> UnsupportedModel:
    return UnsupportedModel(f"{origin} has the architecture {name!r}; supported: {', '.join(_BY_NAME)}")
