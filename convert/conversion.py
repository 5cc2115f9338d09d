"""Writes a checkpoint, or a slice of it, as GGUF or as a Hugging Face folder."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ..errors import FileAccessError, InvalidArgument
from .architectures import architecture_of
from .caveats import warn
from .checkpoint import Checkpoint
from .destination import Destination
from .fitting import tensor_shapes
from .gguf.export import plan_gguf
from .hf.card import provenance_files
from .hf.export import FolderPlan, closed_to_transformers, folder_files, plan_folder
from .options import WriteOptions
from .output import OutputFile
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
) -> Conversion:
    config, tensors = cut.select(_without_fillers(checkpoint))
    if destination.is_gguf:
        files = plan_gguf(destination.path.name, checkpoint, config, tensors, options)
        if towers:
            files.append(plan_projector(projector_name(destination.path.name), towers, options.mix))
    else:
        folder = plan_folder(checkpoint, config, tensors, options)
        folder = with_towers(folder, towers, checkpoint, options.mix)
        if folder.unmet:
            folder = _only_for_gemma3n(folder, is_chosen=checkpoint.format != "memory" or config.is_variant)
        files = folder_files(folder, options.shard_size)
        notes = provenance_files(checkpoint.provenance, destination.path)
        files += [OutputFile(name, data) for name, data in notes.items()]
    if not dry_run:
        sources = {*checkpoint.files, *(file for tower in towers for file in tower.files)}
        destination.towers = {SECTIONS[tower.kind] for tower in towers}
        if destination.is_gguf and not towers and architecture_of(config).tower_types:
            _require_no_projector(destination.path)
        if options.imatrix:
            sources.add(options.imatrix)
        destination.write(files, sources)
    paths = tuple(destination.folder / file.name for file in files)
    summary = {}
    for file in files:
        for name, tensor in file.tensors.items():
            source_type = tensor.parts[0].stored.type if tensor.parts else None
            summary[name] = ConvertedTensor(tensor.shape, source_type, tensor.type, tensor.size)
    size = sum(file.size for file in files)
    return Conversion(paths[0] if destination.is_gguf else destination.path, size, paths, summary)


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


def _require_no_projector(model: Path) -> None:
    projector = model.with_name(projector_name(model.name))
    if projector.exists():
        raise FileAccessError(
            f"cannot write {model} without towers: {projector.name} lies there, and would be taken for its projector. "
            "Move that file away, or choose another name"
        )


def _without_fillers(checkpoint: Checkpoint) -> Checkpoint:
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
