"""Continuous batching: each step decodes one batch for all running requests, and decides who runs next.

How far a request has got is always read from the cache, so a step can break off anywhere and the next is still right.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..errors import CacheFull
from ..kernels.devices import explaining_memory
from .batch import Batch
from .context import Context, rewind_slack
from .device_sampling import choose_all
from .prefixes import Prefix, PrefixIndex, common_length
from .request import Request
from .sampling import Choice, Question, choose

MAX_RUNNING = 64
# Sliding cells kept behind the windows, over all requests, so that a prompt can branch off in the middle of another.
RETAINED_CELLS = 2048
_SCORED_ROWS = 128  # of prompts' logits in one step: 134 MB with Gemma's vocabulary
_WORTH_SHARING = 16  # tokens; a shorter common prefix is neither waited for nor indexed


@dataclass
class _Work:
    request: Request
    tokens: list[int]  # to decode, drafts included
    drafts: list[int]
    questions: list[Question]  # for the last tokens


class Scheduler:
    def __init__(self, context: Context, limit: int, vocabulary: int) -> None:
        """limit: the most tokens in one sequence. vocabulary: how many ids may be sampled."""
        self.context, self.cache = context, context.cache
        self.limit, self._vocabulary = limit, vocabulary
        self.ids = itertools.count()
        self.index = PrefixIndex(self.cache, self.ids)
        self.waiting: list[Request] = []
        self.running: list[Request] = []  # oldest first
        self.sharing = True  # off while hooks watch the model
        self._window = max(self.cache.windows, default=0)
        self._slack = rewind_slack(self.cache)
        self._mid_step = False
        self._stepped: list[Request] = []  # those in the last step
        self._suspects: list[Request] = []  # they were in a step that failed, and each gets one alone

    def step(self) -> None:
        if self._mid_step:  # the last one broke off, perhaps between making a sequence and recording its owner
            owned = {request.seq for request in self.running} | {entry.seq for entry in self.index.entries}
            for seq in set(self.cache.seqs()) - owned:
                self.cache.seq_rm(seq)
        self._mid_step, self._stepped = True, []
        self.retire()
        self._admit()
        if work := self._make_room(self._plan()):
            self._stepped = [w.request for w in work]
            self._decode(work)
        self.retire()
        self._mid_step, self._stepped, self._suspects = False, [], self._suspects[1:]

    def blame(self, error: Exception) -> None:
        """After `step` raised: ends the request that was alone in it, or has the next steps find out which it was."""
        if len(self._stepped) > 1:
            self._suspects = self._stepped
        elif culprits := self._stepped or self.running[-1:] or self.waiting[:1]:
            culprits[0].error = error

    def retire(self) -> None:
        """Frees the requests that have ended, leaving what they computed in the index."""
        for request in [r for r in self.running if r.done]:
            self._leave(request)
        self.waiting = [request for request in self.waiting if not request.done]
        in_windows = (len(self.running) + 2) * (self._window + self._slack + self.context.micro_batch)
        self.index.shrink_windows(in_windows + RETAINED_CELLS, self._slack)

    def forget_prefixes(self) -> None:
        for request in self.running:
            request.shareable = False
        self.index.clear()

    def _computed(self, request: Request) -> int:
        # With drafts, the row in the newest token's place may be a rejected guess.
        rows = min(self.cache.length(request.seq), len(request.tokens) - bool(request.options.draft))
        return min(rows, request.unscored.start - 1) if request.unscored else rows

    def _leave(self, request: Request) -> None:
        self._remember(request, self._computed(request))
        self.running.remove(request)
        self.cache.seq_rm(request.seq)

    def _remember(self, request: Request, length: int) -> None:
        if request.shareable and not request.error:
            self.index.add(request.seq, np.array(request.tokens[:length]))

    def _admit(self) -> None:
        for request in [r for r in self.waiting if not r.paused]:
            active = [r for r in self.running if not r.paused]
            if (
                len(active) >= MAX_RUNNING
                or sum(len(r.tokens) - self._computed(r) for r in active) > 2 * self.context.micro_batch
            ):
                return
            # Tokens whose logits are needed are always computed: the last one, and those before the scored ones.
            reusable = request.unscored.start - 1 if request.unscored else -1
            prompt = np.array(request.tokens[: 0 if request.shifted or not self.sharing else reusable], np.int64)
            source, reused, common = self._find_prefix(prompt)
            if self._awaits_sibling(prompt, reused, active):
                continue
            if active and not self._fits(request, active, source, reused):
                return
            if request.swapped is not None:
                if not self._swap_in(request):
                    return
            elif source:
                self.cache.seq_cp(source.seq, request.seq, 0, reused)
            request.shareable = self.sharing and not request.shifted
            if not request.started:
                request.started, request.result.reused_tokens = True, reused
            if common >= _WORTH_SHARING:  # two prompts part here, so a third may too
                request.checkpoints.add(common)
            self.running.append(request)
            self.waiting.remove(request)

    def _find_prefix(self, prompt: np.ndarray) -> tuple[Prefix | None, int, int]:
        """The best start for a prompt and its usable length, and the longest match even where its window is lost."""
        live = [Prefix(r.seq, np.array(r.tokens[: self._computed(r)])) for r in self.running if r.shareable]
        best, usable, longest = None, 0, 0
        for candidate in (*live, *reversed(self.index.entries)):
            common = min(common_length(prompt, candidate.tokens), self.limit - 1)
            longest = max(longest, common)
            if common > usable and (length := self.cache.resumable_length(candidate.seq, common)) > usable:
                best, usable = candidate, length
        return best, usable, longest

    def _awaits_sibling(self, prompt: np.ndarray, reused: int, active: list[Request]) -> bool:
        """Whether a running request is about to compute a part of this prompt."""
        for other in active:
            computed = self._computed(other)
            if other.shareable and computed < other.result.prompt_tokens:
                common = common_length(prompt, np.array(other.tokens))
                if common > computed and (common - reused >= _WORTH_SHARING or reused < common == len(prompt)):
                    other.checkpoints.add(common)
                    return True
        return False

    def _fits(self, request: Request, active: list[Request], source: Prefix | None, reused: int) -> bool:
        """Whether the known tokens of all would fit, if every idle prefix and paused stream gave way."""
        needed = min(len(request.tokens), self.limit) - reused + len(active)
        needed += sum(min(len(r.tokens), self.limit) - self._computed(r) for r in active)
        if needed <= self.cache.free_cells:
            return True
        held = ({source.seq: reused} if source else {}) | dict.fromkeys(r.seq for r in active)
        return self.cache.cells_held(held) + needed <= self.cache.capacity

    def _swap_in(self, request: Request) -> bool:
        assert request.swapped is not None
        while True:
            try:
                self.cache.restore(request.swapped, {request.seq: request.seq})
            except CacheFull:
                if not self._evict():
                    return False
            else:
                return True

    def _evict(self) -> bool:
        """Frees the idlest holder of cells, if there is one."""
        if self.index.entries:
            self.index.drop(self.index.entries[0])
        elif paused := [request for request in self.running if request.paused]:
            self._preempt(paused[-1])
        else:
            return False
        return True

    def _preempt(self, request: Request) -> None:
        if request.shifted:
            request.swapped = self.cache.export([request.seq])
        self.waiting.insert(0, request)
        self._leave(request)

    def _plan(self) -> list[_Work]:
        work, budget, scorable = [], self.context.micro_batch, _SCORED_ROWS
        self._suspects = [request for request in self._suspects if request in self.running and not request.paused]
        for request in self._suspects[:1] or [r for r in self.running if not r.paused]:
            request.swapped = None
            start = min(self._computed(request), len(request.tokens) - 1)
            if start < self.cache.length(request.seq):  # rejected drafts
                self.cache.seq_rm(request.seq, start)
            if start == self.limit:
                start = self._shift(request)
            pending = len(request.tokens) - start
            count = 1 if pending == 1 else min(pending, budget, self.limit - start)
            if unscored := request.unscored:
                count = min(count, unscored.start - 1 - start + scorable)
                scorable -= max(0, start + count - (unscored.start - 1))
            budget -= count if pending > 1 else 0
            drafts = self._draft(request) if pending == 1 else []
            if count:
                tokens = request.tokens[start : start + count] + drafts
                work.append(_Work(request, tokens, drafts, request.questions(start + count, drafts)))
        return work

    def _draft(self, request: Request) -> list[int]:
        options = request.options
        count = int(min(options.draft_tokens, request.tokens_left - 1, self.limit - len(request.tokens)))
        return options.draft(request.tokens, count) if options.draft and count > 0 and not options.schema else []

    def _shift(self, request: Request) -> int:
        """Drops about half of what follows the kept tokens, and moves the rest down. Returns the new length."""
        keep, full = request.options.keep, self.limit
        dropped = max(1, (full - keep) // 2)
        # The window must not reach kept tokens that may have been released, which depends on the other requests.
        for window in self.cache.windows:
            if keep and full > window + self._slack:
                dropped = min(dropped, full - keep - window + 1)
        request.shareable, request.shifted = False, True
        try:
            if dropped < 1:  # it would in any case, so start afresh from the shortened text
                dropped = max(1, (full - keep) // 2)
                self.cache.seq_rm(request.seq)
            self.cache.seq_rm(request.seq, keep, keep + dropped)
            self.cache.seq_add(request.seq, keep + dropped, -1, -dropped)
            del request.tokens[keep : keep + dropped]
        except BaseException:
            self.cache.seq_rm(request.seq)
            raise
        return self._computed(request)

    def _make_room(self, work: list[_Work]) -> list[_Work]:
        """Evicts, and then preempts the youngest requests, until the step fits. The oldest always does."""
        while work and not self.cache.has_room(sum(len(w.tokens) for w in work), [w.request.seq for w in work]):
            if not self._evict():
                self._preempt(youngest := self.running[-1])
                work = [w for w in work if w.request is not youngest]
        return work

    def _decode(self, work: list[_Work]) -> None:
        batch = Batch(
            tokens=[token for w in work for token in w.tokens],
            seqs=[w.request.seq for w in work for _ in w.tokens],
            logits=[i >= len(w.tokens) - len(w.questions) for w in work for i in range(len(w.tokens))],
        )
        choices = iter(self._choose(self.context.decode(batch), [asked for w in work for asked in w.questions]))
        retained = max(self._slack, RETAINED_CELLS // len(self.running))
        for w in work:
            request = w.request
            request.advance([next(choices) for _ in w.questions], w.drafts)
            if len(request.tokens) > self.limit and not (request.done or request.options.context_shift):
                request.finish("length")
            for length in sorted(n for n in request.checkpoints if n <= self._computed(request)):
                self._remember(request, length)
                request.checkpoints.remove(length)
            self.cache.release_window(request.seq, retained)

    def _choose(self, logits: Tensor, questions: list[Question]) -> list[Choice]:
        if questions and not logits.is_cpu:
            with explaining_memory(
                logits.device, f"sampling {len(questions)} tokens", "Set top_k, or use fewer sequences"
            ):
                return choose_all(logits, questions, self._vocabulary)
        return [choose(row, question, self._vocabulary) for row, question in zip(logits, questions, strict=True)]
