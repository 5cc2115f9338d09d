"""A GPU's back end supplies a few kernels. Its versions of the operations are built from those."""

import os
import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import checks, ops
from ..cpu.extension import REFERENCE
from ..operation import Operation
from ..ops.fused import Weight
from ..runs.formulas import FORMULAS
from ..runs.run import Run, run_of_one, run_rows
from ..unpack import TORCH_UNPACKERS, row_width
from . import products
from .guard import Guard, reason

_ONE_LAUNCH_IN_TORCH = {ops.add, ops.multiply, ops.gelu, ops.silu}  # so they need no kernel outside of a run


class GpuBackend:
    name: str
    device_type: str  # the tests say "cpu", to run the kernels' source there
    packings = TORCH_UNPACKERS

    def __init__(self) -> None:
        self.guard = Guard(self.name)
        self.unusable: set[torch.device] = set()
        self._register_versions()

    def is_installed(self) -> bool:
        raise NotImplementedError

    def launch_run(self, run: Run, tensors: Sequence[Tensor]) -> None:
        """tensors: its inputs and then its outputs, each contiguous and aligned."""
        raise NotImplementedError

    def unpack(self, out: Tensor, ids: Tensor | None, weight: Tensor, packing: str) -> None:
        """Fills out [count, width] with the rows `ids` [count] of a packed weight, or else with all its rows."""
        raise NotImplementedError

    def few_tokens(self, dtype: torch.dtype | None, device: torch.device) -> int:
        """Up to how many tokens `multiply_few` is the fastest way."""
        raise NotImplementedError

    def multiply_few(self, job: products.Job) -> None:
        raise NotImplementedError

    def multiply_many(self, x: Tensor, weights: Sequence[Weight], dtype: torch.dtype | None) -> list[Tensor]:
        """[tokens, in] -> [tokens, out] for each. By default `unpack` feeds torch's own product, a tile at a time."""
        return [ops.linear.reference(x, *weight, dtype) for weight in weights]

    def multiply_routed(self, routes: products.Routes) -> None:
        raise NotImplementedError

    def attend(self, q: Tensor, k_pool: Tensor, v_pool: Tensor, slots: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
        """`attention`, for arguments that are contiguous, aligned and of fitting shapes."""
        raise NotImplementedError

    def serves(self, device: torch.device) -> bool:
        return device.type == self.device_type and device not in self.unusable and _is_enabled(self)

    def run(self, operation: Operation, args: tuple) -> Any:
        return self.guard.run(operation, args)

    def start(self, device: torch.device) -> None:
        """Finds out whether a kernel compiles and runs on the device at all."""
        if device.type != self.device_type or device in self.unusable or os.environ.get("GEMMA3N_KERNELS") == REFERENCE:
            return
        try:
            if not _is_enabled(self):
                raise ImportError("it is not installed")
            ops.rms_norm.versions[self.name](*checks.moved(checks.Variant(ops.rms_norm).example(1), device))
        except torch.OutOfMemoryError:
            pass  # which loading the model will explain
        except Exception as problem:
            self.unusable.add(device)
            message = f"{self.name.title()} cannot be used on {device}, which leaves torch's slower operations there"
            warnings.warn(f"{message}: {reason(problem)}", RuntimeWarning, stacklevel=4)

    def _register_versions(self) -> None:
        for operation in FORMULAS.keys() - _ONE_LAUNCH_IN_TORCH - products.VERSIONS.keys():
            operation.register(self.name)(partial(self._rowwise, operation))
        for operation, version in products.VERSIONS.items():
            operation.register(self.name)(partial(version, self))
        run_rows.register(self.name)(self._run_rows)
        ops.attention.register(self.name)(self._attention)
        ops.embedding.register(self.name)(self._embedding)
        ops.dequantize.register(self.name)(self._dequantize)

    def _run_rows(self, first: Tensor, others: tuple[Tensor, ...], run: Run) -> tuple[Tensor, ...]:
        given = [first, *others]
        if not all(products.is_aligned(given[pool]) for pool in run.pools):
            return run.reference(given)
        inputs = [products.aligned(x.to(operand.dtype)) for x, operand in zip(given, run.inputs, strict=True)]
        outputs = [first.new_empty(value.shape, dtype=torch.float32) for value in run.outputs]
        self.launch_run(run, inputs + outputs)
        return tuple(outputs)

    def _rowwise(self, operation: Operation, *args: Any) -> Tensor | None:
        if not (planned := run_of_one(operation, operation.positional(args, {}))):
            return operation.reference(*args)
        run, (first, *others) = planned
        return next(iter(self._run_rows(first, tuple(others), run)), None)

    def _dequantize(self, weight: Tensor, packing: str | None, into: torch.dtype | None = None) -> Tensor:
        if packing is None:
            return ops.dequantize.reference(weight, packing, into)
        out = weight.new_empty(*weight.shape[:-1], row_width(weight, packing), dtype=into or torch.float32)
        if out.numel():
            self.unpack(out.view(-1, out.shape[-1]), None, products.aligned(weight).view(-1, weight.shape[-1]), packing)
        return out

    def _embedding(self, ids: Tensor, weight: Tensor, packing: str | None) -> Tensor:
        if packing is None:
            return ops.embedding.reference(ids, weight, packing)
        out = weight.new_empty(*ids.shape, row_width(weight, packing), dtype=torch.float32)
        if out.numel():
            flat = products.aligned(ids.long()).view(-1)
            self.unpack(out.view(-1, out.shape[-1]), flat, products.aligned(weight), packing)
        return out

    def _attention(self, q: Tensor, k_pool: Tensor, v_pool: Tensor, slots: Tensor, lo: Tensor, hi: Tensor) -> Tensor:
        is_usual = k_pool.shape == v_pool.shape and k_pool.dtype == v_pool.dtype and k_pool.shape[2] == q.shape[2]
        if not (is_usual and len(q) and q.shape[1] % k_pool.shape[1] == 0):
            return ops.attention.reference(q, k_pool, v_pool, slots, lo, hi)
        indices = (slots.int(), lo.int().expand(len(q)), hi.int().expand(len(q)))
        return self.attend(*map(products.aligned, (q.float(), k_pool, v_pool, *indices)))


@cache
def _is_enabled(backend: GpuBackend) -> bool:
    return os.environ.get("GEMMA3N_KERNELS") != REFERENCE and backend.is_installed()
