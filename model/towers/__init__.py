"""What turns an image or a sound into embeddings for the text model. Start at gemma3n.py."""

from .gemma3n import Hearing, HearingConfig, Sense, SenseConfig, Sight, SightConfig

__all__ = ["Hearing", "HearingConfig", "Sense", "SenseConfig", "Sight", "SightConfig"]
