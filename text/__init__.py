"""Tokenizers, chat templates and streamed text."""

from .chat import ChatTemplate
from .messages import Messages
from .stream import TextStream
from .tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Messages", "TextStream", "Tokenizer"]
