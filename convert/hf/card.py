"""A licence and an origin as a folder has them: in the YAML header of its model card, and in files such as LICENSE."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import Error
from ...files.reading import read_text
from ..provenance import MAX_NOTICE_BYTES, NOTICE_NAME, Provenance

CARD = "README.md"
_HEADER = re.compile(r"\A\s*---[ \t]*\n(.*?\n)?---[ \t]*(?:\n|\Z)", re.DOTALL)
_TEXT_FIELDS = ("license", "license_name", "license_link", "source_url")


def folder_provenance(folder: Path) -> Provenance:
    """It never keeps a model from loading, so it passes over what it cannot read."""
    header, _ = _split(_text(folder / CARD))
    notices = {path.name: _text(path) for path in sorted(folder.iterdir()) if NOTICE_NAME.fullmatch(path.name)}
    return Provenance(
        **{name: ",".join(_names(header.get(name))) for name in _TEXT_FIELDS},
        base_models=tuple(_names(header.get("base_model"))),
        notices={name: text for name, text in notices.items() if text},
    )


def card_header(provenance: Provenance) -> dict[str, Any]:
    header: dict[str, Any] = {name: getattr(provenance, name) for name in _TEXT_FIELDS}
    if "," in provenance.license:  # as llama.cpp joins several
        header["license"] = provenance.license.split(",")
    header["base_model"] = list(provenance.base_models)
    return {key: value for key, value in header.items() if value}


def card_text(header: dict[str, Any], body: str) -> str:
    import yaml

    return f"---\n{yaml.safe_dump(header, sort_keys=False, allow_unicode=True)}---\n{body}"


def provenance_files(provenance: Provenance, destination: Path) -> dict[str, bytes]:
    """By name. A card that is already at the destination keeps its text, and gets this model's licence and origin."""
    files = _notice_files(provenance, destination)
    own = card_header(provenance)
    if own:
        card = destination / CARD
        header, body = _split(read_text(card) if card.exists() else "")
        others = {key: value for key, value in header.items() if key not in (*_TEXT_FIELDS, "base_model")}
        files[CARD] = card_text(own | others, body).encode()
    return files


def _notice_files(provenance: Provenance, destination: Path) -> dict[str, bytes]:
    """By name. Other terms that are at the destination may be the user's own, so they are not replaced."""
    files = {}
    for name, text in provenance.notices.items():
        path = destination / name
        while path.exists() and _text(path) != text:
            path = path.with_stem(f"{path.stem}-source")
        files[path.name] = text.encode(errors="replace")
    return files


def _text(path: Path) -> str:
    with suppress(OSError, Error):
        if path.is_file() and path.stat().st_size <= MAX_NOTICE_BYTES:
            try:
                return read_text(path)
            except Error:  # an old licence may have a copyright sign in Latin-1
                return path.read_text(errors="replace", encoding="utf-8")
    return ""


def _split(card: str) -> tuple[dict[str, Any], str]:
    """Its header, and the rest."""
    found = _HEADER.match(card)
    if found is None:
        return {}, card
    import yaml

    with suppress(yaml.YAMLError, ValueError, RecursionError):
        header = yaml.safe_load(found[1] or "")
        if isinstance(header, dict):
            return header, card[found.end() :]
    return {}, card


def _names(value: object) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str) and each]
