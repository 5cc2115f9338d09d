"""Writes a checkpoint, or a slice of it, as GGUF or as a Hugging Face folder."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..errors import FileAccessError, InvalidArgument
from ..model import Config
from .architectures import architecture_of
from .calibration.calibration import Calibration, CalibrationTexts
from .caveats import warn
from .checkpoint import Checkpoint
from .destination import Destination
from .fitting import tensor_shapes
from .gguf.export import plan_gguf
from .hf.card import provenance_files
from .hf.export import FolderPlan, closed_to_transformers, folder_files, plan_folder
from .options import WriteOptions
from .output import OutputFile
from .selection import Selection
from .slicing import Slice
from .towers.checkpoint import TowerCheckpoint
from .towers.folder import SECTIONS, with_towers
from .towers.projector import plan_projector, projector_name


class ConvertedTensor(NamedTuple):
    shape: tuple[int, ...]
    source_type: str | None  # None for the zeros that stand in for an unused tensor
    type: str
    size: int


@dataclass(frozen=True)
class Conversion:
    """What was written, or what a dry run would write."""

    path: Path  # what to load: the file, its first shard or the folder
    size: int  # of all files, in bytes
    files: tuple[Path, ...] = field(repr=False)
    tensors: dict[str, ConvertedTensor] = field(repr=False)  # by their names in the files


def export(
    checkpoint: Checkpoint,
    towers: list[TowerCheckpoint],
    destination: Destination,
    options: WriteOptions,
    cut: Slice,
    dry_run: bool,
    texts: CalibrationTexts | None = None,
) -> Conversion:
    """texts: to calibrate with."""
    config, tensors = cut.select(without_fillers(checkpoint))
    sources = {*checkpoint.files, *(file for tower in towers for file in tower.files)}
    if options.imatrix:
        sources.add(options.imatrix)
    destination.towers = {SECTIONS[tower.kind] for tower in towers}
    if not destination.is_gguf:
        files = _folder_files(checkpoint, config, tensors, towers, destination, options)
        if not dry_run:
            destination.write(files, sources)
        return summary(destination.path, destination.folder, files)

    name = destination.path.name
    plan = partial(plan_gguf, checkpoint=checkpoint, config=config, tensors=tensors)
    files = plan(name, options=options)
    if texts and not options.size and not any(t.is_quantized_anew for file in files for t in file.tensors.values()):
        raise InvalidArgument(
            "the calibration would have no effect, since no matrix is being quantized. "
            "Choose a type such as q4_k_m, and a source that does not have that type yet"
        )
    projectors = [plan_projector(projector_name(name), towers, options.mix, checkpoint.provenance)] if towers else []
    if not dry_run:
        if not towers and architecture_of(config).tower_types:
            require_no_projector(destination.path)
        destination.check([file.name for file in files + projectors], sources)  # before a calibration's long wait
    with Calibration(texts, destination.path, plan, options, dry_run) as calibration:
        files = calibration.sized(name, files, options)
        result = summary(destination.folder / files[0].name, destination.folder, files + projectors)
        if not dry_run:
            destination.write(calibration.rounded(files) + projectors, sources)
    return result


def summary(path: Path, folder: Path, files: list[OutputFile]) -> Conversion:
    tensors = {}
    for file in files:
        for name, tensor in file.tensors.items():
            source_type = tensor.parts[0].stored.type if tensor.parts else None
            tensors[name] = ConvertedTensor(tensor.shape, source_type, tensor.type, tensor.size)
    return Conversion(path, sum(file.size for file in files), tuple(folder / file.name for file in files), tensors)


def _folder_files(
    checkpoint: Checkpoint,
    config: Config,
    tensors: dict[str, Selection],
    towers: list[TowerCheckpoint],
    destination: Destination,
    options: WriteOptions,
) -> list[OutputFile]:
    folder = plan_folder(checkpoint, config, tensors, options)
    folder = with_towers(folder, towers, checkpoint, options.mix)
    if folder.unmet:
        folder = _only_for_gemma3n(folder, is_chosen=checkpoint.format != "memory" or config.is_variant)
    notes = provenance_files(checkpoint.provenance, destination.path)
    return folder_files(folder, options.shard_size) + [OutputFile(name, data) for name, data in notes.items()]


def _only_for_gemma3n(folder: FolderPlan, is_chosen: bool) -> FolderPlan:
    """Marks a folder that transformers cannot run, if the user has chosen such a source or another architecture.

    Otherwise `save` promises that transformers runs its result.
    """
    assumed = "; ".join(folder.unmet)
    if not is_chosen:
        raise InvalidArgument(
            f"transformers could not run this model from a folder. It assumes {assumed}. "
            "Write a GGUF instead, by ending the destination in .gguf"
        )
    warn(f"transformers won't load this model, so the folder is marked as for gemma3n only. It assumes {assumed}")
    return closed_to_transformers(folder)


def require_no_projector(model: Path) -> None:
    projector = model.with_name(projector_name(model.name))
    if projector.exists():
        raise FileAccessError(
            f"cannot write {model} without towers: {projector.name} lies there, and would be taken for its projector. "
            "Move that file away, or choose another name"
        )


def without_fillers(checkpoint: Checkpoint) -> Checkpoint:
    """Keeps the unused K and V tensors, unless they are all zeros, are not finite or have the wrong shape."""
    shapes = tensor_shapes(architecture_of(checkpoint.config).with_unused(checkpoint.config))
    unused = {}
    for name, tensor in checkpoint.unused.items():
        if tensor.shape != shapes.get(name):
            continue
        values = tensor.dequantize()
        if values.any() and values.isfinite().all():
            unused[name] = tensor
    return replace(checkpoint, unused=unused)
