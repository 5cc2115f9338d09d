"""Writes a folder to upload: a model in several types, its projector, and the files that describe them."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from ..errors import InvalidArgument
from ..files.atomic_writes import staged
from ..files.writing import check_replaceable, explaining_write
from .architectures import ONLY_HERE
from .calibration.calibration import Calibration, CalibrationTexts, Planner
from .checkpoint import Checkpoint, model_name
from .conversion import Conversion, require_no_projector, summary, without_fillers
from .destination import Destination
from .gguf.export import plan_gguf
from .gguf.file import GGUFFile
from .gguf.read import SHARD_NAME, read_gguf
from .hf.card import CARD
from .hub.choice import quant_rank
from .ollama.modelfile import modelfile
from .options import WriteOptions
from .output import OutputFile, write_files
from .slicing import Slice
from .towers.checkpoint import TowerCheckpoint
from .towers.projector import plan_projector, projector_name

PLOT = "quality.png"
_MODELFILE = "Modelfile"


class ReleasedModel(NamedTuple):
    label: str  # such as "Q4_K_M"
    path: Path  # of its first file, while the folder is being made
    size: int
    bits: float  # for each weight


class Release(NamedTuple):
    name: str
    reference: Checkpoint  # the source, with the same slice, adapters and overrides as the models
    models: list[ReleasedModel]
    default: ReleasedModel
    projector: str | None
    runs_in_llama_cpp: bool
    is_split: bool
    is_calibrated: bool
    is_changed: bool  # whether the reference differs from the source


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
    first_plans = {label: plan(f"{name}-{label}.gguf", options=options) for label, options in by_label.items()}
    projector = projector_name(f"{name}.gguf")
    projectors = [plan_projector(projector, towers, None, checkpoint.provenance)] if towers else []
    notices = [OutputFile(file, text.encode(errors="replace")) for file, text in checkpoint.provenance.notices.items()]
    default = min(by_label, key=quant_rank)
    if not dry_run:
        _check(destination, checkpoint, [*chain(*first_plans.values()), *projectors, *notices])
        if not towers:
            require_no_projector(destination.path / f"{name}.gguf")

    with Calibration(texts, destination.path, plan, variants[0], dry_run) as calibration:
        plans = {
            label: calibration.sized(f"{name}-{label}.gguf", first_plans[label], options)
            for label, options in by_label.items()
        }
        files = list(chain(*plans.values()))

        def describe_written(folder: Path) -> dict[str, bytes]:
            models = {}
            for label, own in plans.items():
                size = sum(file.size for file in own)
                models[label] = ReleasedModel(label, folder / own[0].name, size, 8 * size / weights)
            path = models[default].path
            with _reference(checkpoint, cut, plan, variants[0].overrides, folder) as reference:
                release = Release(
                    name=name,
                    reference=reference,
                    models=list(models.values()),
                    default=models[default],
                    projector=projector if towers else None,
                    runs_in_llama_cpp=not GGUFFile(path).fields.get("general.architecture", str).endswith(ONLY_HERE),
                    is_split=len(plans[default]) > 1,
                    is_calibrated=bool(texts) and any(t.is_quantized_anew for f in files for t in f.tensors.values()),
                    is_changed=bool(checkpoint.updates) or config != checkpoint.config,
                )
                return describe(release) | {_MODELFILE: modelfile(path.name, reference).encode()}

        others = projectors + notices
        if not dry_run:
            earlier = _earlier_models(destination.path, name, plans)
            others += _write(destination, calibration.rounded(files) + others, describe_written, earlier)
    everything = summary(destination.path, destination.path, files + others)
    return replace(everything, tensors=summary(destination.path, destination.path, plans[default] + projectors).tensors)


def _write(
    destination: Destination,
    files: list[OutputFile],
    describe: Callable[[Path], dict[str, bytes]],
    obsolete: list[Path],
) -> list[OutputFile]:
    """The files appear together with those that `describe` makes from them, which are returned."""
    with explaining_write(destination.given):
        destination.path.parent.mkdir(parents=True, exist_ok=True)
        with staged(destination.path, alone=True) as stage:
            write_files(stage.new / files[0].name, files, is_folder=False)
            described = [OutputFile(*each) for each in describe(stage.new).items()]
            write_files(stage.new / CARD, described, is_folder=False)
            stage.commit(destination.path, [file.name for file in described + files], obsolete)
    return described


def _earlier_models(folder: Path, name: str, labels: Collection[str]) -> list[Path]:
    """The files of those types, in any number of shards."""
    names = {f"{name}-{label}.gguf" for label in labels}
    return [path for path in sorted(folder.glob("*.gguf")) if SHARD_NAME.sub(r"\1.gguf", path.name) in names]


@contextmanager
def _reference(
    checkpoint: Checkpoint, cut: Slice, plan: Planner, overrides: dict[str, Any], stage: Path
) -> Iterator[Checkpoint]:
    if not (checkpoint.updates or overrides):
        yield cut.apply(checkpoint)
        return
    # Adapters and overrides take effect only as a file is written.
    with TemporaryDirectory(dir=stage, ignore_cleanup_errors=True) as scratch:
        path = Path(scratch) / "reference.gguf"
        write_files(path, plan(path.name, options=WriteOptions.plain(None, overrides)), is_folder=False)
        yield replace(read_gguf(path), repository=checkpoint.repository)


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
