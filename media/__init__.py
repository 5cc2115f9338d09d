"""From images and sound to a prompt's embeddings. Pillow, soundfile and soxr are imported when they are needed."""

from .sources import require_libraries
from .towers import Towers

__all__ = ["Towers", "require_libraries"]
