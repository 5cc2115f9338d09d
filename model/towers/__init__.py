"""What turns an image or a sound into embeddings for the text model. Start at sense.py, and then gemma3n.py."""

from .gemma3n import Hearing, HearingConfig, Sight, SightConfig
from .sense import ImageConfig, Sense, SenseConfig, SoundConfig

__all__ = ["Hearing", "HearingConfig", "ImageConfig", "Sense", "SenseConfig", "Sight", "SightConfig", "SoundConfig"]
