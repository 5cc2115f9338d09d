"""Errors for files that are not what their names say, such as Git LFS pointers and saved web pages."""

from pathlib import Path

from ..errors import BadCheckpoint, UnsupportedModel
from ..files.reading import read_bytes

PICKLE_ADVICE = "which is never loaded because it can run code. Use a safetensors or GGUF copy of the model"

_SIGNATURES: list[tuple[tuple[bytes, ...], str]] = [
    ((b"version https://git-lfs",), "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository"),
    (
        (b"<!doctype", b"<html", b"<head", b"<?xml"),
        "is a saved web page. Download the file itself: on Hugging Face its address has /resolve/, not /blob/",
    ),
    ((b"pk\x03\x04", b"\x80\x02"), f"is a zip archive or a pickled PyTorch checkpoint, {PICKLE_ADVICE}"),
    ((b"lmgg", b"fmgg", b"tjgg"), "is in the GGML format that preceded GGUF. Download a GGUF of the model"),
]
_UNREAD_TOKENIZER_FILES = ("vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model", "tekken.json")


def diagnose(path: Path) -> BadCheckpoint | None:
    """The error that says what the file really is, if its first bytes tell."""
    start = read_bytes(path, 256)
    if not start:
        return BadCheckpoint(f"{path} is empty. Download it again")
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for magics, explanation in _SIGNATURES:
        if start.startswith(magics):
            return BadCheckpoint(f"{path} {explanation}")
    return None


def cut_short(path: Path, needed: int, size: int) -> BadCheckpoint:
    return BadCheckpoint(
        f"{path} is truncated or damaged: it needs at least {needed:,} bytes but has {size:,}. Download it again"
    )


def refuse_unread_tokenizer(origin: Path) -> None:
    """For a model in which we found no tokenizer. A conversion must not lose one that is in another format."""
    for name in _UNREAD_TOKENIZER_FILES:
        if (origin / name).is_file():
            raise UnsupportedModel(
                f"the result would have no tokenizer, because {origin / name} is in a format that is not supported. "
                "transformers' `AutoTokenizer.from_pretrained(folder).save_pretrained(folder)` adds a tokenizer.json"
            )
