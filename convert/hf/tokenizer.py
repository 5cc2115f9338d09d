"""Reads the tokenizer and the chat template of a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

from ...errors import UnsupportedModel
from ...files.reading import read_bytes, read_text
from ...text import ChatTemplate, Tokenizer
from ...text.backends.sentencepiece_backend import SentencePieceBackend
from ...text.backends.tokenizers_backend import TokenizersBackend
from ...text.backends.world_backend import WORLD_FILE, WorldBackend
from ..architectures import HFFormat
from ..checkpoint import reading_tokenizer, special_tokens
from ..diagnose import diagnose
from ..fields import Fields
from .sentence_transformers import MODULES

TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", WORLD_FILE)  # the first is preferred: it has every added token
# The settings of transformers' BertTokenizer, and the keys of its normalizer that they replace.
_BERT_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
TOKENIZER_SIDE_FILES = (
    *TOKENIZER_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)
_MARKER_KEYS = ("bos_token", "eos_token", "pad_token", "unk_token", "additional_special_tokens", "extra_special_tokens")


def read_tokenizer(folder: Path, architecture: HFFormat, settings: Fields, configs: list[Fields]) -> Tokenizer | None:
    """`settings` is tokenizer_config.json. `configs` are the other files that may name BOS and EOS ids."""
    path = next((folder / name for name in TOKENIZER_FILES if (folder / name).exists()), None)
    if path is None:
        return None
    error = diagnose(path)
    if error:
        raise error
    stated = {key: value for key, value in settings.values.items() if value is not None}
    settings = Fields(architecture.usual_markers | stated, settings.origin)
    with reading_tokenizer(path):
        if path.name == WORLD_FILE:  # the ids in its configs are often another model's defaults
            return Tokenizer(WorldBackend.from_file(read_text(path)), None, [0], adds_bos=False)
        markers = {piece for key in _MARKER_KEYS for piece in _pieces(settings.raw(key))}
        if path.suffix == ".json":
            text = _with_bert_settings(read_text(path), settings)
            backend = TokenizersBackend.from_json(text, markers)
            before, after = backend.wrapping()
            if (folder / MODULES).exists():
                _require_agreement(json.loads(text), settings, before + after)
            adds_bos = bool(before)
        else:
            backend = SentencePieceBackend.from_model(read_bytes(path), _added_tokens(folder, settings), markers)
            adds_bos = True
            after = []

    def ids(role: str) -> list[int]:
        named = [backend.controls[p] for p in _pieces(settings.raw(f"{role}_token")) if p in backend.controls]
        key = f"{role}_token_id"
        return named + [token for config in configs for token in special_tokens(folder, config, key, backend.size)]

    bos_id = next(iter(ids("bos")), backend.controls.get("<bos>"))
    adds_bos = architecture.always_adds_bos or settings.get("add_bos_token", bool, adds_bos)
    # Only a conversion uses the pad token, and configs often give -1 or another id that does not exist.
    pads = [backend.controls.get(piece) for piece in _pieces(settings.raw("pad_token"))]
    pad_id = next(iter(pads), backend.controls.get("<pad>"))
    eos_ids = ids("eos")
    adds_eos = architecture.always_adds_eos
    # An EOS after a prompt would end the reply before it began, so of the decoders only an embedder gets one.
    if not adds_eos and (folder / MODULES).exists():
        if len(after) > 1:
            raise UnsupportedModel(f"{path} ends each text with {len(after)} tokens; only one is supported")
        eos_ids = after + eos_ids
        adds_eos = bool(after) or settings.get("add_eos_token", bool, False)
    return Tokenizer(backend, bos_id, eos_ids, adds_bos, pad_id, adds_eos)


def side_file_stamps(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and time of each of the tokenizer's files, to tell later whether they are still those that were read."""
    found = {name: (folder / name).stat() for name in TOKENIZER_SIDE_FILES if (folder / name).is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in found.items()}


def read_chat_template(folder: Path, settings: Fields) -> ChatTemplate | None:
    path = folder / TEMPLATE_FILE
    if path.exists():
        error = diagnose(path)
        if error:
            raise error
        return ChatTemplate.read(path)
    if "chat_template" not in settings:
        settings = Fields.from_json(folder / "chat_template.json", optional=True)
    if isinstance(settings.raw("chat_template"), list):
        named = [Fields(entry, settings.origin) for entry in settings.items("chat_template", dict)]
        source = next((entry.get("template", str) for entry in named if entry.raw("name") == "default"), "")
    else:
        source = settings.get("chat_template", str, "")
    return ChatTemplate(source) if source else None


def _with_bert_settings(text: str, settings: Fields) -> str:
    """A tokenizer.json's text. For BERT, transformers lets tokenizer_config.json overrule it."""
    given = [key for key in _BERT_KEYS if key in settings]
    if not given or not settings.get("tokenizer_class", str, "BertTokenizer").startswith("BertTokenizer"):
        return text
    document = json.loads(text)
    normalizer = document.get("normalizer") or {}
    if normalizer.get("type") != "BertNormalizer":
        return text
    normalizer.update({_BERT_KEYS[key]: settings.get(key, bool) for key in given})
    return json.dumps(document)


def _require_agreement(document: dict[str, Any], settings: Fields, wrapping: list[int]) -> None:
    """Refuses a tokenizer_config.json for which transformers would change an embedder's tokenizer.json.

    wrapping: the ids that tokenizer.json puts around a text.
    """
    advice = "Load the tokenizer with transformers and save it again"
    added = {token["content"]: token["id"] for token in document.get("added_tokens") or []}
    for entry in settings.get("added_tokens_decoder", dict, {}).values():
        piece = entry["content"]
        if piece not in added and not entry.get("special"):  # a special token is never matched in a text
            raise UnsupportedModel(f"{settings.origin} adds the token {piece!r:.40}, unlike tokenizer.json. {advice}")
    if not settings.get("tokenizer_class", str, "").startswith("BertTokenizer") or len(wrapping) != 2:
        return
    for key, token in zip(("cls_token", "sep_token"), wrapping, strict=True):
        if any(added.get(piece, token) != token for piece in _pieces(settings.raw(key))):
            raise UnsupportedModel(f"{settings.origin} has another {key} than tokenizer.json. {advice}")


def _pieces(value: Any) -> list[str]:
    """Tokens are written as a string, as {"content": string}, or as a list or mapping of those."""
    if isinstance(value, dict):
        return _pieces(value.get("content", list(value.values())))
    if isinstance(value, list):
        return [piece for item in value for piece in _pieces(item)]
    return [value] if isinstance(value, str) else []


def _added_tokens(folder: Path, settings: Fields) -> dict[int, tuple[str, bool]]:
    """The piece of each added id, and whether it is special."""
    plain = Fields.from_json(folder / "added_tokens.json", optional=True)
    described = settings.get("added_tokens_decoder", dict, {})
    added = {plain.get(piece, int): (piece, False) for piece in plain.values}
    for token, entry in described.items():
        added[int(token)] = (entry["content"], bool(entry.get("special")))
    return added
