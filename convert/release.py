"""Writes a folder to upload: a model in several types, its projector, and the files that describe them."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ..errors import InvalidArgument
from ..files.atomic_writes import staged
from ..files.writing import check_replaceable, explaining_write
from .architectures import ONLY_HERE
from .calibration.calibration import Calibration, CalibrationTexts, Planner
from .checkpoint import Checkpoint, model_name
from .conversion import Conversion, summary, without_fillers
from .destination import Destination
from .gguf.export import plan_gguf
from .gguf.file import GGUFFile
from .gguf.read import read_gguf
from .hf.card import CARD, notice_files
from .hub.choice import quant_rank
from .ollama.modelfile import modelfile
from .options import WriteOptions
from .output import OutputFile, write_files
from .slicing import Slice
from .towers.checkpoint import TowerCheckpoint
from .towers.projector import plan_projector, projector_name

PLOT = "quality.png"
_MODELFILE = "Modelfile"
_UNCHANGED = WriteOptions(None, {}, {}, None, None)


class ReleasedModel(NamedTuple):
    label: str  # such as "Q4_K_M"
    path: Path  # of its first file, while the folder is being made
    size: int
    bits: float  # for each weight


class Release(NamedTuple):
    name: str
    reference: Checkpoint  # the source, sliced and merged as the models are
    models: list[ReleasedModel]
    default: ReleasedModel
    projector: str | None
    is_portable: bool  # whether llama.cpp and Ollama run it


def write_release(
    checkpoint: Checkpoint,
    towers: list[TowerCheckpoint],
    destination: Destination,
    variants: list[WriteOptions],
    cut: Slice,
    dry_run: bool,
    texts: CalibrationTexts | None,
    describe: Callable[[Release], dict[str, bytes]],
) -> Conversion:
    """describe: measures the written models, and returns the card and the plot by their names."""
    config, tensors = cut.select(without_fillers(checkpoint))
    plan = partial(plan_gguf, checkpoint=checkpoint, config=config, tensors=tensors)
    name = _plain_name(checkpoint.path)
    weights = sum(math.prod(tensor.shape) for tensor in tensors.values())
    by_label = {_label(options, weights): options for options in variants}
    plans = {label: plan(f"{name}-{label}.gguf", options=options) for label, options in by_label.items()}
    projectors = [plan_projector(projector_name(f"{name}.gguf"), towers, None)] if towers else []
    notices = [OutputFile(*each) for each in notice_files(checkpoint.provenance, destination.path).items()]
    default = min(plans, key=quant_rank)
    if not dry_run:
        _check(destination, checkpoint, [file for files in plans.values() for file in files] + projectors)

    def measure(folder: Path) -> dict[str, bytes]:
        models = {}
        for label, own in plans.items():
            size = sum(file.size for file in own)
            models[label] = ReleasedModel(label, folder / own[0].name, size, 8 * size / weights)
        projector = projectors[0].name if projectors else None
        is_portable = not GGUFFile(models[default].path).fields.get("general.architecture", str).endswith(ONLY_HERE)
        with _reference(checkpoint, cut, plan, folder) as reference:
            return describe(Release(name, reference, list(models.values()), models[default], projector, is_portable))

    with Calibration(texts, destination.path, plan, dry_run) as calibration:
        for label, options in by_label.items():
            plans[label] = calibration.sized(f"{name}-{label}.gguf", plans[label], options)
        files = [file for own in plans.values() for file in own]
        others = [*projectors, *notices, OutputFile(_MODELFILE, modelfile(plans[default][0].name, checkpoint).encode())]
        if not dry_run:
            others += _write(destination, calibration.rounded(files) + others, measure)
    everything = summary(destination.path, destination.path, files + others)
    return replace(everything, tensors=summary(destination.path, destination.path, plans[default] + projectors).tensors)


def _write(
    destination: Destination, files: list[OutputFile], measure: Callable[[Path], dict[str, bytes]]
) -> list[OutputFile]:
    """The files appear together with those that `measure` makes from them, which are returned."""
    with explaining_write(destination.given):
        destination.path.parent.mkdir(parents=True, exist_ok=True)
        with staged(destination.path, alone=True) as stage:
            write_files(stage.new / files[0].name, files, is_folder=False)
            described = [OutputFile(*each) for each in measure(stage.new).items()]
            write_files(stage.new / CARD, described, is_folder=False)
            stage.commit(destination.path, [file.name for file in described + files])
    return described


@contextmanager
def _reference(checkpoint: Checkpoint, cut: Slice, plan: Planner, folder: Path) -> Iterator[Checkpoint]:
    if not checkpoint.updates:
        yield cut.apply(checkpoint)
        return
    # A merged model exists only once it is written.
    with TemporaryDirectory(dir=folder.parent.parent, prefix=".", ignore_cleanup_errors=True) as scratch:
        path = Path(scratch) / "merged.gguf"
        write_files(path, plan(path.name, options=_UNCHANGED), is_folder=False)
        yield read_gguf(path)


def _plain_name(source: Path) -> str:
    """Safe in a file name, a Modelfile and Markdown, and without the source's own type."""
    name = re.sub(r"(?i)([-_.](b?f16|f32|i?q\d\w*))?(-\d{5}-of-\d{5})?\.gguf$", "", model_name(source))
    return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model"


def _label(options: WriteOptions, weights: int) -> str:
    return str(options.mix).upper() if options.size is None else f"Q{min(8 * options.size // weights, 8)}_MIX"


def _check(destination: Destination, source: Checkpoint, files: list[OutputFile]) -> None:
    if destination.path in {Path(path).resolve().parent for path in source.files} | {source.path.resolve()}:
        raise InvalidArgument(f"{destination.given} holds the source. Publish into a folder of its own")
    destination.check()
    names = [CARD, PLOT, _MODELFILE, *(file.name for file in files)]
    check_replaceable([destination.path / name for name in names], destination.force)
