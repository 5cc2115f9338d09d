"""Checkpoints in and out."""

from .build import build_model
from .checkpoint import Checkpoint
from .source import open_checkpoint

__all__ = ["Checkpoint", "build_model", "open_checkpoint"]
