"""Gathers a program's row-wise calls into runs. Each waits until another kind of call needs its result."""

from typing import Any

from ..program import Call, Program, Value
from .formulas import FORMULAS
from .run import Run


def join_rows(program: Program) -> Program:
    steps: list[Call | Run] = []
    run, waiting = Run(), set[Value]()
    for call in program.calls:
        must_follow = not waiting.isdisjoint(call.inputs)
        if call.is_view and must_follow:
            run.calls.append(call)
        elif not run.add(call):
            following = Run()
            is_rowwise = call.function in FORMULAS and following.add(call)
            # What follows a write to the cache may read it.
            if run.calls and (is_rowwise or must_follow or (run.pools and not call.is_view)):
                steps.append(run)
                run, waiting = following, set()
            if not is_rowwise:
                steps.append(call)
                continue
        waiting.update(call.results)
    return Program(_needed_calls([*steps, run], program.output), program.output)


def _needed_calls(steps: list[Call | Run], output: Any) -> list[Call]:
    """Goes backwards, to learn which of a run's results and views anything reads."""
    needed, kept = {output}, []

    def keep(call: Call) -> None:
        if not (call.is_view and needed.isdisjoint(call.results)):
            needed.update(call.inputs)
            kept.append(call)

    for step in reversed(steps):
        if isinstance(step, Call):
            keep(step)
            continue
        for view in reversed([call for call in step.calls if call.is_view]):
            keep(view)
        if step.finish(needed).strands:
            calls = [call for call in step.calls if not call.is_view]
            keep(step.as_call() if len(calls) > 1 else calls[0])
    return kept[::-1]
