"""Batches, contexts, scheduling, sampling and speculation."""

from .batch import Batch
from .context import Context
from .engine import Engine
from .options import Options
from .request import Generation, Piece

__all__ = ["Batch", "Context", "Engine", "Generation", "Options", "Piece"]
