"""The scheduler by itself, over a cache of plain lists and a "model" that hashes the tokens before it."""

import itertools
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemma3n.errors import CacheFull
from gemma3n.scheduling import Observers, Request, Results, Scheduler, Sequence


class ListCache:
    """A row is a token and the number of its cell. Forks share cells."""

    windows, window_cells, rewind_slack, can_rewind = (), 0, 8, True

    def __init__(self, capacity):
        self.capacity, self.rows, self.cells = capacity, {}, itertools.count()

    def append(self, seq, tokens):
        assert len(tokens) <= self.free_cells
        self.rows[seq] = self.rows.get(seq, []) + [(token, next(self.cells)) for token in tokens]

    def tokens(self, seq):
        return [token for token, _ in self.rows.get(seq, [])]

    @property
    def free_cells(self):
        return self.capacity - self.cells_held(dict.fromkeys(self.rows))

    def cells_held(self, lengths):
        return len({row for seq, length in lengths.items() for row in self.rows.get(seq, [])[:length]})

    def has_room(self, tokens, seqs):
        return tokens <= self.free_cells

    def seqs(self):
        return [seq for seq, rows in self.rows.items() if rows]

    def length(self, seq):
        return len(self.rows.get(seq, []))

    def resumable_length(self, seq, length):
        return length

    def seq_rm(self, seq, p0=0, p1=None):
        del self.rows.setdefault(seq, [])[p0:p1]

    def copy_prefix(self, src, dst, length):
        self.rows[dst] = self.rows[src][:length]

    cut_rows, end = seq_rm, length  # a row's position is its place in the list

    def release_window(self, seq, slack):
        pass

    def export(self, seqs):
        return {seq: self.tokens(seq) for seq in seqs}

    def restore(self, state, targets):
        for seq, tokens in state.items():
            if len(tokens) > self.free_cells:
                raise CacheFull
            self.append(targets[seq], tokens)


class Counting(Request):
    """Generates so many tokens."""

    def __init__(self, seq, prompt, count, **options):
        length = len(prompt)
        super().__init__(Sequence(seq, list(prompt), length, length, checkpoints={length}, **options))
        self.count, self.output, self.is_paused = count, [], False

    finished = property(lambda self: not self.tokens_left)
    tokens_left = property(lambda self: self.count - len(self.output))
    paused = property(lambda self: self.is_paused)

    def take(self, output):
        self.output += output
        self.sequence.tokens += output

    def stop_at_limit(self):
        self.count = len(self.output)


def next_token(tokens):
    return hash(tuple(tokens)) % 50


def alone(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def decode(cache, plan):
    outputs = {}
    for work in plan.work:
        sequence = work.request.sequence
        assert cache.tokens(sequence.id) == sequence.tokens[: work.start]
        cache.append(sequence.id, sequence.tokens[work.start : work.stop])
        outputs[work.request] = [next_token(cache.tokens(sequence.id))] if work.stop == len(sequence.tokens) else []
    return Results(outputs)


def step(scheduler):
    plan = scheduler.schedule()
    scheduler.update(plan, decode(scheduler.cache, plan))
    return [(work.start, work.stop) for work in plan.work]


def submit(scheduler, prompt, count, **options):
    scheduler.waiting.append(Counting(next(scheduler.ids), prompt, count, **options))
    return scheduler.waiting[-1]


def run(scheduler):
    steps = []
    while scheduler.running or scheduler.waiting:
        steps.append(step(scheduler))
        assert len(steps) < 5000
    return steps


def test_it_imports_no_torch():
    program = "import sys, gemma3n.scheduling; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", program]).returncode == 0


PROMPTS = st.tuples(st.integers(0, 30), st.lists(st.integers(0, 2), min_size=1, max_size=10), st.integers(1, 20))


@given(st.lists(PROMPTS, min_size=1, max_size=6), st.sampled_from([60, 90, 999]), st.integers(1, 40), st.data())
def test_any_requests_get_what_they_would_alone_though_steps_break_off(asked, capacity, budget, data):
    scheduler = Scheduler(ListCache(capacity), context_length=60, budget=budget)
    prompts = [[*range(shared), *own] for shared, own, _ in asked]
    requests = [submit(scheduler, prompt, count) for prompt, (*_, count) in zip(prompts, asked, strict=True)]
    for event in data.draw(st.lists(st.sampled_from(["step", "schedule only", "no update", "pause"]), max_size=12)):
        if event == "step":
            step(scheduler)
        elif event == "pause":
            requests[0].is_paused = not requests[0].is_paused
        else:
            plan = scheduler.schedule()
            if event == "no update":
                decode(scheduler.cache, plan)
    requests[0].is_paused = False
    run(scheduler)
    assert [each.output for each in requests] == [alone(p, r.count) for p, r in zip(prompts, requests, strict=True)]
    scheduler.forget_prefixes()
    assert scheduler.cache.free_cells == capacity


def test_the_oldest_prompt_gets_a_quarter_and_the_shortest_the_rest():
    scheduler = Scheduler(ListCache(999), context_length=999, budget=16)
    for first, length in enumerate([100, 20, 5]):
        submit(scheduler, [first] * length, 1)
    assert step(scheduler) == [(0, 4), (0, 7), (0, 5)]


def test_a_common_prompt_is_computed_once_unless_something_must_see_every_token():
    for observers, reused in [(Observers(), 39), (Observers(needs_every_token=True), 0)]:
        scheduler = Scheduler(ListCache(999), context_length=999, budget=64)
        scheduler.observers = observers
        requests = [submit(scheduler, range(40), 3) for _ in range(3)]
        run(scheduler)
        assert [request.reused_tokens for request in requests] == [0, reused, reused]


def test_the_youngest_gives_way():
    scheduler = Scheduler(ListCache(24), context_length=24, budget=64)
    old, young = submit(scheduler, [1] * 8, 12), submit(scheduler, [2] * 8, 12)
    while not scheduler.waiting or not young.output:
        step(scheduler)
    assert (scheduler.running, scheduler.waiting) == ([old], [young])


def test_a_sequence_ends_or_shifts_at_the_limit():
    scheduler = Scheduler(ListCache(20), context_length=12, budget=64)
    ending, shifting = submit(scheduler, [1] * 8, 30), submit(scheduler, [7, 8, 9], 30, kept_by_shift=2)
    run(scheduler)
    assert (len(ending.output), len(shifting.output)) == (5, 30)
    assert shifting.sequence.tokens[:2] == [7, 8] and shifting.sequence.tokens[-5:] == shifting.output[-5:]


def test_no_step_splits_a_segment():
    scheduler = Scheduler(ListCache(99), context_length=99, budget=8)
    request = submit(scheduler, range(30), 1)
    request.segment_around = lambda cut: range(5, 20) if 5 < cut < 20 else range(cut, cut)
    assert run(scheduler) == [[(0, 5)], [(5, 20)], [(20, 28)], [(28, 30)]]


@pytest.mark.parametrize(("count", "limit", "room"), [(9, 99, 4), (3, 99, 1), (9, 7, 2)])
def test_drafts_get_room_within_the_limits(count, limit, room):
    scheduler = Scheduler(ListCache(99), limit, budget=8)
    submit(scheduler, range(4), count, max_drafts=4)
    step(scheduler)
    assert [work.max_drafts for work in scheduler.schedule().work] == [room]


def test_a_failed_step_is_repeated_one_request_at_a_time():
    scheduler = Scheduler(ListCache(99), context_length=99, budget=64)
    requests = [submit(scheduler, [first] * 3, 4) for first in range(3)]
    while scheduler.running or scheduler.waiting:
        plan = scheduler.schedule()
        if any(work.request is requests[1] for work in plan.work):
            scheduler.blame(ValueError())
        else:
            scheduler.update(plan, decode(scheduler.cache, plan))
    assert [bool(request.error) for request in requests] == [False, True, False]
    assert requests[2].output == alone([2] * 3, 4)
