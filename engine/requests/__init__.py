"""The kinds of request. Each says which outputs it needs from a step, and takes them."""

from .base import EngineRequest, Needs, StepOutput
from .embedding import EmbeddingRequest
from .generation import GenerationRequest

__all__ = ["EmbeddingRequest", "EngineRequest", "GenerationRequest", "Needs", "StepOutput"]
