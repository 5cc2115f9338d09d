"""From images and sound to a prompt's embeddings. Pillow, soundfile and soxr are imported when they are needed."""

from .senses import Senses
from .sources import require_libraries

__all__ = ["Senses", "require_libraries"]
