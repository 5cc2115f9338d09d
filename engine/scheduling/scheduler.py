"""Continuous batching: each step decodes for all running requests, and decides who runs next.

Generating, scoring and embedding all go through it.

How far a request has got is always read from the cache, so a step can break off anywhere and the next is still right.
"""

import itertools
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from torch import Tensor

from ...errors import CacheFull
from ...kernels.devices import explaining_memory, works_in_background
from ..assisted import Assisted, Prediction
from ..context import Context, rewind_slack
from ..device_sampling import answers, as_choices
from ..embedding import EmbeddingRequest
from ..request import Lane, Request
from ..sampling import Choice, TokenRule, choose
from .lookahead import Ahead, goes_on, look_ahead
from .prefixes import Prefix, PrefixIndex, common_length
from .shares import is_crowded, prompt_shares
from .shifts import plan_shift
from .unbroken import has_runs, run_around
from .work import Work, batch_of

MAX_RUNNING = 64
# Sliding cells kept behind the windows, over all requests, so that a prompt can branch off in the middle of another.
RETAINED_CELLS = 2048
_SCORED_ROWS = 128  # of prompts' logits in one step: 134 MB with Gemma's vocabulary
_WORTH_SHARING = 16  # tokens; a shorter common prefix is neither waited for nor indexed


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
        self.looks_ahead = works_in_background(context.device) and self.cache.can_rewind
        self._config, self._has_runs = context.config, has_runs(context.config)
        self._ahead: Ahead | None = None
        self._is_model_fixed = False
        self._window = max(self.cache.windows, default=0)
        self._slack = rewind_slack(self.cache)
        self._mid_step = False
        self._stepped: list[Request] = []  # those in the last step
        self._suspects: list[Request] = []  # they were in a step that failed, and each gets one alone

    def step(self, is_model_fixed: bool = False) -> None:
        """is_model_fixed: whether even those who read a stream cannot edit the model before the next step."""
        ahead, self._ahead, self._is_model_fixed = self._ahead, None, is_model_fixed
        if self._mid_step:  # the last one broke off, perhaps between making a sequence and recording its owner
            owned = {request.seq for request in self.running} | {entry.seq for entry in self.index.entries}
            for seq in set(self.cache.seqs()) - owned:
                self.cache.seq_rm(seq)
        self._mid_step, self._stepped = True, []
        self.retire()
        for lane in Lane:
            self._admit(lane)
        if ahead:
            self._stepped = ahead.requests
            rules, logits = ahead.still_wanted(set(self._active()))
            self._take_logits([Work.choosing(r, r.tokens[-1:], [], each) for r, each in rules.items()], logits)
        elif work := self._make_room(self._plan()):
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
        self._ahead = None

    def _active(self) -> list[Request]:
        return [request for request in self.running if not request.paused]

    def _computed(self, request: Request) -> int:
        # With drafts, the row in the newest token's place may be a rejected guess.
        rows = min(self.cache.length(request.seq), len(request.tokens) - bool(request.options.draft))
        return rows if request.first_unread is None else min(rows, request.first_unread)

    def _leave(self, request: Request) -> None:
        self._remember(request, self._computed(request))
        self.running.remove(request)
        self.cache.seq_rm(request.seq)

    def _remember(self, request: Request, length: int) -> None:
        if request.shareable and not request.error:
            self.index.add(request.seq, np.array(request.tokens[:length]))

    def _admit(self, lane: Lane) -> None:
        backlogs = None
        for request in [r for r in self.waiting if r.lane is lane and not r.paused]:
            if backlogs is None:
                active = self._active()
                backlogs = [len(r.tokens) - self._computed(r) for r in active if r.lane is lane]
            if len(backlogs) >= MAX_RUNNING:
                return
            if is_crowded(backlogs, len(request.tokens), self.context.micro_batch):
                continue
            shares = self.sharing and lane is Lane.TEXT and not request.shifted
            # Tokens whose logits are needed are always computed: the last one, and those before the scored ones.
            reusable = -1 if request.first_unread is None else request.first_unread
            prompt = np.array(request.tokens[: reusable if shares else 0], np.int64)
            source, reused, common = self._find_prefix(prompt, request)
            if self._awaits_sibling(prompt, reused, active):
                continue
            if active and not self._fits(request, active, source, reused):
                return
            if request.swapped is not None:
                if not self._swap_in(request):
                    return
            elif source:
                self.cache.seq_cp(source.seq, request.seq, 0, reused)
            request.shareable = shares
            if not request.started:
                request.started, request.result.reused_tokens = True, reused
            if common >= _WORTH_SHARING:  # two prompts part here, so a third may too
                request.checkpoints.add(common)
            self.running.append(request)
            self.waiting.remove(request)
            backlogs = None

    def _find_prefix(self, prompt: np.ndarray, request: Request) -> tuple[Prefix | None, int, int]:
        """The best start for a prompt and its usable length, and the longest match even where its window is lost."""
        if not len(prompt):
            return None, 0, 0
        live = [Prefix(r.seq, np.array(r.tokens[: self._computed(r)])) for r in self.running if r.shareable]
        best, usable, longest = None, 0, 0
        for candidate in (*live, *reversed(self.index.entries)):
            common = min(common_length(prompt, candidate.tokens), self.limit - 1)
            common = self._run_around(request, common).start if common > usable else common
            longest = max(longest, common)
            if common > usable and (length := self.cache.resumable_length(candidate.seq, common)) > usable:
                best, usable = candidate, length
        return best, usable, longest

    def _awaits_sibling(self, prompt: np.ndarray, reused: int, active: list[Request]) -> bool:
        """Whether a running request is about to compute a part of this prompt."""
        for other in active:
            computed = self._computed(other)
            if other.shareable and computed < other.result.prompt_tokens:
                common = self._run_around(other, common_length(prompt, np.array(other.tokens))).start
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

    def _resume_at(self, request: Request) -> int:
        """Readies its sequence for a step. Returns how many tokens that holds."""
        request.swapped = None
        start = min(self._computed(request), len(request.tokens) - 1)
        if start < self.cache.length(request.seq):  # rejected drafts, or a step that started early
            start = self.cache.resumable_length(request.seq, self._run_around(request, start).start)
            self.cache.seq_rm(request.seq, start)
        is_full = self._run_around(request, start + 1).stop > self.limit
        return self._shift(request, start) if is_full else start

    def _run_around(self, request: Request, cut: int) -> range:
        if not self._has_runs or cut >= len(request.tokens):
            return range(cut, cut)
        return run_around(self._config, request.ids(request.tokens), cut)

    def _chunk(self, request: Request, start: int, most: int) -> int:
        """How many tokens to take: about `most`, so that they end where a sequence can."""
        if not self.cache.can_rewind:  # a prefix can be kept only as it is passed
            most = min([most, *(length - start for length in request.checkpoints if length > start)])
        run = self._run_around(request, start + most)
        if run.start > start or not most:
            return most and run.start - start
        return run.stop - start if run.stop <= self.limit else 0

    def _plan(self) -> list[Work]:
        self._suspects = [request for request in self._suspects if request in self.running and not request.paused]
        requests = self._suspects[:1] or self._active()
        return [work for lane in Lane for work in self._plan_lane([r for r in requests if r.lane is lane])]

    def _plan_lane(self, requests: list[Request]) -> list[Work]:
        work, scorable, starts = [], _SCORED_ROWS, list(map(self._resume_at, requests))
        backlogs = [len(request.tokens) - start for request, start in zip(requests, starts, strict=True)]
        shares = prompt_shares(backlogs, self.context.micro_batch)
        for request, start, pending, share in zip(requests, starts, backlogs, shares, strict=True):
            count = min(share, self.limit - start)
            if unscored := request.unscored:
                count = min(count, unscored.start - 1 - start + max(scorable, 0))
            if count and self.context.watch.has_hooks:
                count = self._count_under_hooks(request, start, count)
            count = self._chunk(request, start, count)
            scorable -= max(0, start + count - (unscored.start - 1)) if unscored else 0
            drafts = self._draft(request) if pending == 1 else []
            if not (tokens := request.tokens[start : start + count] + drafts):
                continue
            if isinstance(request, EmbeddingRequest):
                work.append(Work(request, tokens, [], request.outputs(start, count), []))
            else:
                work.append(Work.choosing(request, tokens, drafts, request.rules(start + count, drafts)))
        return work

    def _count_under_hooks(self, request: Request, start: int, count: int) -> int:
        """A hook may treat a step's last token specially. So scored tokens get a step each, as generated ones do."""
        left_of_prompt = request.continuation_start - start
        if left_of_prompt <= 0:
            return 1
        if self.context.is_edited:  # an edit gets the whole prompt, as it does in a trace
            return min(left_of_prompt, self.limit - start)
        return min(left_of_prompt, count)

    def _draft(self, request: Request) -> list[int]:
        options = request.options
        count = int(min(options.draft_tokens, request.tokens_left - 1, self.limit - len(request.tokens)))
        is_drafted = count > 0 and not (options.schema or options.toolbox or options.logits_processor)  # stateful
        if not (options.draft and is_drafted) or self.context.watch.has_hooks:
            return []
        if not isinstance(options.draft, Assisted):
            guesses = options.draft(request.ids(request.tokens), count)
        elif (last := request.prediction) and last.length == len(request.tokens):
            guesses = options.draft.guesses(self.cache, request.seq, request.tokens[-1], last.state, count)
        else:
            return []
        return list(itertools.takewhile(lambda token: token != self._config.two_way_id, guesses))

    def _shift(self, request: Request, held: int) -> int:
        """Drops about half of what follows the kept tokens, and moves the rest down. Returns the new length."""
        keep, dropped, is_afresh = plan_shift(
            request.tokens, request.options.keep, held, self.cache.windows, self._slack
        )
        request.shareable, request.shifted = False, True
        try:
            if is_afresh:
                self.cache.seq_rm(request.seq)
            self.cache.seq_rm(request.seq, keep, keep + dropped)
            self.cache.seq_add(request.seq, keep + dropped, -1, -dropped)
            del request.tokens[keep : keep + dropped]
        except BaseException:
            self.cache.seq_rm(request.seq)
            raise
        return self._computed(request)

    def _make_room(self, work: list[Work]) -> list[Work]:
        """Evicts, and then preempts the youngest requests, until the step fits. The oldest always does."""
        while work and not self.cache.has_room(sum(len(w.tokens) for w in work), [w.request.seq for w in work]):
            if not self._evict():
                self._preempt(youngest := self.running[-1])
                work = [w for w in work if w.request is not youngest]
        return work

    def _decode(self, work: list[Work]) -> None:
        for lane in Lane:
            if not (batch := [w for w in work if w.request.lane is lane]):
                continue
            if lane is not Lane.TEXT:
                self._take_states(batch, self.context.decode_checked(batch_of(batch), hidden=True))
            elif self.sharing and any(isinstance(w.request.options.draft, Assisted) for w in batch):
                self._take_logits(batch, *self.context.decode_with_states(batch_of(batch)))
            else:
                self._take_logits(batch, self.context.decode_checked(batch_of(batch)))

    def _take_states(self, work: list[Work], states: Tensor) -> None:
        for w, rows in zip(work, states.cpu().split([len(w.outputs) for w in work]), strict=True):
            assert isinstance(w.request, EmbeddingRequest)
            w.request.pool(rows)
            self.cache.release_window(w.request.seq, self._slack)

    def _take_logits(self, work: list[Work], logits: Tensor, states: Tensor | None = None) -> None:
        asked = [(w.request, rule) for w in work for rule in w.rules]
        rules = [request.processed(rule, logits[i], self._vocabulary) for i, (request, rule) in enumerate(asked)]
        chosen = self._choose(logits, rules)
        ahead = look_ahead(self.context, [w.request for w in work], chosen) if self._can_look_ahead(work) else None
        choices, row = chosen(), 0
        for w in work:
            request, before = w.request, len(w.request.tokens)
            request.advance(choices[row : row + len(w.rules)], w.drafts)
            if states is not None and (taken := len(request.tokens) - before):
                request.prediction = Prediction(
                    len(request.tokens), states[row + len(w.rules) - len(w.drafts) + taken - 2]
                )
            row += len(w.rules)
            if len(request.tokens) > self.limit and not (request.done or request.options.context_shift):
                request.finish("length")
            for length in sorted(n for n in request.checkpoints if n <= self._computed(request)):
                self._remember(request, length)
                request.checkpoints.remove(length)
            self.cache.release_window(request.seq, max(self._slack, RETAINED_CELLS // len(self.running)))
        self._ahead = ahead

    def _can_look_ahead(self, work: list[Work]) -> bool:
        """Only if the next step has nothing else to do, and no hook or edit could tell that it ran early."""
        if not (self.looks_ahead and self.sharing and 0 < len(work) == len(self._active())):
            return False
        may_be_edited = not self._is_model_fixed and any(w.request.streamed for w in work)
        return not may_be_edited and all(goes_on(w.request, w.rules, self.limit) for w in work)

    def _choose(self, logits: Tensor, rules: list[TokenRule]) -> Callable[[], list[Choice]]:
        """Starts choosing. The result waits for the device."""
        if rules and not logits.is_cpu:
            with explaining_memory(logits.device, f"sampling {len(rules)} tokens", "Set top_k, or use fewer sequences"):
                return cache(partial(as_choices, answers(logits, rules, self._vocabulary), rules))
        return [choose(row, rule, self._vocabulary) for row, rule in zip(logits, rules, strict=True)].copy
