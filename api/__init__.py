"""The names that `gemma3n` exports."""

import importlib
from typing import TYPE_CHECKING, Any

from ..errors import (
    BadCheckpoint,
    BadSavedState,
    CacheFull,
    ChatTemplateError,
    DownloadFailed,
    Error,
    FileAccessError,
    InvalidArgument,
    InvalidBatch,
    MissingExtra,
    MissingTower,
    ModelNotFound,
    NotTraced,
    NumericalError,
    OutOfMemory,
    PromptTooLong,
    UnsupportedModel,
    WindowLost,
)

if TYPE_CHECKING:
    from ..engine.batch import Batch
    from ..engine.context import Context
    from ..engine.results import Generation, Piece
    from ..lab import Adapter, ControlVector, Lens, Patching, Session, Trace, Training, TrainingStep
    from ..text.prompt import Prompt, Span
    from .conversion import Conversion, convert_model
    from .lm import LM
    from .loading import from_model, load

    __version__: str

# These import torch, which `gemma3n --help` should not wait for.
_LAZY = {
    "LM": ".lm",
    **dict.fromkeys(("from_model", "load"), ".loading"),
    **dict.fromkeys(("Prompt", "Span"), "..text.prompt"),
    **dict.fromkeys(("Conversion", "convert_model"), ".conversion"),
    "Batch": "..engine.batch",
    "Context": "..engine.context",
    **dict.fromkeys(("Generation", "Piece"), "..engine.results"),
    **dict.fromkeys(("Adapter", "ControlVector", "Lens", "Patching", "Session", "Trace"), "..lab"),
    **dict.fromkeys(("Training", "TrainingStep"), "..lab"),
}

__all__ = [
    "LM",
    "Adapter",
    "BadCheckpoint",
    "BadSavedState",
    "Batch",
    "CacheFull",
    "ChatTemplateError",
    "Context",
    "ControlVector",
    "Conversion",
    "DownloadFailed",
    "Error",
    "FileAccessError",
    "Generation",
    "InvalidArgument",
    "InvalidBatch",
    "Lens",
    "MissingExtra",
    "MissingTower",
    "ModelNotFound",
    "NotTraced",
    "NumericalError",
    "OutOfMemory",
    "Patching",
    "Piece",
    "Prompt",
    "PromptTooLong",
    "Session",
    "Span",
    "Trace",
    "Training",
    "TrainingStep",
    "UnsupportedModel",
    "WindowLost",
    "convert_model",
    "from_model",
    "load",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)
