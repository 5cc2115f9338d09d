"""Gemma 3n in plain PyTorch modules. Start with `gemma3n.load`.

This folder is installed as `gemma3n` itself, with each source folder beneath it. `api/__init__.py` lists the names.
"""

from typing import TYPE_CHECKING

from gemma3n import api

if TYPE_CHECKING:
    from gemma3n.api import *  # noqa: F403

    __version__: str
else:
    __all__ = api.__all__

    def __getattr__(name: str) -> object:
        if name == "__version__":
            from importlib.metadata import version

            return version("gemma3n-torch")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "__version__"})
