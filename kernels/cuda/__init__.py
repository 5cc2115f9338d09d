"""The CUDA back end. Each Triton kernel is checked at its first use, and gives way to the reference if it fails."""

import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from .. import checks, ops
from ..checks import Variant
from ..cpu.extension import REFERENCE
from ..operation import Operation

NAME = "triton"
DEVICE_TYPE = "cuda"  # the tests say "cpu", for Triton's interpreter
PACKINGS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")

_sound: dict[tuple[Variant, torch.device], bool] = {}
_unusable: set[torch.device] = set()


class Triton:
    name, packings = NAME, PACKINGS

    def serves(self, device: torch.device) -> bool:
        return serves(device) and register_versions()

    def run(self, operation: Operation, args: tuple) -> Any:
        key = Variant.of(operation, args), args[0].device
        try:
            if key not in _sound:
                _check(*key)
                _sound[key] = True
            if _sound[key]:
                return operation.versions[NAME](*args)
        except torch.OutOfMemoryError:
            raise
        except Exception as problem:  # Triton's compiler raises many kinds
            result = operation.reference(*args)  # if this raises too, the call was at fault and not the kernel
            _sound[key] = False
            message = f"the Triton kernel for {key[0]} gives way to torch's slower operations: {reason(problem)}"
            warnings.warn(f"{message}. Run `gemma3n doctor`", RuntimeWarning, stacklevel=2)
            return result
        return operation.reference(*args)


@cache
def enabled() -> bool:
    return os.environ.get("GEMMA3N_KERNELS") != REFERENCE and importlib.util.find_spec("triton") is not None


def serves(device: torch.device) -> bool:
    return device.type == DEVICE_TYPE and enabled() and device not in _unusable


@cache
def register_versions() -> bool:
    """Imports Triton, which takes a while."""
    return all(importlib.import_module(f".{name}", __name__) for name in ("paged", "products", "rowwise"))


def version(operation: Operation) -> Callable[..., Any]:
    """The Triton version itself, without a guard."""
    register_versions()
    return operation.versions[NAME]


def start(device: torch.device) -> None:
    """Finds out whether Triton runs on the device at all. It also needs a C compiler and Python's headers."""
    if device.type != DEVICE_TYPE or device in _unusable or os.environ.get("GEMMA3N_KERNELS") == REFERENCE:
        return
    try:
        version(ops.rms_norm)(*checks.moved(Variant(ops.rms_norm).example(1), device))
    except torch.OutOfMemoryError:
        pass  # which loading the model will explain
    except Exception as problem:
        _unusable.add(device)
        message = f"Triton cannot be used, so {device} runs torch's slower operations: {reason(problem)}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def _check(variant: Variant, device: torch.device) -> None:
    if (error := checks.worst_error(variant, version(variant.operation), device)) > variant.tolerance:
        raise ArithmeticError(f"its result is off by {error:.1e} of the largest value")


def reason(problem: Exception) -> str:
    """One line of it. Triton's compiler quotes the source first, and ends with the cause."""
    lines = [line for line in str(problem).splitlines() if line.strip(" ^")] or [type(problem).__name__]
    return lines[-1 if type(problem).__name__ == "CompilationError" else 0].strip()[:200]
