"""The destination of a conversion: its checks, and which existing files it replaces."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ..errors import Error, FileAccessError, InvalidArgument
from ..files.atomic_writes import stage_path
from ..files.reading import user_path
from ..files.writing import check_replaceable, explaining_write, needs_force, require_folder_name
from .fields import Fields
from .hf.read import CONFIG
from .hf.sentence_transformers import SETTINGS_FILES
from .hf.tokenizer import TOKENIZER_SIDE_FILES
from .output import OutputFile, write_files

# Files of an old model that would be read as part of the new one, if they stayed in the folder.
_MODEL_FILE = re.compile(
    r"(generation_|(pre)?processor_)?config\.json|chat_template\.j(inja|son)|model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"
)


def is_gguf_name(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


class Destination:
    def __init__(self, path: object, force: bool) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise InvalidArgument(f"the destination must be a path, not {path!r}")
        self.given = user_path(path)
        self.force = force
        self.is_gguf = is_gguf_name(self.given)
        if self.given.suffix == ".safetensors":
            raise InvalidArgument(f"{path}: name a folder for safetensors, or a file ending in .gguf")
        self.path = Path(os.path.realpath(self.given))
        self.folder = self.path.parent if self.is_gguf else self.path
        self._sources: list[Path] | None = None  # None until the source is open
        self.towers: set[str] | None = None  # by their keys in config.json, once the source is open

    def check(self, names: Iterable[str] = (), sources: Iterable[Path] | None = None) -> list[Path]:
        """The existing files that writing `names` would replace.

        Raises if one of them is among the `sources` being read, or if there are any and `force` is not set.
        """
        if sources is not None:
            self._sources = list(sources)
        with explaining_write(self.given):
            if self.is_gguf:
                check_replaceable([self.given], force=True)  # even if only its shards are written
            else:
                require_folder_name(self.given)
            replaced = self._replaced(list(names))
            check_replaceable(replaced, self.force or not self.is_gguf, self._objection)
            if (self.path / "adapter_config.json").exists():  # transformers would apply it to the new model
                raise FileAccessError(f"cannot write into {self.given}: it holds an adapter. Choose another folder")
            if not self.is_gguf and not self.force and set(self.path.glob("*")) - {stage_path(self.path)}:
                raise needs_force(f"{self.given} is not empty", "the model there")
        return replaced

    def write(self, files: list[OutputFile], sources: Iterable[Path]) -> None:
        """The first file must be the one that makes the others loadable: config.json, or the first shard."""
        names = [file.name for file in files]
        self.check(names, sources)
        # The check runs again at the end, because files may have appeared during the write.
        write_files(self.path, files, lambda: self.check(names), is_folder=not self.is_gguf)

    def _objection(self, path: Path) -> Error | None:
        """The error for a file that must not be replaced, even with `force`."""
        if self._is_source(path):
            return InvalidArgument(f"cannot write over {path}, which is being read. Choose another name")
        reason = _irreplaceable(path, self.towers) if path == self.path / CONFIG else None
        if reason:
            return FileAccessError(f"cannot write into {self.given}: {reason}. Choose another folder")
        return None

    def _is_source(self, path: Path) -> bool:
        return path.exists() and any(source.exists() and path.samefile(source) for source in self._sources or ())

    def _replaced(self, names: list[str]) -> list[Path]:
        if self.is_gguf:
            paths = [self.folder / name for name in names if os.path.lexists(self.folder / name)]
            if self._sources is None:
                return paths
            # A model of the same name with another number of shards must go too, or it would still load.
            namesakes = re.compile(rf"{re.escape(self.path.stem)}(-\d{{5}}-of-\d{{5}})?\.gguf")
            others = (p for p in sorted(self.folder.glob("*.gguf")) if namesakes.fullmatch(p.name) and p not in paths)
            return paths + [path for path in others if not self._is_source(path)]
        side_files = (*TOKENIZER_SIDE_FILES, *SETTINGS_FILES)
        paths = [p for p in self.path.glob("*") if _MODEL_FILE.fullmatch(p.name) or p.name in side_files]
        paths += [self.path / name for name in names if "/" in name and os.path.lexists(self.path / name)]
        return sorted(paths, key=lambda path: path.name != CONFIG)


def _irreplaceable(config: Path, towers: set[str] | None) -> str | None:
    """Why the folder with this config.json must not be overwritten by a model with these towers, if it must not."""
    try:
        values = Fields.from_json(config).values
    except Error:
        values = {}
    if towers is not None and "text_config" in values:
        existing_towers = values.keys() & {"vision_config", "audio_config"}
        if not towers or existing_towers - towers:
            return "it holds a multimodal model, whose vision and audio weights would be lost"
    return None if "model_type" in values else f"its {CONFIG} is not a model's"
