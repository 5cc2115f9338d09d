"""Importance matrices (llama.cpp's imatrix): for each matrix, the summed squares of every input column."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import BadCheckpoint, NumericalError
from ...model import Backbone, Config
from ...model.weights import Linear, Routed
from ..architectures import gguf_format_of
from ..diagnose import diagnose
from ..output import OutputFile, OutputTensor
from ..selection import Selection
from .file import GGUFFile, is_gguf
from .imatrix_dat import Measurements, is_dat, read_dat
from .write import gguf_file

_SUMS = ".in_sum2"
_COUNTS = ".counts"


class Collector:
    """Measures an importance matrix while a model runs."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, Tensor] = {}

    @contextmanager
    def watching(self, model: Backbone) -> Iterator[None]:
        """Records the inputs of every matrix in the layers."""
        with ExitStack() as hooks:
            for name, module in model.layers.named_modules(prefix="layers"):
                if isinstance(module, Linear | Routed):
                    record = partial(self._record, gguf_format_of(model.config).gguf_name(name))
                    hooks.enter_context(module.register_forward_pre_hook(record))
            yield

    def _record(self, name: str, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        squares = args[0].detach().square()
        if isinstance(module, Routed):  # each expert has sums of its own
            chosen = args[1].flatten().long().cpu()
            rows = squares.expand(*args[1].shape, -1).flatten(0, -2).cpu().double()
            sums = rows.new_zeros(module.count, rows.shape[1]).index_add(0, chosen, rows)
            counts = chosen.bincount(minlength=module.count)[:, None]
        else:
            sums = squares.flatten(0, -2).sum(0).cpu().double()
            counts = torch.tensor([squares[..., 0].numel()])
        self._sums[name] = self._sums.get(name, 0) + sums
        self._counts[name] = self._counts.get(name, 0) + counts

    def file(self, name: str, dataset: str, chunks: int, chunk_size: int) -> OutputFile:
        values: dict[str, Tensor] = {}
        for matrix, sums in sorted(self._sums.items()):
            if not sums.float().isfinite().all():
                raise NumericalError(f"the inputs of {matrix} are NaN or infinite")
            values |= {matrix + _SUMS: sums.float(), matrix + _COUNTS: self._counts[matrix].float()}
        metadata = {
            "general.type": "imatrix",
            "imatrix.datasets": [dataset],
            "imatrix.chunk_count": chunks,
            "imatrix.chunk_size": chunk_size,
        }
        return gguf_file(name, metadata, {key: OutputTensor.float32(key, each) for key, each in values.items()})


class ImportanceMatrix:
    """A file that was collected on the `source` model, or on the `result` of slicing it."""

    def __init__(self, path: Path, source: Config, result: Config) -> None:
        self._path = path
        self._architecture = gguf_format_of(source)
        self._measured = _read(path)
        numbers = (re.match(r"blk\.(\d{1,9})\.", name) for name in self._measured.sums)
        layers = 1 + max((int(number[1]) for number in numbers if number), default=-1)
        if layers not in (source.layers, result.layers):
            raise BadCheckpoint(f"{path} belongs to a model of {layers} layers, not {source.layers}")
        self._numbered_as_source = layers == source.layers

    def importance(self, name: str, matrix: Selection) -> Tensor | None:
        """The mean square [columns] of the inputs of the result's matrix with this GGUF name, if the file has it."""
        if self._numbered_as_source:
            name = self._architecture.gguf_name(matrix.name)
        # The experts' gate and up matrices have one input, and may be joined in one file and apart in another.
        alike = [name, *(re.sub("(gate_up|gate|up)_exps", f"{each}_exps", name) for each in ("gate", "gate_up"))]
        present = [each for each in alike if each in self._measured.sums]
        if not present:
            return None
        name = present[0]
        sums = self._measured.sums[name]
        counts = self._measured.counts[name]
        width = matrix.shape[-1]
        # All experts or heads of a stack count as one, so that rare ones have data too.
        if ("_exps" in name and len(sums) % width == 0) or len(sums) == len(counts) * width:
            sums = sums.view(-1, width).sum(0)
            counts = counts.sum()[None]
        if len(sums) not in (width, matrix.stored.shape[-1]) or len(counts) != 1:
            raise BadCheckpoint(f"{self._path} is another model's: its {name} has {len(sums)} columns, not {width}")
        if not all(values.isfinite().all() and values.min() >= 0 for values in (sums, counts)):
            raise BadCheckpoint(f"{self._path} is damaged: {name} has negative, NaN or infinite entries")
        if len(sums) > width:  # measured before slicing
            sums = torch.cat([sums[span.start : span.stop] for span in matrix.columns or ()])
        return sums / counts if counts and sums.any() else None

    def metadata(self) -> dict[str, Any]:
        """What llama.cpp records in a model that it quantized with this file."""
        keys = {
            "file": self._path.name,
            "dataset": self._measured.dataset,
            "entries_count": len(self._measured.sums),
            "chunks_count": self._measured.chunks,
        }
        return {f"quantize.imatrix.{key}": value for key, value in keys.items() if value is not None}


def _read(path: Path) -> Measurements:
    if is_gguf(path):
        measured = _read_gguf(GGUFFile(path))
        if measured.sums:
            return measured
    elif is_dat(path):
        return read_dat(path)
    raise diagnose(path) or BadCheckpoint(
        f"{path} is not an importance matrix. `gemma3n imatrix` makes one from a text"
    )


def _read_gguf(file: GGUFFile) -> Measurements:
    names = [name.removesuffix(_SUMS) for name in file.infos if name.endswith(_SUMS)]
    missing = [name + _COUNTS for name in names if name + _COUNTS not in file.infos]
    if missing:
        raise BadCheckpoint(f"{file.path} lacks the tensor {missing[0]}")
    sums = {name: file.tensor(name + _SUMS).dequantize().flatten() for name in names}
    counts = {name: file.tensor(name + _COUNTS).dequantize().flatten() for name in names}
    dataset = next(iter(file.fields.items("imatrix.datasets", str, [])), None)
    return Measurements(sums, counts, dataset, file.fields.get("imatrix.chunk_count", int, None))
