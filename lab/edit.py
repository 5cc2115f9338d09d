"""Activation editing: hooks that change what modules are given or give, for the length of a block."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import InvalidArgument
from ..errors.checks import check_int, integers
from ..model.paths import addressed, batch_axis, hooked, token_axis
from ..model.running import running

Edit = Callable[[Tensor], Tensor | None]
"""edit(output) -> the new output, or None after changing it in place. It gets one sequence, as in a trace."""
Positions = int | slice | Iterable[int] | Tensor
_Chooser = Callable[[Tensor], Tensor]  # positions [tokens] -> the indices of those to edit, in the edit's order

EDITS_USAGE = 'edits map patterns to functions, as in {"layers.*.laurel": lambda x: x * 0}'


@contextmanager
def editing(model: nn.Module, edits: Mapping[str, Edit], positions: Positions | None = None) -> Iterator[None]:
    if not all(map(callable, edits.values())):
        raise InvalidArgument(EDITS_USAGE)
    choose = None if positions is None else _chooser(positions)
    with ExitStack() as hooks:
        for pattern, edit in edits.items():
            for path in addressed(model, [pattern]):
                hook = _Hook(edit, path, batch_axis(path, model), token_axis(path, model), choose)
                hooks.enter_context(hooked(model, path, hook))
        yield


@dataclass(frozen=True, eq=False)
class _Hook:
    edit: Edit
    path: str
    batch_axis: int
    token_axis: int  # in one sequence
    choose: _Chooser | None

    def __call__(self, output: Tensor) -> Tensor:
        if self.choose is None and self._is_flat(output):
            return self._edited(output)
        rows = output.unbind(self.batch_axis)
        if self.choose is None:
            return torch.stack(list(map(self._edited, rows)), self.batch_axis)
        chosen = map(self.choose, self._positions(output))
        return torch.stack(list(map(self._edited_at, rows, chosen)), self.batch_axis)

    def _is_flat(self, output: Tensor) -> bool:
        """The head is sometimes given a plain list of tokens. Ids [batch, tokens] are no such list."""
        return output.ndim <= 2 and output.is_floating_point()

    def _positions(self, output: Tensor) -> Tensor:
        """Of the output's tokens: [batch, tokens]"""
        tokens = running.tokens
        if tokens is not None and not self._is_flat(output):
            is_kept_only = self.path.startswith("lm_head") and tokens.keep is not None
            positions = tokens.positions[:, tokens.keep] if is_kept_only else tokens.positions
            found = output.shape[self.batch_axis], output.select(self.batch_axis, 0).shape[self.token_axis]
            if positions.shape == found:
                return positions
        raise InvalidArgument(f"positions= cannot apply to {self.path} here, because it has no row for each token")

    def _edited_at(self, row: Tensor, places: Tensor) -> Tensor:
        places = places.to(row.device)
        if not len(places):
            return row
        return row.index_copy(self.token_axis, places, self._edited(row.index_select(self.token_axis, places)))

    def _edited(self, output: Tensor) -> Tensor:
        given = output.clone()  # the output may be the very tensor that another part of the layer still needs
        result = self.edit(given)
        if result is None:
            result = given
        if not isinstance(result, Tensor):
            raise InvalidArgument(f"the edit of {self.path} returned {type(result).__name__}, not a tensor or None")
        try:
            return torch.broadcast_to(result, given.shape).to(output).contiguous()
        except RuntimeError:
            shapes = f"{list(given.shape)} and returned {list(result.shape)}"
            raise InvalidArgument(
                f"the edit of {self.path} was given {shapes}, which does not broadcast to that"
            ) from None


def _chooser(given: Positions) -> _Chooser:
    if isinstance(given, slice):
        start = check_int("the start of positions", given.start or 0, 0)
        stop = np.inf if given.stop is None else check_int("the end of positions", given.stop, 0)
        step = check_int("the step of positions", 1 if given.step is None else given.step, 1)
        return lambda at: ((at >= start) & (at < stop) & ((at - start) % step == 0)).nonzero().flatten()
    if isinstance(given, Set):
        given = sorted(given)
    elif isinstance(given, Iterator):
        given = list(given)
    is_one = isinstance(given, int) or getattr(given, "ndim", None) == 0
    wanted = torch.from_numpy(integers("positions", [given] if is_one else given))
    if (wanted < 0).any():
        raise InvalidArgument(f"positions count from 0, because a generation has no last token: not {wanted.min()}")
    if len(wanted.unique()) < len(wanted):
        raise InvalidArgument("positions names a token twice")
    return lambda at: (wanted.to(at.device)[:, None] == at).nonzero()[:, 1]
