"""A run: its calls, which define the result, and its strands, from which a back end writes the kernel."""

from collections.abc import Container, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..operation import Operation, operation
from ..program import Call, Value, map_leaves, tensors_in
from ..samples import Sample
from .formulas import FORMULAS, ON_STREAMS
from .strand import Operand, Strand, Unfit, require

_MAX_ARGUMENTS = 30  # Metal binds 31 buffers, and one of them holds the strands' sizes


class Run:
    """`add` calls to it, and then `finish` it. Its kernel takes the inputs p0, p1, ..., and then the outputs."""

    def __init__(self) -> None:
        self.calls: list[Call] = []  # with views of their results
        self.inputs: list[Operand] = []
        self.outputs: list[Value] = []
        self.strands: list[Strand] = []
        self.pools: set[int] = set()  # the inputs that it writes to
        self.kernels: dict[str, Any] = {}  # for a back end to keep its own
        self._computed: dict[Value, Strand] = {}

    @property
    def name(self) -> str:
        """For messages and profiles."""
        names = [call.function.__name__ for call in self.calls if not call.is_view]
        return names[0] if len(names) == 1 else f"run_of_{len(names)}_from_{names[0]}_to_{names[-1]}"

    def add(self, call: Call) -> bool:
        """Returns whether the call fits. If not, nothing has changed."""
        if not isinstance(function := call.function, Operation) or function not in FORMULAS:
            return False
        inputs = len(self.inputs)
        try:
            operands = sum(isinstance(arg, Operand) for arg in call.args)
            require(inputs + len(self._computed) + operands < _MAX_ARGUMENTS)
            strand = self._strand_for(call.args[0], function in ON_STREAMS)
            result = FORMULAS[function](strand, *call.args)
        except Unfit:
            del self.inputs[inputs:]
            return False
        if strand not in self.strands:
            self.strands.append(strand)
        if result is None:
            self.pools.add(self._position(call.args[1]))
        else:
            strand.results[call.results[0]], self._computed[call.results[0]] = result, strand
        self.calls.append(call)
        return True

    def finish(self, needed: Container[Value]) -> "Run":
        """Only the results that are needed elsewhere go to memory."""
        self.outputs = [value for value in self._computed if value in needed]
        for number, value in enumerate(self.outputs, len(self.inputs)):
            self._computed[value].save(f"p{number}", self._computed[value].results[value])
        self.strands = [strand for strand in self.strands if strand.stores]
        return self

    def as_call(self) -> Call:
        return Call(run_rows, (self.inputs[0], tuple(self.inputs[1:]), self), {}, self.outputs)

    def reference(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        tensors = {id(operand): tensor for operand, tensor in zip(self.inputs, inputs, strict=True)}
        for call in self.calls:
            if any(id(value) not in tensors for value in call.inputs):
                continue  # a view that also takes a tensor from elsewhere, and is only used there
            args, kwargs = (
                map_leaves(lambda leaf: tensors.get(id(leaf), leaf), each) for each in (call.args, call.kwargs)
            )
            if call.function is ops.linear:
                args = (*args[:3], torch.float32)
            results = tensors_in(getattr(call.function, "reference", call.function)(*args, **kwargs))
            tensors.update(
                (id(value), tensor.contiguous()) for value, tensor in zip(call.results, results, strict=True)
            )
        return tuple(tensors[id(value)] for value in self.outputs)

    def _strand_for(self, x: Operand, has_streams: bool) -> Strand:
        shape = x.shape[has_streams:]
        require(shape and shape[-1] > 0 and shape.numel())
        sizes = shape.numel() // shape[-1], shape[-1]
        for strand in self.strands:
            if strand.has_numbers(x):
                return strand
        alike = (strand for strand in self.strands if (strand.rows, strand.width) == sizes)
        return next(alike, None) or Strand(*sizes, lambda x: f"p{self._position(x)}", self._computed)

    def _position(self, x: Operand) -> int:
        if not any(x is each for each in self.inputs):
            self.inputs.append(x)
        return next(position for position, each in enumerate(self.inputs) if each is x)


def _example(sample: Sample) -> tuple:
    """A norm, a router and a correction of the streams."""
    given = [sample.x(), sample.normal(4, sample.width).half() / 16, sample.streams()]
    x, router, streams = (Value.like(tensor) for tensor in given)
    normed, gains, corrected = Value.like(given[0]), Value.like(given[0][:, :4].clone()), Value.like(given[2])
    run = Run()
    run.add(Call(ops.rms_norm, (x, None, 1e-6), {}, [normed]))
    run.add(Call(ops.linear, (normed, router, None, None, None), {}, [gains]))
    run.add(Call(ops.altup_correct, (streams, normed, gains, 0), {}, [corrected]))
    return given[0], tuple(given[1:]), run.finish([gains, corrected])


@operation(_example)
def run_rows(first: Tensor, others: tuple[Tensor, ...], run: Run) -> tuple[Tensor, ...]:
    """The outputs of a run, from its inputs."""
    return run.reference((first, *others))


def run_of_one(operation: Operation, args: tuple) -> tuple[Run, list[Tensor]] | None:
    """For a call outside of a recorded step: the run that holds just that call, and its inputs."""
    planned = _plan(operation, *((arg.shape, arg.dtype) if isinstance(arg, Tensor) else arg for arg in args))
    return planned and (planned[0], [args[place] for place in planned[1]])


@lru_cache(maxsize=1024)
def _plan(operation: Operation, *described: Any) -> tuple[Run, list[int]] | None:
    args = tuple(Value(*each) if isinstance(each, tuple) else each for each in described)
    results, run = [] if operation is ops.store else [Value(args[0].shape, torch.float32)], Run()
    if not run.add(Call(operation, args, {}, results)):
        return None
    return run.finish(results), [args.index(each) for each in run.inputs]
