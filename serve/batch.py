"""Batch inference: runs lines through the engine, in bounded memory, and gives their results in order."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ..scheduling import MAX_RUNNING
from .records import FOR_PLAIN_PROMPTS, Line, Task
from .served import Served

_MAX_HELD = 4 * MAX_RUNNING  # tasks in memory: those that run, and finished ones that wait for an earlier line


def check_defaults(served: Served, defaults: dict[str, Any]) -> None:
    """A bad flag is no line's fault, so it should stop the job."""
    options = served.runtime.options(defaults | FOR_PLAIN_PROMPTS)
    served.engine.requests([served.runtime.reader.plain([0])], options)


def results(lines: Iterable[Line], served: Served, defaults: dict[str, Any]) -> Iterator[str]:
    """One line of JSON for each line."""
    unread = iter(lines)
    scheduler = served.engine.scheduler
    held: deque[Task] = deque()
    while True:
        in_engine = len(scheduler.running) + len(scheduler.waiting)
        room = min(_MAX_HELD - len(held), MAX_RUNNING - in_engine)
        least = 0 if held else 1  # so that `held` stays empty only at the end of the input
        arrivals = [Task.of(line, served, defaults) for line in islice(unread, max(room, least))]
        held += arrivals
        if not held:
            return
        served.engine.serve_step([task.request for task in arrivals if task.request])
        while held and held[0].done:
            yield held.popleft().output()
