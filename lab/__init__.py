"""Notebook tools: tracing, editing, steering, sessions, LoRA training and pictures. `LM` has a method for each."""

from ..convert import Adapter, ControlVector
from .lens import Lens
from .patching import Patching
from .session import Session
from .trace import Trace
from .tuning.training import Training, TrainingStep

__all__ = ["Adapter", "ControlVector", "Lens", "Patching", "Session", "Trace", "Training", "TrainingStep"]
