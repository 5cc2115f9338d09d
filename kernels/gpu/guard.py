"""No binary computes for a user before it has agreed with the reference, on the very device."""

import itertools
import sys
import time
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from .. import checks
from ..checks import Variant
from ..operation import Operation
from ..runs.run import run_rows
from .trials import lookalike

_COMPILING_SECONDS = 0.2  # a first launch that takes longer has not come from the compiler's cache


class Binary(NamedTuple):
    """Tells apart whatever the compiler tells apart."""

    name: str
    source: Hashable
    settings: tuple
    device: torch.device
    branch: Hashable = None  # the arguments that take another way through it, which needs a check of its own


class _Unchecked(Exception):
    pass


class Guard:
    def __init__(self, backend: str) -> None:
        self.verdicts: dict[Binary | Variant, bool] = {}
        self._backend, self._launched, self._compiled = backend, set[Binary](), itertools.count(1)
        # While a user's call runs, this is None. Otherwise it collects what is launched.
        self._witnessed: ContextVar[set[Binary] | None] = ContextVar("witnessed", default=set())  # noqa: B039

    def run(self, operation: Operation, args: tuple) -> Any:
        variant = Variant.of(operation, args)
        while self.verdicts.get(variant, True):
            suspect: Binary | Variant = variant
            try:
                try:
                    with self._witnessing(None):
                        return operation.versions[self._backend](*args)
                except _Unchecked as unchecked:
                    suspect = unchecked.args[0]
                if suspect in self.verdicts and not self.verdicts[suspect]:
                    break
                self._check(variant, args, suspect)
            except torch.OutOfMemoryError:
                raise
            except Exception as problem:  # compilers raise many kinds
                if "out of memory" in str(problem):  # MPS has no class for it
                    raise
                result = operation.reference(*args)  # if this raises too, the call was at fault and not the kernel
                self.verdicts[suspect] = False
                kernel = f"the {self._backend.title()} kernel for {args[2].name if operation is run_rows else variant}"
                message = f"{kernel} gives way to torch's slower operations: {reason(problem)}"
                warnings.warn(f"{message}. Run `gemma3n doctor`", RuntimeWarning, stacklevel=2)
                return result
        return operation.reference(*args)

    def admits(self, binary: Binary) -> bool:
        """Every launch asks this. False means that it has to go through `first_launch`."""
        if (witnessed := self._witnessed.get()) is not None:
            witnessed.add(binary)
        elif not self.verdicts.get(binary):
            raise _Unchecked(binary)
        return binary in self._launched

    @contextmanager
    def first_launch(self, binary: Binary) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._launched.add(binary)
        # The first of all also waits for the compiler itself to load.
        if (seconds := time.perf_counter() - started) > _COMPILING_SECONDS and len(self._launched) > 1:
            if (count := next(self._compiled)) == 1:
                print("Compiling GPU kernels. They are kept, so the next start is faster.", file=sys.stderr)
            print(f"  {count}: {binary.name} ({seconds:.1f} s)", file=sys.stderr, flush=True)

    def unguarded(self) -> Any:
        """For launches whose results nobody reads."""
        return self._witnessing(set())

    @contextmanager
    def _witnessing(self, binaries: set[Binary] | None) -> Iterator[None]:
        earlier = self._witnessed.set(binaries)
        try:
            yield
        finally:
            self._witnessed.reset(earlier)

    def _check(self, variant: Variant, args: tuple, binary: Binary | Variant) -> None:
        launched: set[Binary] = set()

        def version(*given: Any) -> Any:
            with self._witnessing(launched):
                return variant.operation.versions[self._backend](*given)

        error = checks.error(variant, version, lookalike(variant.operation, args), args[0].device)
        if error > variant.tolerance:
            raise ArithmeticError(f"its result is off by {error:.1e} of the largest value")
        if binary not in launched:
            raise LookupError("its check ran another binary")
        self.verdicts.update(dict.fromkeys(launched - self.verdicts.keys(), True))


def reason(problem: BaseException) -> str:
    """One line of it. Triton's compiler quotes the source first, and ends with the cause."""
    while type(problem).__name__ == "CompilationError" and problem.__cause__:
        problem = problem.__cause__
    lines = [line for line in str(problem).splitlines() if line.strip(" ^")] or [type(problem).__name__]
    return lines[-1 if type(problem).__name__ == "CompilationError" else 0].strip()[:200]
