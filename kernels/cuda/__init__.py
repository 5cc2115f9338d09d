"""The CUDA back end. Its kernels are written in Triton, which is imported at the first launch."""

import importlib
import importlib.util
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..gpu.backend import GpuBackend
from ..gpu.products import Job, Routes
from ..ops.fused import Weight
from ..runs.run import Run


class Triton(GpuBackend):
    name, device_type = "triton", "cuda"

    def is_installed(self) -> bool:
        return importlib.util.find_spec("triton") is not None

    def launch_run(self, run: Run, tensors: Sequence[Tensor]) -> None:
        from .runs import launch_run

        launch_run(run, tensors)

    def unpack(self, out: Tensor, ids: Tensor | None, weight: Tensor, packing: str) -> None:
        self._products.unpack(out, ids, weight, packing)

    def few_tokens(self, dtype: torch.dtype | None, device: torch.device) -> int:
        return self._products.few_tokens(dtype, device)

    def multiply_few(self, job: Job) -> None:
        self._products.multiply_few(job)

    def multiply_many(self, x: Tensor, weights: Sequence[Weight], dtype: torch.dtype | None) -> list[Tensor]:
        return self._products.multiply_many(x, weights, dtype)

    def multiply_routed(self, routes: Routes) -> None:
        self._products.multiply_routed(routes)

    def attend(self, q: Tensor, k_pool: Tensor, v_pool: Tensor, slots: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
        from .paged import attend

        return attend(q, k_pool, v_pool, slots, lo, hi)

    @cached_property
    def _products(self) -> Any:
        return importlib.import_module(".products", __name__)


TRITON = Triton()
