"""A recording: one function that has been traced and fused, and is lowered at its first replay."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .call_list import CallList
from .lowering import Executable, Lower
from .passes import fuse
from .trace import trace


class Recording:
    """Calls `function` once. `replay` then computes its result again, from the present contents of the same tensors.

    lower: makes the graph executable. With None, each replay makes the fused calls from Python.
    dry_run_inputs: see `trace`.
    """

    def __init__(
        self, function: Callable[[], Tensor], lower: Lower | None, dry_run_inputs: Sequence[Tensor] = ()
    ) -> None:
        self._lower = lower
        self._lowered: Executable | None = None
        self.result: Tensor | None = None  # of that one call. A dry run has none
        self.replayable = False
        traced = trace(function, dry_run_inputs)
        if traced is None:
            return
        self.graph = fuse(traced.graph, traced.result.device)
        self.replayable = traced.is_replayable
        if not dry_run_inputs:
            self.result = traced.result

    @property
    def is_batch_invariant(self) -> bool:
        """Whether each token's result is the same to the last bit in any batch. False until it has been lowered."""
        return isinstance(self._lowered, CallList) and self._lowered.is_batch_invariant

    def replay(self) -> Tensor:
        """The next replay may overwrite what it returns."""
        if self._lower is None:
            return self.graph.run()
        if self._lowered is None:
            self._lowered = self._lower(self.graph.run)
            return self._lowered.result
        return self._lowered.replay()
