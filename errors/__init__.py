"""Every error that a user can cause. Each derives from `Error` and from the fitting built-in."""


class Error(Exception):
    """Base class of this package's errors."""


class InvalidArgument(Error, ValueError):
    """An option or input has a value that cannot be used."""


class ModelNotFound(Error, FileNotFoundError):
    """The source names no model, or a file of the model is missing."""


class FileAccessError(Error, OSError):
    """A file could not be read or written."""


class DownloadFailed(Error, OSError):
    """The hub could not be reached, or refused the request."""


class BadCheckpoint(Error, ValueError):
    """A model file is damaged, inconsistent or not a model."""


class UnsupportedModel(BadCheckpoint):
    """An undamaged checkpoint uses an architecture or a feature that is not implemented."""


class ChatTemplateError(Error, ValueError):
    """A chat template is missing, is broken or rejects the messages."""


class PromptTooLong(InvalidArgument):
    """A prompt does not fit the context."""


class MissingTower(InvalidArgument):
    """A message has an image or a sound, and the model has no tower for it."""


class InvalidBatch(InvalidArgument):
    """A batch is malformed, or does not continue its sequences. The cache is unchanged."""


class CacheFull(Error, RuntimeError):
    """A batch needs more cells than are free. The cache is unchanged."""


class WindowLost(Error, RuntimeError):
    """Attention needs sliding-window cells that were released. The cache is unchanged."""


class OutOfMemory(Error, RuntimeError):
    """A GPU has too little free memory. The message says what is needed, what is free and what to lower."""


class BadSavedState(Error, ValueError):
    """A saved cache is damaged, belongs to another model or has a newer format. The live cache is unchanged."""


class NumericalError(Error, ArithmeticError):
    """The model produced NaN or infinite logits."""


class NotTraced(Error, KeyError):
    """A trace does not hold the path that is asked of it."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class MissingExtra(Error, ImportError):
    """An optional dependency is not installed."""
