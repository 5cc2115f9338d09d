"""Decoding into a context: validation, failures, and cache edits as the model sees them."""

import pytest
import torch
from checkpoints import W, random_ids, reference_logits, relative_error

import gemma3n
from gemma3n import Batch

IDS = random_ids(3 * W + 1)
NEXT = [9, 10]


def filled(lm, ids=IDS, **options):
    context = lm.context(**options)
    context.decode(ids)
    return context


def test_a_flat_batch_gives_rows_in_batch_order(exact):
    context = exact.context()
    logits = context.decode(Batch(tokens=[6, 7, 8, 9], seqs=[5, 0, 5, 2]))
    expected = torch.stack([reference_logits("gemma3n", ids)[-1] for ids in ([7], [6, 8], [9])])
    assert relative_error(logits, expected) < 1e-4
    chosen = context.decode(Batch([10, 11], seqs=5, positions=[2, 3], logits=[True, False]))
    assert relative_error(chosen, reference_logits("gemma3n", [6, 8, 10])[-1:]) < 1e-4
    assert context.decode([7], logits="none").shape == (0, 496)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (Batch([7], positions=[4]), "sequence 0 ends at position 2, so the next must be 3, not 4"),
        (Batch([7], positions=[2]), "must be 3, not 2"),
        (Batch([7, 7, 7], seqs=[0, 1, 1], positions=[3, 0, 2]), "sequence 1 ends at position 0.* not 2"),
        (Batch([7], seqs=1, positions=[-1]), "negative position"),
        (Batch([7], seqs=1, positions=[2**31]), "largest position"),
        (Batch(embeddings=torch.ones(1, 64), positions=[1]), "must be 2 or 3, not 1"),
        (Batch(embeddings=torch.ones(1, 63)), r"shape \[tokens, 64\]"),
        (Batch(embeddings=torch.full((1, 64), torch.nan)), "NaN"),
        (Batch([7, 8], embeddings=torch.ones(1, 64)), "2 entries for 1 tokens"),
        (Batch([7, 8], seqs=[0]), "1 entries for 2 tokens"),
        (Batch([7], seqs=-1), "negative"),
        (Batch([[7]]), "flat list"),
        (Batch("text"), "flat list"),
        (Batch([]), "no tokens"),
    ],
)
def test_an_invalid_batch_changes_nothing(exact, batch, message):
    context = filled(exact, IDS[:3])
    before = context.cache.usage()
    with pytest.raises(gemma3n.InvalidBatch, match=message):
        context.decode(batch)
    assert context.cache.usage() == before


def test_capacity_is_exact_and_a_batch_that_does_not_fit_changes_nothing(exact):
    context = exact.context(21, micro_batch=2)
    context.decode(Batch([7] * 10, seqs=range(10)))
    with pytest.raises(gemma3n.CacheFull, match="12 more cells are needed, but 11 of the cache's 21"):
        context.decode(IDS[:12], seq=10)
    assert relative_error(context.decode(IDS[:11], seq=10), reference_logits("gemma3n", IDS[:11])[-1:]) < 1e-4


@pytest.mark.parametrize("micro_batch", [1, 3, 256])
def test_embeddings_at_one_position_see_each_other(exact, micro_batch):
    x, positions = torch.randn(7, 64, generator=torch.Generator().manual_seed(0)), [0, 1, 1, 1, 1, 2, 3]
    context = exact.context(micro_batch=micro_batch)
    logits = context.decode(Batch(embeddings=x, positions=positions), logits="all")
    assert relative_error(logits, exact.model(embeddings=x[None], positions=torch.tensor(positions))[0]) < 1e-4
    assert context.cache.pos_counts(0) == {0: 1, 1: 4, 2: 1, 3: 1}
    swapped = exact.context().decode(Batch(embeddings=x[[0, 4, 2, 3, 1]], positions=positions[:5]), logits="all")
    assert relative_error(swapped[4], logits[1]) < 1e-4


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_a_failure_between_layers_keeps_the_finished_micro_batches(fresh, failure):
    lm, calls = fresh(), []
    context = lm.context(micro_batch=5, keep_window=False)

    def fail_in_the_third(*_):
        calls.append(1)
        if len(calls) == 3:
            raise failure

    with lm.model.layers[2].register_forward_hook(fail_in_the_third), pytest.raises(failure):
        context.decode(IDS)
    usage = context.cache.usage()
    assert (context.cache.seq_pos_max(0), usage.full.cells, usage.sliding.cells) == (9, 10, 10)
    assert relative_error(context.decode(IDS[10:]), reference_logits("gemma3n", IDS)[-1:]) < 1e-4
    context.cache.check()


@pytest.mark.parametrize("name", ["gemma3n", "gemma3", "llama3"])
def test_shifting_a_whole_sequence_changes_no_logit(folders, name, kernel_set):
    context = filled(gemma3n.load(folders[name], dtype=torch.float32))
    context.cache.seq_add(0, -1, -1, 37)
    assert relative_error(context.decode(NEXT), reference_logits(name, IDS + NEXT)[-1:]) < 1e-4
    assert context.cache.seq_pos_min(0) == 37


def test_equal_moves_give_equal_logits(exact):
    def after(*edits):
        context = filled(exact)
        for name, *args in edits:
            getattr(context.cache, name)(0, *args)
            context.decode([7])  # settles the rotation
            context.cache.seq_rm(0, context.cache.seq_pos_max(0))
        return context.decode(NEXT)

    once = after(("seq_add", 10, -1, 7))
    assert relative_error(after(("seq_add", 10, -1, 3), ("seq_add", 10, -1, 4)), once) < 1e-4
    halved = after(("seq_div", -1, -1, 2))
    assert relative_error(after(*(("seq_add", p, p + 1, p // 2 - p) for p in range(len(IDS)))), halved) < 1e-4
    assert min(relative_error(once, after()), relative_error(halved, after())) > 0.01


def test_editing_a_fork_leaves_the_source_bit_identical(exact):
    context, expected = filled(exact), filled(exact).decode(NEXT)
    cache = context.cache
    cache.seq_cp(0, 1, 0, 21)
    assert cache.usage().full.cells == len(IDS)
    for edit in (lambda: cache.seq_add(1, 5, -1, 9), lambda: cache.seq_div(1, 0, 12, 2), lambda: cache.seq_rm(1, 2, 4)):
        edit()
        context.decode([8], seq=1)
    assert torch.equal(context.decode(NEXT), expected)


@pytest.mark.parametrize("keep_window", [True, False])
def test_a_rewind_gives_the_right_logits_or_window_lost(exact, keep_window):
    ids, lost = random_ids(5 * W), []
    context, expected = filled(exact, ids, keep_window=keep_window), reference_logits("gemma3n", ids)
    for position in reversed(range(len(ids))):
        context.cache.seq_rm(0, position)
        try:
            assert relative_error(context.decode([ids[position]])[0], expected[position]) < 1e-4
        except gemma3n.WindowLost:
            lost.append(position)
            assert context.cache.seq_pos_max(0) == position - 1
    assert lost == ([] if keep_window else list(range(len(ids) - 10, 0, -1)))


def test_idle_sequences_hold_only_their_window(exact):
    context = exact.context(keep_window=False)
    for seq in range(10):
        context.decode(random_ids(6 * W, seq), seq=seq)
    assert context.cache.usage().sliding.cells == 10 * 2 * W
    for seq in range(10):
        context.cache.seq_rm(seq)
    assert context.cache.usage().full.pages == context.cache.usage().sliding.pages == 0


def test_nothing_reads_a_freed_cell(exact, tmp_path, kernel_set):
    context, expected = exact.context(128), filled(exact).decode(NEXT)
    for token in IDS:
        context.decode(Batch([7, token, 8], seqs=[1, 0, 2]))
    context.cache.seq_keep(0)
    context.save(tmp_path / "state")
    for step in (context.cache.defrag, lambda: context.load(tmp_path / "state")):
        step()
        for pool in context.cache._store.pools:
            for tensor in pool.tensors.values():
                tensor[torch.from_numpy(pool.references == 0)] = torch.nan
        assert context.cache.usage().full.pages == 2
        assert relative_error(context.decode(NEXT), expected) < 1e-5
        context.cache.seq_rm(0, len(IDS))


def test_the_integrity_check_can_fail(exact):
    for damage in ("references", "page_use", "rotated_to"):
        cache = filled(exact).cache
        getattr(cache._store.pools[1], damage)[0] += 1
        with pytest.raises(AssertionError, match="sliding"):
            cache.check()


def test_bad_cache_arguments_are_named(exact):
    cache = filled(exact).cache
    for call in (
        lambda: cache.seq_div(0, 0, -1, 0),
        lambda: cache.seq_add(0, 0, -1, 2**31),
        lambda: cache.seq_add(0, 0.5, -1, 1),
        lambda: cache.seq_cp(0, -1),
        lambda: cache.seq_keep(-1),
        lambda: cache.rollback(exact.context().cache.snapshot()),
        lambda: exact.context(0),
    ):
        with pytest.raises(gemma3n.InvalidArgument):
            call()
    assert cache.pos_counts(0) == dict.fromkeys(range(len(IDS)), 1)
