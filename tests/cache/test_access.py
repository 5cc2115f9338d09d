"""Reading and writing keys and values, selecting and moving rows, and gaps in positions."""

import families
import numpy as np
import pytest
import torch
from checkpoints import W, random_ids, reference, relative_error

import gemma3n

IDS = random_ids(3 * W)


def filled(lm, ids=IDS, **options):
    context = lm.context(**options)
    context.decode(ids)
    return context


@pytest.mark.parametrize("name", ["gemma3n", "gemma3", "llama", "e2b", "31b"])
def test_keys_and_values_are_those_in_the_cache_of_transformers(folders, family, name):
    import transformers

    is_family = name in families.SHAPES
    theirs = families.reference(name) if is_family else reference(name)
    lm = gemma3n.load(family(name) if is_family else folders[name], dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor([IDS]), past_key_values=transformers.DynamicCache()).past_key_values
    cache, config = filled(lm).cache, lm.model.config
    for layer in range(config.layers):
        found, wanted = cache.read(0, layer), expected.layers[config.kv_source(layer)]
        torch.testing.assert_close(found.keys, wanted.keys[0].transpose(0, 1), atol=1e-4, rtol=0)
        torch.testing.assert_close(found.values, wanted.values[0].transpose(0, 1), atol=1e-4, rtol=0)
        assert found.positions.tolist() == found.rows.tolist() == list(range(len(IDS)))


@pytest.mark.parametrize("cache_type", ["f32", "f16", "bf16", "q8_0"])
def test_a_written_sequence_becomes_the_other_and_its_fork_and_snapshot_stay(member, cache_type, tmp_path):
    lm, other = member("e4b", cache_type=cache_type), random_ids(3 * W, 1)
    context, donor = filled(lm), filled(lm, other)
    context.cache.seq_cp(0, 1)
    snapshot = context.cache.snapshot()
    for layer in range(lm.model.config.layers):
        kv = donor.cache.read(0, layer)
        context.cache.write(0, layer, keys=kv.keys)
        context.cache.write(0, layer, values=kv.values.numpy())
    context.cache.check()
    context.save(tmp_path / "written", seq=0)
    context.load(tmp_path / "written", seq=2)
    expected, untouched = donor.decode([7]), filled(lm).decode([7])
    assert torch.equal(context.decode([7], 0), expected) and torch.equal(context.decode([7], 2), expected)
    assert torch.equal(context.decode([7], 1), untouched)
    context.cache.rollback(snapshot)
    assert torch.equal(context.decode([7], 0), untouched)


def test_a_write_copies_only_the_shared_cells_that_it_changes(exact):
    cache = filled(exact).cache
    cache.seq_cp(0, 1)
    keys = cache.read(1, 5).keys  # of a layer that shares those of layer 3
    cache.write(1, 5, keys=keys)
    assert cache.usage().full.cells == len(IDS)
    keys[4, 0] = 0
    assert cache.read(1, 3).keys[4, 0].any()  # it was a copy
    cache.write(1, 5, keys=keys)
    assert cache.usage().full.cells == len(IDS) + 1 and torch.equal(cache.read(1, 3).keys, keys)


def test_a_read_of_moved_keys_needs_no_room_and_shows_what_attention_will_see(exact):
    context = filled(exact, capacity=len(IDS))
    context.cache.seq_cp(0, 1)
    context.cache.seq_add(1, 0, -1, 100)
    fresh = exact.context()
    fresh.decode(IDS, positions=range(100, 100 + len(IDS)))
    torch.testing.assert_close(context.cache.read(1, 1).keys, fresh.cache.read(0, 1).keys, atol=1e-4, rtol=0)
    with pytest.raises(gemma3n.CacheFull):
        context.cache.write(1, 1, values=fresh.cache.read(0, 1).values + 1)


def test_a_sliding_layer_gives_the_rows_that_it_still_has(exact):
    cache = filled(exact, random_ids(5 * W), keep_window=False).cache
    kv = cache.read(0, 0)
    assert kv.positions.tolist() == kv.rows.tolist() == list(range(3 * W, 5 * W))
    cache.write(0, 0, values=-kv.values)
    assert torch.equal(cache.read(0, 0).values, -kv.values) and cache.read(9, 0).keys.shape == (0, 2, 16)


def test_gaps_give_the_dense_forward_at_those_positions(exact):
    positions = np.cumsum(np.random.default_rng(0).integers(1, 5, len(IDS)))
    context = exact.context()
    found = [context.decode(IDS[:9], logits="all", positions=positions[:9], allow_gaps=True)]
    found.append(context.decode(gemma3n.Batch(IDS[9:], positions=positions[9:]), logits="all", allow_gaps=True))
    assert (
        relative_error(torch.cat(found), exact.model(torch.tensor([IDS]), positions=torch.tensor(positions))[0]) < 1e-5
    )
    with pytest.raises(gemma3n.InvalidBatch, match="allow_gaps"):
        context.decode([1], positions=[500])
    with pytest.raises(gemma3n.InvalidBatch, match="at least"):
        context.decode([1], positions=[3], allow_gaps=True)


def test_latents_sources_and_states(member):
    cache = filled(member("deepseek")).cache
    kv = cache.read(0, 1)
    assert torch.equal(kv.values, kv.keys[..., :64])
    cache.write(0, 1, keys=2 * kv.keys, values=kv.values)
    assert torch.equal(cache.read(0, 1).values, 2 * kv.values)
    with pytest.raises(gemma3n.InvalidArgument, match="Write only keys"):
        cache.write(0, 1, values=kv.values)
    t5 = filled(member("t5"), families.sequence("t5", 12)).cache
    assert len(t5.read(0, 0).keys) + len(t5.read(0, 3).keys) == 12  # the decoder's own, and cross-attention's
    with pytest.raises(gemma3n.InvalidArgument, match="source"):
        t5.seq_select(0, range(1, 12))
    with pytest.raises(gemma3n.InvalidArgument, match="recurrent state"):
        filled(member("rwkv")).cache.read(0, 0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c, kv: c.read(0, 6), "layer must be a whole number from 0 to 5"),
        (lambda c, kv: c.read(-1, 0), "sequence id"),
        (lambda c, kv: c.write(0, 1), "keys, values or both"),
        (lambda c, kv: c.write(0, 1, keys=kv.keys + 1, values=kv.values[1:]), r"\[24, 2, 16\].* not \[23, 2, 16\]"),
        (lambda c, kv: c.write(0, 1, keys=kv.keys.long()), "floating-point"),
        (lambda c, kv: c.write(0, 1, keys=kv.keys / 0), "NaN or infinity"),
        (lambda c, kv: c.write(0, 1, values=kv.values + 1e6), "too large"),
        (lambda c, kv: c.seq_select(0, [0, 24]), "no row 24"),
        (lambda c, kv: c.seq_select(0, [-1]), "no row -1"),
        (lambda c, kv: c.seq_select(0, [0, 1] * 12), "more than once"),
        (lambda c, kv: c.seq_select(0, [True] * 23), "23 entries"),
        (lambda c, kv: c.seq_select(0, [0.5]), "flat list"),
        (lambda c, kv: c.seq_move(0, range(23)), "23 entries"),
        (lambda c, kv: c.seq_move(0, range(-1, 23)), "not -1"),
        (lambda c, kv: c.seq_move(0, kv.positions + 2**31), "from 0 to"),
        (lambda c, kv: c.seq_move(0, kv.positions / 2), "integers"),
    ],
)
def test_a_bad_edit_is_refused_and_changes_nothing(fresh, edit, message):
    cache = filled(fresh(cache_type="f16")).cache
    cache.seq_cp(0, 1)
    before, usage = cache.read(0, 1), cache.usage()
    with pytest.raises(gemma3n.InvalidArgument, match=message):
        edit(cache, before)
    assert all(map(torch.equal, vars(before).values(), vars(cache.read(0, 1)).values())) and cache.usage() == usage
