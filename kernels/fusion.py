"""The one pass between recording a step and replaying it. It joins calls into the fused operations of `ops/fused.py`.

A rule applies wherever the back end has a version of its operation. Neither a model nor a kernel knows of the rules.
A GPU then gets the row-wise calls that are left in runs, and the products that this leaves side by side as one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from . import ops
from .operation import Operation, backend_for
from .ops.fused import MAX_LINEARS
from .program import Call, Program, Value
from .runs.grouping import join_rows
from .runs.run import run_rows


class Match(NamedTuple):
    """Calls that one fused call replaces. It runs in the place of the first."""

    calls: list[Call]
    args: tuple
    results: list[Value]


class DataFlow:
    """Where a program's values come from."""

    def __init__(self, program: Program) -> None:
        self.calls = program.calls
        self._makers = {value: call for call in program.calls for value in call.results}
        self._uses = Counter([program.output, *(value for call in program.calls for value in call.inputs)])

    def calls_of(self, operation: Operation) -> list[Call]:
        return [call for call in self.calls if call.function is operation]

    def maker(self, value: Any, *operations: Operation) -> Call | None:
        """The call that computes `value`, if it is to one of these."""
        call = self._makers.get(value) if isinstance(value, Value) else None
        return call if call and call.function in operations else None

    def private_maker(self, value: Any, *operations: Operation) -> Call | None:
        """The same, if nothing else reads `value`, so that it need never exist."""
        return call if (call := self.maker(value, *operations)) and self._uses[value] == 1 else None


def _gate_and_up(flow: DataFlow) -> Iterator[Match]:
    for up in flow.calls_of(ops.linear):
        x, weight, packing, dtype, activated = up.args
        activation = flow.private_maker(activated, ops.gelu, ops.silu)
        gate = activation and flow.private_maker(activation.args[0], ops.linear)
        if activation and gate and gate.args[0] is x and gate.args[3] == dtype and gate.args[4] is None:
            weights = (gate.args[1:3], (weight, packing))
            yield Match([up, activation, gate], (x, weights, dtype, activation.function is ops.silu), up.results)


def _product_then_gate(flow: DataFlow) -> Iterator[Match]:
    for multiply in flow.calls_of(ops.multiply):
        activated, other = multiply.args
        activation = flow.private_maker(activated, ops.gelu, ops.silu)
        product = activation and flow.private_maker(activation.args[0], ops.linear)
        if activation and product and product.args[4] is None and getattr(other, "shape", None) == activated.shape:
            args = (*product.args[:4], activation.function is ops.silu, other)
            yield Match([multiply, activation, product], args, multiply.results)


def _products_of_one_input(flow: DataFlow) -> Iterator[Match]:
    groups: dict[tuple, list[Call]] = defaultdict(list)
    for call in flow.calls_of(ops.linear):
        x, weight, _, dtype, gate = call.args
        if isinstance(x, Value) and not isinstance(weight, Value) and gate is None:
            groups[x, dtype].append(call)
    for (x, dtype), group in groups.items():
        for start in range(0, len(group) - 1, MAX_LINEARS):
            calls = group[start : start + MAX_LINEARS]
            yield Match(calls, (x, tuple(call.args[1:3] for call in calls), dtype), [c.results[0] for c in calls])


def _neighbouring_products(flow: DataFlow) -> Iterator[Match]:
    groups: list[list[Call]] = [[]]
    for call in flow.calls:
        is_plain = call.function is ops.linear and call.args[4] is None
        is_apart = all(earlier.results[0] not in call.inputs for earlier in groups[-1])
        if not (is_apart and (call.is_view or is_plain)) or len(groups[-1]) == MAX_LINEARS:
            groups.append([])
        if is_plain:
            groups[-1].append(call)
    for group in groups:
        if len(group) > 1 and len({call.args[3] for call in group}) == 1:
            x, *others = (call.args[0] for call in group)
            args = (x, tuple(others), tuple(call.args[1:3] for call in group), group[0].args[3])
            yield Match(group[::-1], args, [call.results[0] for call in group])


def _norm_then_residual(flow: DataFlow) -> Iterator[Match]:
    for add in flow.calls_of(ops.add):
        for normed, residual in (add.args, add.args[::-1]):
            if norm := flow.private_maker(normed, ops.rms_norm):
                yield Match([add, norm], (*norm.args, residual), add.results)


def _residual_then_norm(flow: DataFlow) -> Iterator[Match]:
    for norm in flow.calls_of(ops.rms_norm):
        x, weight, eps = norm.args
        if (add := flow.maker(x, ops.add)) and not isinstance(weight, Value):
            yield Match([add, norm], (*add.args, weight, eps), add.results + norm.results)


RULES: dict[Operation, Callable[[DataFlow], Iterator[Match]]] = {
    ops.gated_linear: _gate_and_up,
    ops.activated_linear: _product_then_gate,
    ops.linears: _products_of_one_input,
    ops.rms_norm_then_add: _norm_then_residual,
    ops.add_then_rms_norm: _residual_then_norm,
}


def fuse(program: Program, device: torch.device) -> Program:
    backend = backend_for(device)
    if backend is None or not all(call.is_pure for call in program.calls):  # no call may move past a change in place
        return program
    for fused, rule in RULES.items():
        if backend.name in fused.versions:
            program = _apply(program, fused, rule(DataFlow(program)))
    if backend.name in run_rows.versions:
        program = join_rows(program)
        program = _apply(program, ops.separate_linears, _neighbouring_products(DataFlow(program)))
    return program


def _apply(program: Program, fused: Operation, matches: Iterator[Match]) -> Program:
    replaced: dict[Call, Call | None] = {}
    for calls, args, results in matches:
        if replaced.keys().isdisjoint(calls):
            replaced |= dict.fromkeys(calls) | {calls[0]: Call(fused, args, {}, results)}
    return Program([kept for call in program.calls if (kept := replaced.get(call, call))], program.output)
