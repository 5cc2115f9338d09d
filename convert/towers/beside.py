"""Finds the projector (mmproj) that belongs to a GGUF model, in a folder that may hold other models too."""

from contextlib import suppress
from pathlib import Path

from ...errors import Error, InvalidArgument
from ...files.reading import read_bytes
from ..architectures import gguf_architecture
from ..gguf.file import MAGIC, GGUFFile
from ..gguf.read import side_file_kind
from ..gguf.write import encoded
from .projector import choose_projector, family, has_tower

_PROJECTOR_MARK = b"general.architecture" + encoded("clip")


def projectors_in(folder: Path, kind: str) -> list[str]:
    """The names of the files that may hold a tower of that kind."""
    return [path.name for path in sorted(folder.glob("*.gguf")) if _may_hold(path, kind)]


def projector_beside(model: Path, kind: str) -> Path | None:
    """The projector that has the model's name, or else an unnamed one that fits no other model in the folder."""
    projectors = projectors_in(model.parent, kind)
    if not projectors:
        return None
    own = [name for name in projectors if family(name) == family(model.name)]
    if not own:
        rivals = _rivals(model)
        # A renamed model still has its name in its metadata.
        stated_name = family(GGUFFile(model).fields.get("general.name", str, ""))
        unclaimed = [name for name in projectors if family(name) not in map(family, rivals)]
        own = [name for name in unclaimed if stated_name and family(name) == stated_name]
        if not own:
            own = [name for name in unclaimed if _names_no_model(name)]
            _require_sole_claim(model, own, rivals, projectors)
    chosen = choose_projector(model.name, own)
    return model.with_name(chosen) if chosen else None


def _names_no_model(projector: str) -> bool:
    return "mmproj" not in projector.lower() or not family(projector)


def _require_sole_claim(model: Path, unnamed: list[str], rivals: list[str], projectors: list[str]) -> None:
    """Refuses to guess if an unnamed projector could also belong to a model that has none of its own."""
    without_own = [rival for rival in rivals if family(rival) not in map(family, projectors)]
    if unnamed and without_own:
        raise InvalidArgument(
            f"{unnamed[0]} may be the projector of {model.name} or of {without_own[0]}. Name it with --media "
            "(in Python, media=), or rename it to mmproj- and the name of its model"
        )


def _rivals(model: Path) -> list[str]:
    """The other models in its folder that the same projectors would fit."""
    others = [path for path in sorted(model.parent.glob("*.gguf")) if family(path.name) != family(model.name)]
    own = _architecture_and_width(model)
    return [path.name for path in others if _architecture_and_width(path) == own]


def _architecture_and_width(path: Path) -> tuple[str, int] | None:
    """A model's architecture and width. None for any other file."""
    with suppress(Error):
        fields = GGUFFile(path).fields if path.is_file() else None
        if fields and side_file_kind(fields) is None:
            name = gguf_architecture(fields).name
            return name, fields.get(f"{name}.embedding_length", int)
    return None


def _may_hold(path: Path, kind: str) -> bool:
    """A damaged file with a projector's name counts, so that the user hears of it."""
    is_named = "mmproj" in path.name.lower() and not path.name.startswith(".")
    with suppress(Error):
        start = read_bytes(path, 1024) if path.is_file() else b""
        if start.startswith(MAGIC):
            return (is_named or _PROJECTOR_MARK in start) and has_tower(GGUFFile(path), kind)
    return is_named
