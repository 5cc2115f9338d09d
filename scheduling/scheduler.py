"""Continuous batching: decides which requests run in each step, on which tokens, and which must give way."""

import itertools
from typing import Generic

import numpy as np

from ..errors import CacheFull
from . import admission
from .chunks import plan_chunks
from .plan import Observers, Results, StepPlan, Work
from .prefixes import Prefix, PrefixIndex
from .request import Lane, Output, R
from .sequence_cache import SequenceCache
from .shifts import shift

MAX_RUNNING = 64  # in each lane
# Sliding cells kept behind the windows, over all requests, so that a prompt can branch off in the middle of another.
RETAINED_CELLS = 2048


class Scheduler(Generic[R]):
    """A step is `schedule`, the executor's `run`, and `update`. It may break off at any point."""

    def __init__(self, cache: SequenceCache, limit: int, budget: int) -> None:
        """limit: the most tokens in one sequence. budget: the prompt tokens of one lane in a step."""
        self.cache = cache
        self.limit = limit
        self.budget = budget
        self.observers = Observers()
        self.ids = itertools.count()  # for the sequences of requests and of prefixes
        self.prefixes = PrefixIndex(cache, self.ids)
        self.waiting: list[R] = []
        self.running: list[R] = []  # oldest first
        self._in_step: list[R] | None = None  # from `schedule` to `update`: the step's requests
        self._started_early: list[R] = []  # those in a step that the executor has begun by itself
        self._suspects: list[R] = []  # they were in a step that failed, and each gets one alone

    def schedule(self) -> StepPlan[R]:
        started_early = self._started_early
        self._started_early = []
        if self._in_step is not None:
            self._remove_orphans()
        self._in_step = []
        self.retire()
        for lane in Lane:
            self._admit(lane)

        if started_early:
            active = self._active()
            work = [_newest_token(request) for request in started_early if request in active]
        else:
            work = self._make_room(self._plan_work())
        self._in_step = [each.request for each in work]
        return StepPlan(work, is_started=bool(started_early), is_steady=self._is_steady(work))

    def update(self, plan: StepPlan[R], results: Results[R, Output]) -> None:
        for request, output in results.outputs.items():
            request.take(output)
            sequence = request.sequence
            if len(sequence.tokens) > self.limit and sequence.keep is None and not request.done:
                request.stop_at_limit()
            self._pass_checkpoints(request)
            retained = RETAINED_CELLS // len(self.running) if request.lane is Lane.TEXT else 0
            self.cache.release_window(sequence.id, max(self.cache.rewind_slack, retained))
        self.retire()
        if results.started_next:
            self._started_early = [each.request for each in plan.work]
        del self._suspects[:1]
        self._in_step = None

    def blame(self, error: Exception) -> None:
        """After a step has raised: fails the request that was alone in it, or has the next steps find the culprit."""
        stepped = self._in_step or []
        if len(stepped) > 1:
            self._suspects = stepped
            return
        culprits = stepped or self.running[-1:] or self.waiting[:1]
        if culprits:
            culprits[0].error = error

    def retire(self) -> None:
        """Frees the requests that have ended, and keeps what they computed as prefixes."""
        for request in [request for request in self.running if request.done]:
            self._remove(request)
        self.waiting = [request for request in self.waiting if not request.done]
        per_request = max(self.cache.windows, default=0) + self.cache.rewind_slack + self.budget
        self.prefixes.shrink_windows((len(self.running) + 2) * per_request + RETAINED_CELLS)

    def forget_prefixes(self) -> None:
        """For when the model has changed."""
        for request in self.running:
            request.sequence.shareable = False
        self.prefixes.clear()
        self._started_early = []

    # Admitting

    def _active(self) -> list[R]:
        return [request for request in self.running if not request.paused]

    def _admit(self, lane: Lane) -> None:
        queue = [request for request in self.waiting if request.lane is lane and not request.paused]
        backlogs = self._backlogs(lane) if queue else []
        for request in queue:
            if len(backlogs) >= MAX_RUNNING:
                return
            if admission.is_crowded(backlogs, len(request.sequence.tokens), self.budget):
                continue
            active = self._active()
            match = admission.Match()
            if self._may_share(request):
                prompt = admission.reusable_tokens(request)
                match = admission.best_match(self.cache, request, prompt[: self.limit - 1], self._known_prefixes())
                if admission.wait_for_sibling(self.cache, prompt, match.usable, active):
                    continue
            if active and not admission.fits(self.cache, request, match, active, self.limit):
                return
            if not self._swap_in(request):
                return
            self._start(request, match)
            backlogs = self._backlogs(lane)

    def _backlogs(self, lane: Lane) -> list[int]:
        """How many tokens each active request of the lane has yet to compute."""
        requests = [request for request in self._active() if request.lane is lane]
        return [len(request.sequence.tokens) - request.computed(self.cache) for request in requests]

    def _may_share(self, request: R) -> bool:
        return request.lane is Lane.TEXT and not request.sequence.shifted and not self.observers.needs_every_token

    def _known_prefixes(self) -> list[Prefix]:
        """What the running requests have computed, and then the idle prefixes, newest first."""
        live = [
            Prefix(request.sequence.id, np.array(request.sequence.tokens[: request.computed(self.cache)]))
            for request in self.running
            if request.sequence.shareable
        ]
        return live + self.prefixes.entries[::-1]

    def _start(self, request: R, match: admission.Match) -> None:
        sequence = request.sequence
        if match.prefix:
            self.cache.seq_cp(match.prefix.seq, sequence.id, 0, match.usable)
        sequence.shareable = self._may_share(request)
        if not sequence.started:
            request.reused_tokens = match.usable
            sequence.started = True
        if match.longest >= admission.WORTH_SHARING:  # two prompts part here, so a third may too
            sequence.checkpoints.add(match.longest)
        self.running.append(request)
        self.waiting.remove(request)

    # Planning

    def _plan_work(self) -> list[Work[R]]:
        active = self._active()
        self._suspects = [request for request in self._suspects if request in active]
        requests = self._suspects[:1] or active
        work = []
        for lane in Lane:
            starts = {request: self._resume(request) for request in requests if request.lane is lane}
            work += plan_chunks(self.cache, starts, self.budget, self.limit, self.observers)
        return work

    def _resume(self, request: R) -> int:
        """Makes the request's sequence ready for more tokens. Returns how many it then holds."""
        sequence = request.sequence
        sequence.swapped = None
        start = min(request.computed(self.cache), len(sequence.tokens) - 1)
        if start < self.cache.length(sequence.id):  # it ends in rejected drafts, or in a step that was started early
            start = self.cache.resumable_length(sequence.id, request.segment_around(start).start)
            self.cache.seq_rm(sequence.id, start)
        if request.segment_around(start + 1).stop <= self.limit:
            return start
        shift(self.cache, sequence, start)
        return request.computed(self.cache)

    def _is_steady(self, work: list[Work[R]]) -> bool:
        if not work or len(work) < len(self._active()) or self.observers.needs_every_token:
            return False
        for each in work:
            request = each.request
            sequence = each.request.sequence
            chooses_one_token = each.stop == len(sequence.tokens) and request.first_awaited is None
            goes_on = request.tokens_left > 1 and len(sequence.tokens) < self.limit
            if not (chooses_one_token and goes_on) or sequence.max_drafts:
                return False
        return self.cache.can_rewind  # a step that was started early may have to be taken back

    # Making room

    def _make_room(self, work: list[Work[R]]) -> list[Work[R]]:
        """Evicts, and then preempts the youngest requests, until the step fits. The oldest always does."""
        while work:
            seqs = [each.request.sequence.id for each in work]
            if self.cache.has_room(sum(each.cells for each in work), seqs):
                break
            if not self._evict():
                youngest = self.running[-1]
                self._preempt(youngest)
                work = [each for each in work if each.request is not youngest]
        return work

    def _evict(self) -> bool:
        """Frees the oldest idle prefix, or else the youngest paused request. Returns whether there was one."""
        if self.prefixes.entries:
            self.prefixes.drop_oldest()
            return True
        paused = [request for request in self.running if request.paused]
        if paused:
            self._preempt(paused[-1])
        return bool(paused)

    def _preempt(self, request: R) -> None:
        sequence = request.sequence
        if sequence.shifted:
            sequence.swapped = self.cache.export([sequence.id])
        self.waiting.insert(0, request)
        self._remove(request)

    def _swap_in(self, request: R) -> bool:
        """Puts back the rows of a shifted request that was preempted. Returns false if they do not fit."""
        sequence = request.sequence
        while sequence.swapped is not None:
            try:
                self.cache.restore(sequence.swapped, {sequence.id: sequence.id})
                break
            except CacheFull:
                if not self._evict():
                    return False
        return True

    # Leaving

    def _remove(self, request: R) -> None:
        self._remember(request, request.computed(self.cache))
        self.running.remove(request)
        self.cache.seq_rm(request.sequence.id)

    def _pass_checkpoints(self, request: R) -> None:
        checkpoints = request.sequence.checkpoints
        for length in sorted(checkpoints):
            if length <= request.computed(self.cache):
                self._remember(request, length)
                checkpoints.remove(length)

    def _remember(self, request: R, length: int) -> None:
        sequence = request.sequence
        if sequence.shareable and not request.error:
            self.prefixes.add(sequence.id, sequence.tokens[:length])

    def _remove_orphans(self) -> None:
        """The last step broke off, perhaps between making a sequence and recording its owner."""
        owned = {request.sequence.id for request in self.running} | {entry.seq for entry in self.prefixes.entries}
        for seq in set(self.cache.seqs()) - owned:
            self.cache.seq_rm(seq)


def _newest_token(request: R) -> Work[R]:
    length = len(request.sequence.tokens)
    return Work(request, length - 1, length)
