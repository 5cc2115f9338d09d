"""The back end for Apple GPUs. torch compiles its Metal source at run time, without Xcode."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..call_list import CallList, launch_listed
from ..gpu.backend import GpuBackend
from ..gpu.guard import Binary
from ..gpu.products import UNIT, Ending, Job, Routes, codebook_of, format_of
from ..runs.run import Run
from .source import LANES, TYPES, from_files, from_run

FEW_TOKENS = 16
_ROWS, _TOKENS_AT_ONCE = 4, 4
_UNPACKING_WORKERS, _ATTENTION_SHARES = 64, 8
_ENDINGS = {str(flag.name): f"{flag.value}u" for flag in Ending}


class Metal(GpuBackend):
    name, device_type = "metal", "mps"

    def __init__(self) -> None:
        super().__init__()
        self._kernels: dict[str, tuple[Any, Any]] = {}  # by source; the library must outlive its function

    def is_installed(self) -> bool:
        return True

    def launch_run(self, run: Run, tensors: Sequence[Tensor]) -> None:
        if self.name not in run.kernels:
            run.kernels[self.name] = from_run(run)
        (source, workers), rows = run.kernels[self.name], [strand.rows for strand in run.strands]
        self._launch("run", source, sum(rows), workers, *tensors, rows)

    def unpack(self, out: Tensor, ids: Tensor | None, weight: Tensor, packing: str) -> None:
        packed_as, spans = ", ".join(map(str, format_of(weight, packing))), out.shape[1] // 16
        source = from_files("blocks", "unpack", PACKED_AS=packed_as, OUT=TYPES[out.dtype], WORKERS=_UNPACKING_WORKERS)
        arguments = (out, weight if ids is None else ids, weight, codebook_of(weight, packing))
        sizes, groups = [len(out), len(weight), spans, int(ids is not None)], -(-len(out) * spans // _UNPACKING_WORKERS)
        self._launch("unpack", source, groups, _UNPACKING_WORKERS, *arguments, sizes, branch=ids is None)

    def few_tokens(self, dtype: torch.dtype | None, device: torch.device) -> int:
        return FEW_TOKENS

    def multiply_few(self, job: Job) -> None:
        tokens = job.tokens if job.tokens < 3 else _TOKENS_AT_ONCE
        formats = " ".join(f"DO({number}, {', '.join(map(str, each))})" for number, each in enumerate(job.formats))
        source = from_files(
            "blocks", "dots", "few_tokens", ROWS=_ROWS, TOKENS=tokens, **_ENDINGS, **{"EACH_FORMAT(DO)": formats}
        )
        sizes = [job.tokens, job.ending, job.choices, *job.rows, *job.units]
        arguments = (*job.outs, *job.xs, *job.weights, *job.codebooks, job.factors, sizes)
        self._launch("few_tokens", source, job.programs(_ROWS, tokens), LANES, *arguments, branch=job.branch)

    def multiply_routed(self, routes: Routes) -> None:
        (choices, rows), packed_as = routes.out.shape, ", ".join(map(str, routes.format))
        source = from_files("blocks", "dots", "routed", ROWS=_ROWS, TOKENS=1, PACKED_AS=packed_as)
        sizes = [rows, routes.x.shape[1] // UNIT, choices // len(routes.x)]
        self._launch("routed", source, choices * -(-rows // _ROWS), LANES, *routes.tensors, sizes)

    def attend(self, q: Tensor, k_pool: Tensor, v_pool: Tensor, slots: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
        (tokens, heads, dim), out = q.shape, torch.empty_like(q)
        sizes = {"HEADS": heads, "KV_HEADS": k_pool.shape[1], "DIM": dim, "SHARES": _ATTENTION_SHARES}
        source = from_files("attention", CELL=TYPES[k_pool.dtype], **sizes)
        self._launch(
            "attention", source, tokens * heads, _ATTENTION_SHARES * LANES, out, q, k_pool, v_pool, slots, lo, hi
        )
        return out

    def _launch(self, name: str, source: str, groups: int, workers: int, *args: Any, branch: Hashable = None) -> None:
        """args: tensors, and a list of ints, which arrives as `constant long*`."""
        self.guard.admits(binary := Binary(name, source, (), args[0].device, branch))
        if source not in self._kernels:
            with self.guard.first_launch(binary):
                library = torch.mps.compile_shader(source)
                self._kernels[source] = library, getattr(library, name)
        launch_listed(self._kernels[source][1], *args, threads=groups * workers, group_size=workers)


METAL = Metal()


class Launches:
    """A step of few tokens as a list of launches. It keeps all of the step's tensors, so none may be a matrix."""

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self.result = function()  # the kernels' checks must stay out of the list
        unpacks_nothing = all(METAL.guard.verdicts.values())
        self._replay = CallList(function).replay if unpacks_nothing else function

    def replay(self) -> Tensor:
        return self._replay()
