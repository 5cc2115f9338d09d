"""Warnings about a result that is written all the same."""

import warnings

from ..model import Config
from .architectures import architecture_of


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def warn_of_llama_cpp(config: Config) -> None:
    if broken := architecture_of(config).llama_cpp_assumes(config):
        warn(f"llama.cpp won't run this model correctly, though gemma3n will. It assumes {'; '.join(broken)}")


def warn_of_transformers(config: Config) -> None:
    if broken := architecture_of(config).transformers_assumes(config):
        warn(f"transformers won't load this model, though gemma3n will. It assumes {'; '.join(broken)}")
