"""Every cache operation against plain lists, with exhaustion and with interrupts at arbitrary lines.

GEMMA3N_MACHINE_EXAMPLES=2000 makes it a run of over 100,000 operations.
"""

import os
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from interrupts import interrupted_at

import gemma3n
from gemma3n import kernels
from gemma3n.cache import KVCache, Layout, NewTokens, PoolSpec, pool
from gemma3n.cache.attend import PagedAttend
from gemma3n.cache.state import export_state, import_state
from gemma3n.cache.step import admit, stepping

DIM = 8
KINDS = ("sliding", "full", "near") * 2  # layers 0 to 2 own their keys and values; 3 to 5 read them
WINDOWS = {"sliding": 4, "full": None, "near": 2}
FREQUENCIES = dict(
    zip(WINDOWS, torch.tensor([[0.7, 0.2, 0.1, 0.02], [1, 0.3, 0.05, 0.01], [2, 0.5, 0.4, 0.3]]), strict=True)
)
POOLS = [
    PoolSpec(
        name=kind,
        layers=(i,),
        kv_heads=1,
        key_size=DIM,
        value_size=DIM,
        window=window,
        frequencies=FREQUENCIES[kind].clone,
    )
    for i, (kind, window) in enumerate(WINDOWS.items())
]
LAYOUT = Layout(tuple(POOLS), sources=(0, 1, 2) * 2)
SEQ, BOUND = st.integers(0, 3), st.integers(-1, 14)
INTERRUPT = st.none() | st.none() | st.integers(0, 250)
tally = Counter()


@dataclass(frozen=True, eq=False)
class Row:
    position: int
    token: object  # the identity that copies share
    kv: np.ndarray  # [owning layer, key or value, dim], not rotated
    released: frozenset = frozenset()  # the windows whose pools have let go of it


def rotated(x, position, kind):
    turned = (x[: DIM // 2] + 1j * x[DIM // 2 :]) * np.exp(1j * position * FREQUENCIES[kind].double().numpy())
    return np.concatenate([turned.real, turned.imag])


def list_attention(rows, query, position, layer):
    kind = KINDS[layer]
    seen = [r for r in rows if r.position <= position and position - r.position < (WINDOWS[kind] or np.inf)]
    scores = np.array([rotated(r.kv[layer % 3, 0], r.position, kind) for r in seen]) @ rotated(query, position, kind)
    weights = np.exp(scores - scores.max())
    return weights @ np.array([r.kv[layer % 3, 1] for r in seen]) / weights.sum()


def within(row, p0, p1):
    return row.position >= p0 and (p1 < 0 or row.position < p1)


class CacheMachine(RuleBasedStateMachine):
    @initialize(capacity=st.sampled_from([13, 40, 90]), seed=st.integers(0, 2**32))
    def start(self, capacity, seed):
        self.cache = KVCache(LAYOUT, capacity, torch.float32, torch.device("cpu"))
        self.lists = {seq: [] for seq in range(4)}
        self.snapshots, self.saved, self.random = [], None, np.random.default_rng(seed)
        self.decode([0] * 9, False, None)

    def attempt(self, name, interrupt, action, changes):
        """After an interrupt the operation is either done or not. The invariant then checks all of that outcome."""
        tally[name] += 1
        rows_before = dict(self.cache._store.rows)
        try:
            with interrupted_at(interrupt):
                action()
        except KeyboardInterrupt:
            tally["(interrupted)"] += 1
            if all(self.cache._store.rows.get(seq) is rows_before.get(seq) for seq in range(4)):
                return
        self.lists |= changes
        if self.random.random() < 0.5:  # Hypothesis alone often draws runs without any decoding
            self.agrees_with_the_lists()
            self.decode(self.random.integers(0, 4, self.random.integers(1, 7)).tolist(), False, None)

    @rule(seqs=st.lists(SEQ, min_size=1, max_size=9), repeat=st.booleans(), interrupt=INTERRUPT, gap=st.integers(0, 2))
    def decode(self, seqs, repeat, interrupt, gap=0):
        tally["decode"] += 1
        after, new = {seq: list(rows) for seq, rows in self.lists.items()}, []
        for index, seq in enumerate(seqs):
            last = max((row.position for row in after[seq]), default=-1)
            position = last if repeat and index % 2 and last >= 0 else last + 1 + gap
            new.append(Row(position, object(), self.random.normal(size=(3, 2, DIM))))
            after[seq].append(new[-1])
        lost = any(
            row.position - r.position < max(r.released, default=-np.inf)
            for seq, row in zip(seqs, new, strict=True)
            for r in after[seq]
        )
        seqs, positions = np.array(seqs), np.array([row.position for row in new])
        usage, store = self.cache.usage(), self.cache._store
        try:
            admit(store, seqs, positions, may_repeat=repeat, allow_gaps=gap > 0)
        except gemma3n.WindowLost:
            tally["(window lost)"] += 1
            assert lost and self.cache.usage() == usage
            return
        except gemma3n.CacheFull:
            tally["(full)"] += 1
            assert len(seqs) + sum(len(self.lists[seq]) for seq in set(seqs)) > usage.capacity - usage.full.cells
            assert not lost and self.cache.usage() == usage
            assert usage.full.shared_cells or len(seqs) > usage.capacity - usage.full.cells
            return
        assert not lost
        queries, keep = self.random.normal(size=(len(seqs), DIM)), np.arange(len(seqs))[::2]

        def model(plan):
            attend, outputs = PagedAttend(store, plan), []
            for layer, kind in enumerate(KINDS):
                angles = torch.from_numpy(positions)[None, :, None] * FREQUENCIES[kind]
                kv = torch.tensor(np.array([row.kv[layer % 3] for row in new])).float()
                q, k = (
                    kernels.rotate(x[None, :, None], angles.cos(), angles.sin())
                    for x in (torch.tensor(queries).float(), kv[:, 0])
                )
                outputs.append(
                    attend(layer, q, k, kv[None, :, None, 1]) if layer < 3 else attend(layer, q[:, keep], None, None)
                )
            return outputs

        try:
            with interrupted_at(interrupt), stepping(store, NewTokens(seqs, positions, keep)) as plan:
                outputs = model(plan)
        except KeyboardInterrupt:
            tally["(interrupted)"] += 1
            if sum(self.cache.pos_counts(int(seqs[0])).values()) > len(self.lists[seqs[0]]):
                self.lists = after
            return
        self.lists = after
        for layer, output in enumerate(outputs):
            tokens = range(len(seqs)) if layer < 3 else keep
            expected = [list_attention(after[seqs[t]], queries[t], positions[t], layer) for t in tokens]
            np.testing.assert_allclose(output[0, :, 0], expected, atol=2e-4)

    @rule(seq=st.integers(-1, 3), p0=BOUND, p1=BOUND, interrupt=INTERRUPT)
    def seq_rm(self, seq, p0, p1, interrupt):
        left = {s: [r for r in rows if not within(r, p0, p1)] for s, rows in self.lists.items() if seq in (s, -1)}
        self.attempt("seq_rm", interrupt, lambda: self.cache.seq_rm(seq, p0, p1), left)

    @rule(src=SEQ, dst=SEQ, p0=BOUND, p1=BOUND, interrupt=INTERRUPT)
    def seq_cp(self, src, dst, p0, p1, interrupt):
        held = {(row.position, row.token) for row in self.lists[dst]}
        new = [row for row in self.lists[src] if within(row, p0, p1) and (row.position, row.token) not in held]
        self.attempt("seq_cp", interrupt, lambda: self.cache.seq_cp(src, dst, p0, p1), {dst: self.lists[dst] + new})

    @rule(seq=SEQ, interrupt=INTERRUPT)
    def seq_keep(self, seq, interrupt):
        self.attempt("seq_keep", interrupt, lambda: self.cache.seq_keep(seq), {s: [] for s in self.lists if s != seq})

    def move(self, name, seq, p0, p1, operand, to, interrupt):
        rows = [replace(row, position=to(row.position)) if within(row, p0, p1) else row for row in self.lists[seq]]
        left = [row for row in rows if row.position >= 0]
        self.attempt(name, interrupt, lambda: getattr(self.cache, name)(seq, p0, p1, operand), {seq: left})

    @rule(seq=SEQ, p0=BOUND, p1=BOUND, delta=st.integers(-6, 6), interrupt=INTERRUPT)
    def seq_add(self, seq, p0, p1, delta, interrupt):
        self.move("seq_add", seq, p0, p1, delta, lambda position: position + delta, interrupt)

    @rule(seq=SEQ, p0=BOUND, p1=BOUND, d=st.integers(1, 3), interrupt=INTERRUPT)
    def seq_div(self, seq, p0, p1, d, interrupt):
        self.move("seq_div", seq, p0, p1, d, lambda position: position // d, interrupt)

    def in_order(self, seq):
        """Rows at one position have no order of their own, so the cache's is taken, by the value that each holds."""
        rows = list(self.lists[seq])
        found = self.cache.read(seq, 1)
        ordered = []
        for position, value, is_released in zip(
            found.positions.tolist(), found.values[:, 0].numpy(), self.released(seq), strict=True
        ):
            alike = [row for row in rows if row.position == position and np.allclose(row.kv[1, 1], value, atol=1e-5)]
            ordered.append(next(row for row in alike if row.released == is_released))
            rows.remove(ordered[-1])
        return ordered

    def released(self, seq):
        live = {WINDOWS[KINDS[layer]]: self.cache.read(seq, layer).rows.tolist() for layer in (0, 2)}
        return [{window for window in live if row not in live[window]} for row in range(len(self.lists[seq]))]

    @rule(seq=SEQ, as_mask=st.booleans(), interrupt=INTERRUPT)
    def seq_select(self, seq, as_mask, interrupt):
        rows = self.in_order(seq)
        mask = self.random.random(len(rows)) < 0.7
        given = mask if as_mask else self.random.permutation(np.flatnonzero(mask))
        left = [row for row, stays in zip(rows, mask, strict=True) if stays]
        self.attempt("seq_select", interrupt, lambda: self.cache.seq_select(seq, given), {seq: left})

    @rule(seq=SEQ, interrupt=INTERRUPT)
    def seq_move(self, seq, interrupt):
        positions = self.random.integers(0, 15, len(self.lists[seq])).tolist()
        moved = [replace(row, position=new) for row, new in zip(self.in_order(seq), positions, strict=True)]
        self.attempt("seq_move", interrupt, lambda: self.cache.seq_move(seq, positions), {seq: moved})

    @rule(seq=SEQ, layer=st.integers(0, 5), interrupt=INTERRUPT)
    def read_and_write(self, seq, layer, interrupt):
        tally["write"] += 1
        kind, rows = KINDS[layer], self.in_order(seq)
        found = self.cache.read(seq, layer)
        places = [place for place, row in enumerate(rows) if WINDOWS[kind] not in row.released]
        assert found.rows.tolist() == places
        keys, values = found.keys.clone(), found.values.clone()
        for index, place in enumerate(places):
            row = rows[place]
            key, value = row.kv[layer % 3]
            np.testing.assert_allclose(
                [keys[index, 0], values[index, 0]], [rotated(key, row.position, kind), value], atol=2e-4
            )
            if self.random.random() < 0.4:
                rows[place] = replace(row, kv=self.random.normal(size=(3, 2, DIM)))
                rows[place].kv[np.arange(3) != layer % 3] = row.kv[np.arange(3) != layer % 3]
                key, value = rows[place].kv[layer % 3]
                keys[index, 0], values[index, 0] = torch.tensor(rotated(key, row.position, kind)), torch.tensor(value)
        with suppress(KeyboardInterrupt, gemma3n.CacheFull), interrupted_at(interrupt):
            self.cache.write(seq, layer, keys, values)
        after = self.cache.read(seq, layer)
        is_done = torch.equal(after.values, values)
        assert torch.equal(after.keys, keys if is_done else found.keys) and (
            is_done or torch.equal(after.values, found.values)
        )
        assert is_done or interrupt is not None or self.cache.usage().full.cells + len(rows) > self.cache.capacity
        if is_done:
            self.lists[seq] = rows

    @precondition(lambda self: sum(map(len, self.lists.values())) > 12)
    @rule(interrupt=INTERRUPT)
    def clear(self, interrupt):
        self.attempt("clear", interrupt, self.cache.clear, {seq: [] for seq in self.lists})

    @rule(interrupt=INTERRUPT)
    def defrag(self, interrupt):
        self.attempt("defrag", interrupt, self.cache.defrag, {})
        self.cache.defrag()
        usage = self.cache.usage()
        assert all(p.pages == -(-p.cells // pool.PAGE) for p in usage.pools.values())

    @rule(seq=SEQ, slack=st.integers(0, 2), rewind=st.integers(0, 4), interrupt=INTERRUPT)
    def release_window(self, seq, slack, rewind, interrupt):
        tally["release_window"] += 1
        with suppress(KeyboardInterrupt), interrupted_at(interrupt):
            self.cache.release_window(seq, slack)
        self.cache.release_window(seq, slack)
        last = max((row.position for row in self.lists[seq]), default=-1)
        self.lists[seq] = [
            replace(r, released=r.released | {w for w in (2, 4) if last - r.position >= w + slack})
            for r in self.lists[seq]
        ]
        self.seq_rm(seq, max(last + 1 - rewind, 0), -1, None)
        self.decode([seq], False, None)

    @rule(interrupt=INTERRUPT)
    def snapshot(self, interrupt):
        tally["snapshot"] += 1
        with suppress(KeyboardInterrupt), interrupted_at(interrupt):
            snapshot = self.cache.snapshot()
            sys.settrace(None)
            self.snapshots = [*self.snapshots[-1:], (snapshot, dict(self.lists))]

    @precondition(lambda self: self.snapshots)
    @rule(forget=st.booleans(), interrupt=INTERRUPT)
    def rollback(self, forget, interrupt):
        snapshot, lists = self.snapshots.pop(0) if forget else self.snapshots[-1]
        self.attempt("rollback", interrupt, lambda: self.cache.rollback(snapshot), lists)

    @rule()
    def save(self):
        tally["save"] += 1
        self.saved = export_state(self.cache._store, list(self.lists)), dict(self.lists)

    @precondition(lambda self: self.saved)
    @rule(
        mapping=st.just({s: s for s in range(4)}) | st.dictionaries(SEQ, SEQ, min_size=1, max_size=1),
        interrupt=INTERRUPT,
    )
    def load(self, mapping, interrupt):
        state, lists = self.saved
        tokens = {row.token: object() for rows in lists.values() for row in rows}
        loaded = {dst: [replace(row, token=tokens[row.token]) for row in lists[src]] for src, dst in mapping.items()}
        usage = self.cache.usage()
        tight = usage.full.cells + sum(map(len, loaded.values())) > usage.capacity  # then the old rows go first
        try:
            self.attempt(
                "load", None if tight else interrupt, lambda: import_state(self.cache._store, state, mapping), loaded
            )
        except gemma3n.CacheFull:
            assert tight and self.cache.usage() == usage

    @invariant()
    def agrees_with_the_lists(self):
        self.cache.check()
        for seq, rows in self.lists.items():
            positions = [row.position for row in rows]
            assert self.cache.pos_counts(seq) == Counter(positions)
            assert self.cache.seq_pos_min(seq) == min(positions, default=-1)
            assert self.cache.seq_pos_max(seq) == max(positions, default=-1)
        assert self.cache.seqs() == [seq for seq, rows in self.lists.items() if rows]
        rows = [
            row for lists in (self.lists, *(s[1] for s in self.snapshots)) for rows in lists.values() for row in rows
        ]
        assert len({row.token for row in rows}) <= self.cache.usage().full.cells <= len(rows)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_the_cache_is_a_list_of_rows_per_sequence(monkeypatch):
    monkeypatch.setattr(pool, "_FIRST_SIZE", 16)  # so that pools grow
    examples = int(os.environ.get("GEMMA3N_MACHINE_EXAMPLES", 100))
    run_state_machine_as_test(CacheMachine, settings=settings(max_examples=examples, stateful_step_count=60))
    print(sum(count for name, count in tally.items() if name[0] != "("), "operations:", dict(tally))
    assert all(
        tally[outcome]
        for outcome in ("(interrupted)", "(full)", "(window lost)", "load", "rollback", "write", "seq_move")
    )
