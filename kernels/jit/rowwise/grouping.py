"""The pass that groups a graph's row-wise calls into fused kernels."""

from torch import Tensor

from ..graph import Call, Graph, Value
from .fused_kernel import FusedKernel


def fuse_rowwise_calls(graph: Graph) -> Graph:
    return Graph(_as_calls(_group(graph.calls), graph.output), graph.output)


def _group(calls: list[Call]) -> list[Call | FusedKernel]:
    """One kernel is open at a time. Other calls overtake it for as long as they can, so that it can keep growing."""
    steps: list[Call | FusedKernel] = []
    kernel = FusedKernel()
    pending: set[Value] = set()  # the results of the open kernel, and views of them
    for call in calls:
        needs_kernel = not pending.isdisjoint(call.inputs)
        if call.is_view and needs_kernel:
            kernel.calls.append(call)
            pending.update(call.results)
            continue
        if kernel.try_add(call):
            pending.update(call.results)
            continue

        next_kernel = FusedKernel()
        starts_next_kernel = next_kernel.try_add(call)
        may_read_written_cache = bool(kernel.written_inputs) and not call.is_view
        if starts_next_kernel or needs_kernel or may_read_written_cache:
            steps.append(kernel)
            kernel = next_kernel
            pending = set()
        if starts_next_kernel:
            pending.update(call.results)
        else:
            steps.append(call)
    return [*steps, kernel]


def _as_calls(steps: list[Call | FusedKernel], output: Value | Tensor) -> list[Call]:
    """Finishes each kernel. It goes backwards, to learn which results and which views are used at all."""
    needed = {output} if isinstance(output, Value) else set()
    reversed_calls = []

    def keep(call: Call) -> None:
        is_unused_view = call.is_view and needed.isdisjoint(call.results)
        if not is_unused_view:
            needed.update(call.inputs)
            reversed_calls.append(call)

    for step in reversed(steps):
        if isinstance(step, Call):
            keep(step)
            continue
        for call in reversed(step.calls):
            if call.is_view:
                keep(call)
        step.finish(needed)
        if not step.programs:  # nothing that it computes is used
            continue
        computing = step.computing_calls
        keep(step.as_call() if len(computing) > 1 else computing[0])
    return reversed_calls[::-1]
