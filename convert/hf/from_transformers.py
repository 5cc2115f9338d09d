"""Takes over a tokenizer object of transformers."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...errors import InvalidArgument
from ...text import ChatTemplate, Tokenizer
from ..architectures.llama import LlamaFiles
from ..fields import Fields
from .tokenizer import read_chat_template, read_tokenizer


def tokenizer_from_transformers(theirs: Any) -> tuple[Tokenizer, ChatTemplate | None]:
    """It gives the same ids, with a BOS exactly if the original adds one."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        theirs.save_pretrained(folder)
        settings = Fields.from_json(folder / "tokenizer_config.json", optional=True)
        adds_bos = theirs.bos_token_id is not None and theirs.encode("a")[:1] == [theirs.bos_token_id]
        tokenizer = read_tokenizer(folder, LlamaFiles(), settings.updated({"add_bos_token": adds_bos}), [])
        if tokenizer is None:
            raise InvalidArgument(
                f"this {type(theirs).__name__} has neither a tokenizer.json nor a SentencePiece model"
            )
        return tokenizer, read_chat_template(folder, settings)
