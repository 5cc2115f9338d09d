"""Generating and scoring in a user's context, under a cache policy, and with Self-Extend."""

import dataclasses
from itertools import islice

import families
import pytest
import torch
from checkpoints import PIECES, W, random_ids, relative_error
from eviction import Lopsided, MaskedModel, Pyramid

import gemma3n
from gemma3n.cache import H2O, SnapKV, StreamingLLM

IDS = random_ids(60)
GREEDY = {"temperature": 0, "ignore_eos": True}
SEEDED = {"seed": 1, "ignore_eos": True, "max_tokens": 20}
POLICIES = [
    StreamingLLM(12, interval=3),
    H2O(12),
    SnapKV(14, window=4, interval=6),
    Pyramid(16, window=3),
    Lopsided(12),
]


def holding(lm, ids, **options):
    context = lm.context(**options)
    context.decode(ids)
    return context


def outcome(result):
    return result.tokens, result.logprobs


def short(lm, context_length):
    lm.model.config = dataclasses.replace(lm.model.config, context_length=context_length)
    return lm


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 3.0},
        {"draft": "ngram", "temperature": 0},
        {"stop": "e"},
        {"ignore_eos": False, "logit_bias": {1: 6}},
        {"max_tokens": 0},
        {"schema": {"enum": ["a", "the king"]}, "ignore_eos": False},
    ],
    ids=str,
)
def test_a_call_continues_the_sequence_and_leaves_its_result_there(exact, options):
    expected = exact.generate(IDS[:30], **SEEDED | options)
    for run in (exact.generate, lambda *args, **more: list(exact.stream(*args, **more))[-1].result):
        context = holding(exact, IDS[:20])
        context.cache.seq_cp(0, 3)
        found = run(IDS[20:30], context=context, seq=3, **SEEDED | options)
        assert outcome(found) == outcome(expected) and (found.prompt_tokens, found.reused_tokens) == (30, 20)
        assert context.cache.seqs() == [0, 3] and context.cache.seq_pos_max(0) == 19
        assert torch.equal(context.decode([9], 3), exact.context().decode([*IDS[:30], *found.tokens, 9]))
        assert context.cache.usage().sliding.cells == context.cache.usage().full.cells  # it keeps its windows


def test_text_gets_a_bos_only_at_the_start(demo):
    context = demo.context()
    first = demo.generate("To be, or", context=context, max_tokens=3, **GREEDY)
    second = demo.generate(" not", context=context, max_tokens=0)
    assert (
        context.cache.token_ids(0)
        == demo.tokenizer.encode("To be, or") + first.tokens + demo.runtime.reader.continuation(" not").ids
    )
    assert second.prompt_tokens == context.cache.seq_pos_max(0) + 1
    messages = [{"role": "user", "content": "Hail"}]
    assert demo.chat(messages, context=context, seq=1, **SEEDED).tokens == demo.chat(messages, **SEEDED).tokens
    with pytest.raises(gemma3n.InvalidArgument, match="empty sequence"):
        demo.chat(messages, context=context, seq=1)


def test_generation_follows_the_edits_and_gaps_of_a_context(exact):
    contexts = [holding(exact, IDS[:30]) for _ in range(2)]
    for cache in (each.cache for each in contexts):
        cache.seq_select(0, torch.arange(30) % 3 > 0)
        cache.seq_move(0, torch.arange(20) * 2 + 5)
        cache.write(0, 1, values=-cache.read(0, 1).values)
    tokens = IDS[30:33]
    for step in range(12):
        tokens.append(int(contexts[0].decode(tokens[-1:] if step else tokens)[0, :PIECES].argmax()))
    assert exact.generate(IDS[30:33], context=contexts[1], max_tokens=12, draft="ngram", **GREEDY).tokens == tokens[3:]


def test_several_prompts_and_samples(exact):
    context = holding(exact, IDS[:20])
    found = exact.generate([IDS[20:25], IDS[30:33], IDS[40:42]], context=context, seq=[0, 1, 0], n=2, **SEEDED)
    wholes = [IDS[:25], IDS[30:33], IDS[:20] + IDS[40:42]]
    expected = exact.generate(wholes, n=2, **SEEDED)
    assert [list(map(outcome, each)) for each in found] == [list(map(outcome, each)) for each in expected]
    assert context.cache.seqs() == [0, 1]
    assert [context.cache.token_ids(seq) for seq in (0, 1)] == [wholes[seq] + found[seq][0].tokens for seq in (0, 1)]


def test_scoring_leaves_the_sequence_alone_even_where_few_forks_fit(exact):
    context, options = holding(exact, IDS[:20], capacity=40), [IDS[start : start + 9] for start in range(25, 45)]
    usage = context.cache.usage()
    assert exact.score(IDS[20:25], options, context=context) == exact.score(IDS[:25], options)
    assert context.cache.usage() == usage


def test_a_stream_can_be_edited_between_pieces_and_left_early(exact):
    context, twin, tokens = holding(exact, IDS[:20]), holding(exact, IDS[:20]), [IDS[20]]
    for piece in exact.stream(tokens, context=context, max_tokens=50, **GREEDY):
        tokens.append(int(twin.decode(tokens[-1:])[0, :PIECES].argmax()))
        assert piece.token == tokens[-1]
        if len(tokens) == 12:
            break
        for cache in (context.cache, twin.cache):
            cache.seq_rm(0, 2, 4)
            cache.seq_add(0, 4, -1, -2)
    assert torch.equal(context.decode([9]), twin.decode([tokens[-1], 9]))


def test_a_stream_that_is_closed_late_or_has_read_ahead_adds_nothing_unseen(exact):
    context = exact.context()
    stream = exact.stream(IDS[:5], context=context, draft=exact, max_tokens=30, **GREEDY)
    read = [piece.token for piece in islice(stream, 3)]
    stream.close()
    assert context.cache.token_ids(0) == IDS[:5] + read
    stream = exact.stream(IDS[:5], context=context, seq=1, max_tokens=30, **GREEDY)
    next(stream)
    context.decode([7], 1)
    stream.close()
    assert context.cache.token_ids(1) == [*IDS[:5], 7]


def test_an_edit_just_before_leaving_a_stream_loses_no_token(exact):
    context, read = exact.context(), []
    for piece in exact.stream(IDS[:10], context=context, max_tokens=30, **GREEDY):
        read.append(piece.token)
        if len(read) == 5:
            context.cache.seq_rm(0, 1, 2)
            break
    assert context.cache.token_ids(0) == [IDS[0], *IDS[2:10], *read]


def test_the_next_call_closes_a_stream_that_was_left_open(exact):
    context = exact.context()
    stream = exact.stream(IDS[:5], context=context, max_tokens=30, **GREEDY)
    first = next(stream).token
    exact.generate([7], context=context, max_tokens=0)
    assert context.cache.token_ids(0) == [*IDS[:5], first, 7] and not list(stream)


def test_samples_share_their_prompt(exact):
    found = exact.generate(IDS, context=exact.context(len(IDS) + 40), n=4, **SEEDED | {"max_tokens": 5})
    assert list(map(outcome, found)) == list(map(outcome, exact.generate(IDS, n=4, **SEEDED | {"max_tokens": 5})))


@pytest.mark.parametrize("keep_window", [True, False])
def test_after_a_failed_call_the_sequence_can_go_on(exact, keep_window):
    def failing(ids, scores):
        raise RuntimeError("mine")

    context = holding(exact, IDS[:20], keep_window=keep_window)
    with pytest.raises(RuntimeError, match="mine"):
        exact.generate(IDS[20:], context=context, logits_processor=failing)
    held = context.cache.token_ids(0)
    assert held == (IDS[:20] if keep_window else IDS)
    assert torch.equal(context.decode([9]), exact.context().decode([*held, 9]))


def test_a_full_context_ends_the_text_or_is_shifted(fresh):
    lm = fresh(capacity=40)
    context = holding(lm, IDS[:20], capacity=40)
    assert lm.generate(IDS[20:25], context=context, max_tokens=99, **GREEDY).finish_reason == "length"
    assert context.cache.usage().full.cells == 40
    with pytest.raises(gemma3n.CacheFull, match="0 of the cache's 40"):
        lm.generate([5], context=context)
    context = holding(lm, IDS[:20], capacity=41)  # one cell is set aside for the last token
    options = {"context_shift": True, "max_tokens": 99, **GREEDY}
    assert outcome(lm.generate(IDS[20:25], context=context, **options)) == outcome(lm.generate(IDS[:25], **options))


@pytest.mark.parametrize("name", ["rwkv", "t5", "deepseek", "12b"])
def test_the_other_kinds_of_cache(member, name):
    lm, ids = member(name), families.sequence(name, 14)
    for n in (1, 2):
        context = holding(lm, ids[:-2])
        found = lm.generate(ids[-2:], context=context, n=n, **SEEDED)[0]
        assert found.tokens == lm.generate(ids, **SEEDED).tokens and context.cache.token_ids(0) == ids + found.tokens


def test_a_generated_sequence_can_be_saved_but_not_one_from_under_a_hook(fresh, tmp_path):
    lm = fresh()
    context = lm.context()
    lm.generate(IDS[:5], context=context, **SEEDED)
    context.save(tmp_path / "saved")
    with lm.edit({"layers.0": lambda x: x * 2}):
        lm.generate(IDS[:5], context=context, **SEEDED)
    with pytest.raises(gemma3n.InvalidArgument, match="under a hook"):
        context.save(tmp_path / "saved")


def test_misuse(exact, fresh):
    context = holding(exact, IDS[:5])
    for call, message in [
        (lambda: exact.generate([[]], context=context), "Keep the last token out"),
        (lambda: exact.generate([5], seq=0), "needs context="),
        (lambda: exact.generate([5], context=context.cache), "from lm.context"),
        (lambda: exact.generate([5], context=context, seq=[0, 1]), "one for each prompt"),
        (lambda: exact.stream([5], context=context, seq=-1), "sequence id"),
        (lambda: fresh().score([5], [6], context=context), "another model"),
        (lambda: exact.session(context=context), "no context="),
        (lambda: exact.generate([5], self_extend=2, cache_policy="h2o:8"), "cannot go with"),
        (lambda: exact.generate([5], self_extend_window=8), "needs self_extend"),
    ]:
        with pytest.raises(gemma3n.InvalidArgument, match=message):
            call()
    assert context.cache.token_ids(0) == IDS[:5] and context.cache.seqs() == [0]


# Policies


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
@pytest.mark.parametrize("length", [5, 40])
def test_generating_and_scoring_under_a_policy_match_the_masked_forward(fresh, policy, length):
    lm, prompt = fresh(), IDS[:length]
    found, oracle = lm.generate(prompt, cache_policy=policy, **SEEDED), MaskedModel(lm.model, policy)
    logits = [oracle.read(prompt, is_prompt=True)[-1], *(oracle.read([token], False)[0] for token in found.tokens)]
    expected = torch.stack(logits).log_softmax(-1)[range(20), found.tokens]
    torch.testing.assert_close(torch.tensor(found.logprobs), expected, atol=1e-4, rtol=0)
    assert lm.score(prompt, found.tokens, per_token=True, cache_policy=policy) == found.logprobs
    context = lm.context(cache_policy=policy)
    assert outcome(lm.generate(prompt, context=context, **SEEDED)) == outcome(found)
    assert relative_error(context.decode([9])[0], oracle.read([9], False)[0]) < 1e-4


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
def test_batches_drafts_preemption_and_looking_ahead_change_nothing(fresh, exact, policy):
    prompts, options = [IDS[:40], IDS[:45], IDS[10:17], IDS[:40]], SEEDED | {"cache_policy": policy}
    expected = [outcome(fresh().generate(prompt, **options)) for prompt in prompts]
    leading = fresh()
    leading.runtime.engine().executor.looks_ahead = True
    for lm, more in [(fresh(), {}), (fresh(capacity=56), {}), (fresh(), {"draft": exact}), (leading, {})]:
        for _ in range(2):  # the second time, there are prefixes to reuse
            assert list(map(outcome, lm.generate(prompts, **options, **more))) == expected
        lm.runtime.engine().cache.check()
        lm.clear_cache()
        assert not any(pool.cells for pool in lm.runtime.engine().cache.usage().pools.values())


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
def test_only_what_came_before_the_first_eviction_is_reused(fresh, policy):
    lm = fresh()
    longer = IDS[:40] + lm.generate(IDS[:40], cache_policy=policy, **SEEDED).tokens
    plain = lm.generate(longer, **SEEDED)
    assert outcome(plain) == outcome(fresh().generate(longer, **SEEDED)) and plain.reused_tokens == 40


def test_requests_with_other_policies_or_none_share_steps(fresh):
    lm, policies = fresh(), [None, *POLICIES]
    streams = [lm.stream(IDS[:30], cache_policy=policy, **SEEDED) for policy in policies]
    found = list(zip(*streams, strict=True))[-1]
    for piece, policy in zip(found, policies, strict=True):
        assert outcome(piece.result) == outcome(fresh().generate(IDS[:30], cache_policy=policy, **SEEDED))


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
@pytest.mark.parametrize("capacity", [40, 200])
def test_a_text_has_no_end_under_a_policy(fresh, policy, capacity):
    lm, prompt = short(fresh(capacity=capacity), 64), random_ids(150)
    options = {"cache_policy": policy, "max_tokens": 150, "seed": 0, "ignore_eos": True}
    context, pieces = lm.context(capacity + 1), []
    for piece in lm.stream(prompt, context=context, **options):
        pieces.append(piece)
        assert context.cache.usage().full.cells < policy.budget + policy.interval and context.cache.seq_pos_max(0) < 65
        assert context.cache.usage().pools["queries"].cells <= policy.budget
    context.cache.check()
    assert len(pieces) == 151 and outcome(pieces[-1].result) == outcome(lm.generate(prompt, **options))


def test_a_budget_that_cannot_make_room(fresh):
    lm = fresh(capacity=30)
    assert outcome(lm.generate(IDS[:20], cache_policy="h2o:99", **SEEDED)) == outcome(lm.generate(IDS[:20], **SEEDED))
    with pytest.raises(gemma3n.PromptTooLong):
        lm.generate(IDS, cache_policy="h2o:99")


def test_a_session_under_a_policy_reuses_its_exact_prefix_and_saves(demo, tmp_path):
    options = {"cache_policy": "snapkv:24", **SEEDED}
    session = demo.session(**options)
    first = session.send("What news from the north, my lord? " * 4, echo=False)
    session.save(tmp_path / "session")
    session = demo.load_session(tmp_path / "session", **options)
    second = session.send("And then?", echo=False)
    assert second.reused_tokens >= first.prompt_tokens
    assert second.tokens == gemma3n.load("demo").chat(session.messages[:-1], **options).tokens


# Self-Extend


def test_self_extend_reuses_no_more_of_a_prefix_than_it_would_leave_ungrouped(fresh):
    lm, options = fresh(), {"self_extend": 4, "self_extend_window": 2 * W, **SEEDED}
    lm.generate(IDS, max_tokens=1)
    assert outcome(lm.generate(IDS, **options)) == outcome(fresh().generate(IDS, **options))


def test_self_extend_refuses_gaps(exact):
    context = holding(exact, IDS)
    context.cache.seq_select(0, [0, *range(20, 60)])
    with pytest.raises(gemma3n.InvalidArgument, match="has gaps"):
        exact.generate([5], context=context, self_extend=4, self_extend_window=2 * W)
    assert context.cache.token_ids(0) == [IDS[0], *IDS[20:]]


def test_self_extend_is_seq_div_on_all_but_the_latest_tokens(fresh):
    lm, ids, options = short(fresh(capacity=200), 48), random_ids(100), {"self_extend": 4, "self_extend_window": 2 * W}
    context, expected, grouped = lm.context(), [], 0
    for place, token in enumerate(ids[:-1]):
        if place - grouped == 2 * W + 4:
            grouped += 4
            context.cache.seq_move(0, [i // 4 if i < grouped else i - grouped + grouped // 4 for i in range(place)])
        expected.append(context.decode([token])[0].log_softmax(-1)[ids[place + 1]].item())
    found = lm.score(ids[:1], ids[1:], per_token=True, **options)
    assert found == pytest.approx(expected, abs=1e-4) and context.cache.seq_pos_max(0) < 48

    result = lm.generate(ids, max_tokens=None, **GREEDY, **options)
    assert result.finish_reason == "length" and 130 < len(ids + result.tokens) < 150
    assert outcome(lm.generate(ids, max_tokens=None, draft="ngram", **GREEDY, **options)) == outcome(result)
    with pytest.raises(gemma3n.PromptTooLong, match="holds 132"):
        lm.generate(random_ids(133), **options)
