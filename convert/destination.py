"""Where a conversion goes. Its files are written in a hidden folder, and get their names once all are complete."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import Error, FileAccessError, InvalidArgument
from .fields import Fields
from .hf.read import CONFIG
from .hf.tokenizer import TOKENIZER_SIDE_FILES
from .stages import clear_dead_stages, locked_stage, stage_name

# What would be read as part of the new model, if an old one left it in the folder.
_MODEL_FILE = re.compile(
    r"(generation_)?config\.json|chat_template\.j(inja|son)|model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"
)


class Destination:
    def __init__(self, path: object, force: bool) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
            raise InvalidArgument(f"the destination must be a path, not {path!r}")
        self.given, self.force = Path(os.path.expanduser(path)), force
        self.is_gguf = self.given.suffix.lower() == ".gguf"
        if self.given.suffix == ".safetensors":
            raise InvalidArgument(f"{path}: name a folder for safetensors, or a file ending in .gguf")
        self.path = Path(os.path.realpath(self.given))
        self.folder = self.path.parent if self.is_gguf else self.path
        self._sources: list[Path] | None = None  # until the source is open

    def check(self, names: Iterable[str] = (), sources: Iterable[Path] | None = None) -> None:
        """Refuses to replace anything without `force`, and to replace the `sources` at all."""
        with self._explained():
            if self.path.exists() and not (self.path.is_file() if self.is_gguf else self.path.is_dir()):
                problem = "is a folder or a device" if self.is_gguf else "is not a folder, and does not end in .gguf"
                raise FileAccessError(f"cannot write {self.given}: it {problem}")
            self._sources = self._sources if sources is None else list(sources)
            replaced = self._replaced(list(names))
            if source := next(filter(self._is_source, replaced), None):
                raise InvalidArgument(f"cannot write over {source}, which is being read. Choose another name")
            if self.path / CONFIG in replaced and (reason := _irreplaceable(self.path / CONFIG)):
                raise FileAccessError(f"cannot write into {self.given}: {reason}. Choose another folder")
            if (self.path / "adapter_config.json").exists():  # transformers would apply it to the new model
                raise FileAccessError(f"cannot write into {self.given}: it holds an adapter. Choose another folder")
            taken = replaced if self.is_gguf else [p for p in self.path.glob("*") if p != self._stage]
        if taken and not self.force:
            what = f"{taken[0]} exists" if self.is_gguf else f"{self.given} is not empty"
            replace = "it" if self.is_gguf else "the model there"
            raise FileAccessError(f"{what}. To replace {replace}, pass --force (in Python, force=True)")

    @contextmanager
    def staged(self, names: list[str], size: int) -> Iterator[Path]:
        """Gives a folder in which to write `names`. The first of them is what makes the others a model."""
        with self._explained(), locked_stage(self._stage, self.given) as stage:
            for folder in {self.path.parent, self.folder}:
                clear_dead_stages(folder)
            if (free := shutil.disk_usage(stage).free) < size:
                raise FileAccessError(f"cannot write {self.given}: it needs {size:,} bytes, and {free:,} are free")
            (stage / "new").mkdir()
            yield stage / "new"
            self.check(names)  # something may have appeared there meanwhile
            self._commit(stage, names)

    @property
    def _stage(self) -> Path:
        # Inside a folder that exists, because that may be a mount point.
        return (self.path if self.path.is_dir() else self.path.parent) / stage_name(self.path)

    def _is_source(self, path: Path) -> bool:
        return path.exists() and any(source.exists() and path.samefile(source) for source in self._sources or ())

    def _replaced(self, names: list[str]) -> list[Path]:
        if self.is_gguf:
            paths = [self.folder / name for name in names if os.path.lexists(self.folder / name)]
            if self._sources is None:
                return paths
            # Left there, the same name in another number of shards would still load as the old model.
            namesakes = re.compile(rf"{re.escape(self.path.stem)}(-\d{{5}}-of-\d{{5}})?\.gguf")
            others = (p for p in sorted(self.folder.glob("*.gguf")) if namesakes.fullmatch(p.name) and p not in paths)
            return paths + [path for path in others if not self._is_source(path)]
        paths = [p for p in self.path.glob("*") if _MODEL_FILE.fullmatch(p.name) or p.name in TOKENIZER_SIDE_FILES]
        return sorted(paths, key=lambda path: path.name != CONFIG)

    def _commit(self, stage: Path, names: list[str]) -> None:
        new, old, replaced = stage / "new", stage / "old", self._replaced(names)
        for path in replaced:
            if path.is_dir():
                raise FileAccessError(f"cannot replace {path}: it is a folder")
            if path.name in names and path.exists():
                shutil.copymode(path, new / path.name)
        if self.is_gguf and len({*names, *(path.name for path in replaced)}) == 1:
            (new / names[0]).replace(self.folder / names[0])
        elif not self.folder.exists():
            new.rename(self.folder)
        else:
            # No system renames several files at once. In this order, old and new ones never pass for a model.
            old.mkdir(exist_ok=True)
            moves = [(path, old / path.name) for path in replaced]
            _move_all_or_none(moves + [(new / name, self.folder / name) for name in reversed(names)])
            old.rename(stage / "replaced")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FileAccessError:
            raise
        except OSError as error:
            raise FileAccessError(f"cannot write {self.given}: {error.strerror or error}") from None


def _irreplaceable(config: Path) -> str | None:
    try:
        values = Fields.from_json(config).values
    except Error:
        values = {}
    if "text_config" in values:
        return "it holds a multimodal model, whose vision and audio weights would be lost"
    return None if "model_type" in values else f"its {CONFIG} is not a model's"


def _move_all_or_none(moves: list[tuple[Path, Path]]) -> None:
    started = []
    try:
        for source, target in moves:
            started.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(started):
            with suppress(OSError):
                target.rename(source)
        raise
