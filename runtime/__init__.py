"""One loaded model with all that belongs to it. `LM`, the notebook tools and the server all work through it."""

from .runtime import Runtime

__all__ = ["Runtime"]
