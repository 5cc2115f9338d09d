"""Runs requests over the cache: generating, scoring and embedding. Start at engine.py."""

from .batch import Batch
from .context import Context
from .engine import Engine
from .options import Options
from .results import Generation, Piece

__all__ = ["Batch", "Context", "Engine", "Generation", "Options", "Piece"]
