"""A tokenizer and a chat template from the files of a Hugging Face folder."""

from pathlib import Path
from typing import Any

from ...text import ChatTemplate, Tokenizer
from ...text.backends.sentencepiece_backend import SentencePieceBackend
from ...text.backends.tokenizers_backend import TokenizersBackend
from ...text.backends.world_backend import WORLD_FILE, WorldBackend
from ...text.files import read_bytes, read_text
from ..architectures import Architecture
from ..checkpoint import reading_tokenizer, special_tokens
from ..diagnose import diagnose
from ..fields import Fields

TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    WORLD_FILE,
)  # the first has every added token, so it is preferred
TOKENIZER_SIDE_FILES = (
    *TOKENIZER_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)
_MARKER_KEYS = ("bos_token", "eos_token", "pad_token", "unk_token", "additional_special_tokens", "extra_special_tokens")


def read_tokenizer(
    folder: Path, architecture: Architecture, settings: Fields, configs: list[Fields]
) -> Tokenizer | None:
    """`settings` is tokenizer_config.json. `configs` are the other files that may name BOS and EOS ids."""
    path = next((folder / name for name in TOKENIZER_FILES if (folder / name).exists()), None)
    if path is None:
        return None
    if impostor := diagnose(path):
        raise impostor
    settings = Fields(architecture.usual_markers, settings.origin).updated(
        {k: v for k, v in settings.values.items() if v is not None}
    )
    with reading_tokenizer(path):
        if path.name == WORLD_FILE:  # the ids in its configs are often another model's defaults
            return Tokenizer(WorldBackend.from_file(read_text(path)), None, [0], adds_bos=False)
        markers = {piece for key in _MARKER_KEYS for piece in _pieces(settings.raw(key))}
        if path.suffix == ".json":
            backend = TokenizersBackend.from_json(read_text(path), markers)
            adds_bos = backend.adds_bos
        else:
            backend = SentencePieceBackend.from_model(read_bytes(path), _added_tokens(folder, settings), markers)
            adds_bos = True

    def ids(role: str) -> list[int]:
        named = [backend.controls[p] for p in _pieces(settings.raw(f"{role}_token")) if p in backend.controls]
        key = f"{role}_token_id"
        return named + [token for config in configs for token in special_tokens(folder, config, key, backend.size)]

    bos_id = next(iter(ids("bos")), backend.controls.get("<bos>"))
    adds_bos = architecture.always_adds_bos or settings.get("add_bos_token", bool, adds_bos)
    # Only a conversion uses the pad token, and configs often give -1 or another id that does not exist.
    pads = [backend.controls.get(piece) for piece in _pieces(settings.raw("pad_token"))]
    pad_id = next(iter(pads), backend.controls.get("<pad>"))
    return Tokenizer(backend, bos_id, ids("eos"), adds_bos, pad_id, architecture.always_adds_eos)


def side_file_stamps(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and time of each of the tokenizer's files, to tell later whether they are still those that were read."""
    found = {name: (folder / name).stat() for name in TOKENIZER_SIDE_FILES if (folder / name).is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in found.items()}


def read_chat_template(folder: Path, settings: Fields) -> ChatTemplate | None:
    if (path := folder / TEMPLATE_FILE).exists():
        if impostor := diagnose(path):
            raise impostor
        return ChatTemplate.read(path)
    if "chat_template" not in settings:
        settings = Fields.from_json(folder / "chat_template.json", optional=True)
    if isinstance(settings.raw("chat_template"), list):
        named = [Fields(entry, settings.origin) for entry in settings.items("chat_template", dict)]
        source = next((entry.get("template", str) for entry in named if entry.raw("name") == "default"), "")
    else:
        source = settings.get("chat_template", str, "")
    return ChatTemplate(source) if source else None


def _pieces(value: Any) -> list[str]:
    """Tokens are written as a string, as {"content": string}, or as a list or mapping of those."""
    if isinstance(value, dict):
        return _pieces(value.get("content", list(value.values())))
    if isinstance(value, list):
        return [piece for item in value for piece in _pieces(item)]
    return [value] if isinstance(value, str) else []


def _added_tokens(folder: Path, settings: Fields) -> dict[int, tuple[str, bool]]:
    plain = Fields.from_json(folder / "added_tokens.json", optional=True)
    described = settings.get("added_tokens_decoder", dict, {})
    return {plain.get(piece, int): (piece, False) for piece in plain.values} | {
        int(token): (entry["content"], bool(entry.get("special"))) for token, entry in described.items()
    }
