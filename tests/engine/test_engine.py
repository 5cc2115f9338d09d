"""Batching, prefix reuse, preemption, context shifts and drafts: none may change what a solo run gives."""

import gc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from checkpoints import BOS, PIECES, W, random_ids, reference_logits
from hypothesis import given, settings
from hypothesis import strategies as st

import gemma3n
from gemma3n.engine.context import Context
from gemma3n.engine.drafting.ngram import ngram_draft
from gemma3n.engine.option_parsing import updated
from gemma3n.engine.options import Options
from gemma3n.scheduling import scheduler
from gemma3n.text import TextStream
from gemma3n.text.prompt import Prompt

GREEDY = {"temperature": 0, "ignore_eos": True}


def solo(lm, prompt, count):
    """Greedy decoding without the engine."""
    context, tokens = lm.context(), list(prompt)
    for step in range(count):
        tokens.append(int(context.decode(tokens[-1:] if step else tokens)[0, :PIECES].argmax()))
    return tokens[len(prompt) :]


def drafter(guess):
    return SimpleNamespace(needs_hidden_state=False, guess=guess)


def assert_nothing_leaked(lm):
    cache = lm.runtime.engine().cache
    cache.check()
    lm.clear_cache()
    assert cache.seqs() == [] and cache.usage().full.pages == cache.usage().sliding.pages == 0


@pytest.fixture
def steps(monkeypatch):
    """Every batch that is decoded."""
    batches, decode = [], Context.decode_validated

    def spy(self, batch, **options):
        batches.append(batch)
        return decode(self, batch, **options)

    monkeypatch.setattr(Context, "decode_validated", spy)
    return batches


def computed(steps):
    return sum(len(batch.tokens) for batch in steps)


@pytest.fixture(params=[0, scheduler.RETAINED_CELLS], ids=["windows only", "retaining"])
def retention(request, monkeypatch):
    monkeypatch.setattr(scheduler, "RETAINED_CELLS", request.param)


def test_requests_share_steps_and_long_prompts_are_chunked(fresh, exact, steps, retention):
    lm, prompts = fresh(), [random_ids(length, length) for length in (1, W, 3 * W + 1, 600)]
    results = lm.generate(prompts, max_tokens=2 * W, **GREEDY)
    assert len(steps) == 2 * W + 2 and max(len(batch.tokens) for batch in steps) <= 256 + 3
    assert [out.tokens for out in results] == [solo(exact, prompt, 2 * W) for prompt in prompts]
    assert_nothing_leaked(lm)


def test_streams_join_and_leave_with_their_own_settings(demo, steps):
    settings = [{"seed": 1}, {"seed": 2, "temperature": 1.5, "top_k": 0}, {"temperature": 0, "repetition_penalty": 1.3}]
    requests = [(f"KING {i}:", s | {"max_tokens": 40 - 9 * i, "ignore_eos": True}) for i, s in enumerate(settings)]
    streams, texts = [demo.stream(prompt, **options) for prompt, options in requests], [""] * 3
    for turn in range(60):
        for i, stream in enumerate(streams[: turn // 3 + 1]):
            texts[i] += "".join(piece.text for piece in islice(stream, 1))
    assert max(len(set(batch.seqs)) for batch in steps) == 3
    assert texts == [gemma3n.load("demo").generate(prompt, **options).text for prompt, options in requests]


def test_threads_share_the_engine(demo):
    def text(seed):
        return "".join(piece.text for piece in demo.stream("KING", seed=seed, max_tokens=30, ignore_eos=True))

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(text, range(12))) == list(map(text, range(12)))
    assert_nothing_leaked(demo)


def test_samples_share_their_prompt(fresh, steps):
    lm, prompt = fresh(), random_ids(5 * W)
    samples = lm.generate(prompt, n=4, seed=7, max_tokens=6, ignore_eos=True)
    assert computed(steps) == len(prompt) + 3 + 4 * 5
    assert len({tuple(out.tokens) for out in samples}) == 4
    assert samples[0].tokens == lm.generate(prompt, seed=7, max_tokens=6, ignore_eos=True).tokens


def test_the_same_prompt_again_recomputes_one_token(fresh, exact, steps, retention):
    lm, prompt = fresh(), random_ids(10 * W)
    first = lm.generate(prompt, max_tokens=4 * W, **GREEDY)
    steps.clear()
    again = lm.generate(prompt, max_tokens=4 * W, **GREEDY)
    assert (first.reused_tokens, again.reused_tokens, len(steps[0].tokens)) == (0, len(prompt) - 1, 1)
    assert first.tokens == again.tokens == solo(exact, prompt, 4 * W)


@pytest.mark.parametrize("together", [False, True])
def test_a_system_prompt_is_computed_once(fresh, exact, steps, together):
    lm, system = fresh(), random_ids(40 * W)
    prompts = [[*system, 6 + i, *random_ids(4 * W, i)] for i in range(4)]
    results = (
        lm.generate(prompts, max_tokens=1, **GREEDY)
        if together
        else [lm.generate(p, max_tokens=1, **GREEDY) for p in prompts]
    )
    assert [out.reused_tokens for out in results] == [0] + [len(system)] * 3
    assert computed(steps) == len(system) + 4 * (4 * W + 1)
    assert [out.tokens for out in results] == [solo(exact, prompt, 1) for prompt in prompts]


def test_a_branch_behind_released_cells_is_recomputed_once_and_then_kept(fresh, exact, monkeypatch):
    monkeypatch.setattr(scheduler, "RETAINED_CELLS", 0)
    lm, system = fresh(), random_ids(5 * W)
    prompts = [[*system, 6 + i, *random_ids(300, i)] for i in range(5)]
    lm.generate(prompts[0], max_tokens=1)
    lm.runtime.engine().scheduler.prefixes.shrink_windows(limit=2 * W)
    results = [lm.generate(prompt, max_tokens=3, **GREEDY) for prompt in prompts[1:]]
    assert [out.reused_tokens for out in results] == [0] + [len(system)] * 3
    assert [out.tokens for out in results] == [solo(exact, prompt, 3) for prompt in prompts[1:]]


def test_a_chat_turn_computes_only_its_new_tokens(demo):
    messages, previous = [], []
    for text in ["Who goes there? " * 30, "And then?", "Why?"]:
        messages.append({"role": "user", "content": text})
        ids, out = demo.encode_chat(messages), demo.chat(messages, temperature=0, max_tokens=12)
        assert ids.count(demo.tokenizer.bos_id) == 1
        assert len(previous) - 2 <= out.reused_tokens <= len(previous)
        assert out.tokens == gemma3n.load("demo").generate(ids, temperature=0, max_tokens=12).tokens
        messages.append({"role": "assistant", "content": out.text})
        previous = ids + out.tokens


def test_the_engines_sliding_cells_stay_bounded(fresh, monkeypatch):
    monkeypatch.setattr(scheduler, "RETAINED_CELLS", 64)
    lm = fresh()
    for seed in range(12):
        lm.generate(random_ids(500, seed), max_tokens=2)
    usage = lm.runtime.engine().cache.usage()
    assert usage.full.cells > 6000 and usage.sliding.cells < 700


@pytest.mark.parametrize("prompt_length", [10, 50])
def test_requests_that_each_need_60_percent_of_the_pool_all_finish(fresh, exact, prompt_length, retention):
    lm, prompts = fresh(capacity=100), [random_ids(prompt_length, seed) for seed in range(3)]
    results = lm.generate(prompts, max_tokens=60 - prompt_length, **GREEDY)
    assert [out.tokens for out in results] == [solo(exact, prompt, 60 - prompt_length) for prompt in prompts]
    assert_nothing_leaked(lm)


def test_an_unread_stream_gives_way_and_a_dropped_one_is_freed(fresh, exact):
    lm, (a, b) = fresh(capacity=70), (random_ids(30, seed) for seed in range(2))
    stream = lm.stream(a, max_tokens=40, **GREEDY)
    first = next(stream)
    assert lm.generate(b, max_tokens=40, **GREEDY).tokens == solo(exact, b, 40)
    assert [first.token, *(piece.token for piece in islice(stream, 29))] == solo(exact, a, 30)
    del stream
    gc.collect()
    assert_nothing_leaked(lm)


def test_one_requests_fault_leaves_the_others_alone(fresh, exact, kernel_set):
    lm, prompt = fresh(), [t for t in random_ids(12) if t != 0]
    lm.model.embed_tokens_per_layer.weight.data[0] = torch.nan
    stream = lm.stream(prompt, max_tokens=8, **GREEDY)
    first = next(stream)
    with pytest.raises(gemma3n.NumericalError):
        lm.generate([0, 7])
    assert [first.token, *(piece.token for piece in stream)][:-1] == solo(exact, prompt, 8)


def test_ctrl_c_ends_one_call_and_the_next_is_right(fresh, exact):
    lm, prompt, calls = fresh(), random_ids(300), []

    def interrupt_the_second(*_):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt

    with lm.model.layers[1].register_forward_hook(interrupt_the_second), pytest.raises(KeyboardInterrupt):
        lm.generate(prompt)
    assert lm.generate(prompt, max_tokens=4, **GREEDY).tokens == solo(exact, prompt, 4)
    assert_nothing_leaked(lm)


def shifted_solo(lm, prompt, count, capacity, keep):
    context, tokens = lm.context(), list(prompt)
    for index in range(len(prompt) + count - 1):
        if context.cache.seq_pos_max(0) + 1 == capacity:
            dropped = (capacity - keep) // 2
            context.cache.seq_rm(0, keep, keep + dropped)
            context.cache.seq_add(0, keep + dropped, -1, -dropped)
        logits = context.decode([tokens[index]])
        if index + 1 == len(tokens):
            tokens.append(int(logits[0, :PIECES].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("prompt_length", [5, 40, 95])
def test_a_context_shift_is_the_documented_cache_edit(fresh, exact, prompt_length, retention):
    lm, prompts = fresh(capacity=40), [[BOS, *random_ids(prompt_length - 1, seed)] for seed in range(2)]
    results = lm.generate(prompts, max_tokens=70, context_shift=True, keep=3, **GREEDY)
    assert [out.tokens for out in results] == [shifted_solo(exact, prompt, 70, 40, 3) for prompt in prompts]
    for entry in lm.runtime.engine().scheduler.prefixes.entries:  # nothing edited was indexed
        assert any(
            entry.tokens.tolist() == (p + out.tokens)[: len(entry.tokens)]
            for p, out in zip(prompts, results, strict=True)
        )
    assert_nothing_leaked(lm)


def test_a_shifted_stream_is_swapped_out_not_recomputed(fresh, exact):
    lm, prompt = fresh(capacity=40), [BOS, *random_ids(30)]
    stream = lm.stream(prompt, max_tokens=90, context_shift=True, **GREEDY)
    tokens = [piece.token for piece in islice(stream, 30)]
    lm.generate(random_ids(20, 1), max_tokens=20, **GREEDY)
    (request,) = lm.runtime.engine().scheduler.waiting
    sequence = request.sequence
    assert sequence.swapped and sequence.tokens[0] == BOS and sequence.tokens.count(BOS) == 1
    assert (tokens + [piece.token for piece in stream])[:-1] == shifted_solo(exact, prompt, 90, 40, 4)


def test_a_shift_works_in_a_context_hardly_longer_than_the_window(fresh, retention):
    for capacity, keep in [(2, 1), (W, 2), (2 * W + 4, 2), (3 * W, 2 * W + 3)]:
        lm = fresh(capacity=capacity)
        assert len(lm.generate(random_ids(30), max_tokens=40, context_shift=True, keep=keep, **GREEDY).tokens) == 40
        assert_nothing_leaked(lm)


@pytest.mark.parametrize("drafted", [1, 2, 3, 4, 5])
@pytest.mark.slow
def test_any_number_of_accepted_drafts_gives_plain_greedy(fresh, exact, drafted, retention):
    lm, prompt = fresh(), [BOS]
    truth = prompt + solo(exact, prompt, 3 * W + 6)
    for right in range(drafted + 1):

        def guess(given, count, right=right):
            return [(token + (i >= right)) % PIECES for i, token in enumerate(truth[len(given.ids) :][:count])]

        options = Options(max_tokens=3 * W + 6, draft=drafter(guess), draft_tokens=drafted, **GREEDY)
        for start in range(1, right + 2):  # so that a step begins at every length
            (out,) = lm.runtime.engine().generate(
                [gemma3n.Prompt(truth[:start])], updated(options, {"max_tokens": len(truth) - start})
            )
            assert out.tokens == truth[start:]
            assert (out.accepted_tokens > 0, out.accepted_tokens == out.drafted_tokens) == (right > 0, right == drafted)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.5, "seed": 4, "repetition_penalty": 1.05}])
@pytest.mark.slow
def test_drafts_never_change_the_text(demo, options):
    prompt, options = "KING RICHARD III:\nMy lord, my lord, my lord, my lord,", options | {"max_tokens": 150}
    plain = demo.generate(prompt, **options)
    for draft in ("ngram", demo, gemma3n.load("demo", dtype="float32")):
        out = demo.generate(prompt, draft=draft, **options)
        assert out.tokens == plain.tokens and out.logprobs == pytest.approx(plain.logprobs, abs=0.01)
        by_luck = draft == "ngram" and options["temperature"]  # sampled text need not repeat itself
        assert out.drafted_tokens > 0 and (by_luck or 0 < out.accepted_tokens <= out.drafted_tokens)


@pytest.mark.slow
def test_drafted_sampling_keeps_the_targets_distribution(fresh):
    lm, prompt = fresh(), random_ids(3)
    likeliest = solo(lm, prompt, 1)
    expected = reference_logits("gemma3n", prompt)[-1, :PIECES].topk(3)
    options = Options(
        max_tokens=2, top_k=3, top_p=1, n=600, seed=0, ignore_eos=True, draft=drafter(lambda *_: likeliest)
    )
    results = lm.runtime.engine().generate([gemma3n.Prompt(prompt)], options)
    shares = [np.mean([out.tokens[0] == token for out in results]) for token in expected.indices]
    assert sum(out.drafted_tokens for out in results) > 500
    assert shares == pytest.approx(expected.values.softmax(0).tolist(), abs=0.06)


@pytest.mark.parametrize("read", range(1, 4))
def test_a_rejected_draft_never_becomes_a_prefix(fresh, exact, monkeypatch, read):
    monkeypatch.setattr("gemma3n.engine.drafting.ngram.ngram_draft", lambda tokens, count: [7] * count)
    lm, prompt = fresh(), random_ids(2 * W)
    tokens = [piece.token for piece in islice(lm.stream(prompt, draft="ngram", **GREEDY), read)]
    after = lm.generate([*prompt, *tokens, 9], max_tokens=1, **GREEDY)
    expected = exact.context().decode([*prompt, *tokens, 9])[0].log_softmax(0)[after.tokens[0]]
    assert after.reused_tokens >= len(prompt) and after.logprobs[0] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("call", range(1, 4))
@pytest.mark.parametrize("method", ["push", "finish"])
def test_ctrl_c_in_one_call_costs_another_stream_nothing(demo, monkeypatch, method, call):
    expected = demo.generate("KING", max_tokens=4, **GREEDY)
    stream = demo.stream("KING", max_tokens=4, **GREEDY)
    pieces, calls, original = [next(stream)], iter(range(1, 1000)), getattr(TextStream, method)

    def interrupted(*args):
        text = original(*args)
        if next(calls) == (call if method == "push" else 1):
            raise KeyboardInterrupt
        return text

    monkeypatch.setattr(TextStream, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        demo.generate("QUEEN", max_tokens=9, **GREEDY)
    pieces += stream
    assert "".join(piece.text for piece in pieces) == pieces[-1].result.text == expected.text
    assert [piece.token for piece in pieces] == [*expected.tokens, None]


def test_inference_mode_leaves_the_cache_editable(fresh):
    lm, options = fresh(capacity=40), {"max_tokens": 50, "context_shift": True} | GREEDY
    with torch.inference_mode():
        inside = lm.generate(random_ids(5), **options)
    assert lm.generate(random_ids(5), **options).tokens == inside.tokens


def test_a_shift_does_not_depend_on_what_was_released(fresh, monkeypatch):
    results = []
    for retained in (0, 2048):
        monkeypatch.setattr(scheduler, "RETAINED_CELLS", retained)
        results.append(fresh(capacity=40).generate(random_ids(38), max_tokens=9, context_shift=True, keep=28, **GREEDY))
    assert results[0].logprobs == results[1].logprobs


def test_a_draft_model_needs_the_same_tokenizer(exact, demo, folders):
    with pytest.raises(gemma3n.InvalidArgument, match="another tokenizer"):
        exact.generate("hi", draft=demo)
    prompt = random_ids(W)
    out = exact.generate(prompt, max_tokens=3 * W, draft=gemma3n.load(folders["gemma3"]), **GREEDY)
    assert out.tokens == solo(exact, prompt, 3 * W) and out.drafted_tokens


def test_ngram_lookup():
    assert ngram_draft([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], 4) == [4, 5]
    assert ngram_draft([5, 6] * 6, 5) == [5, 6, 5, 6, 5]
    assert ngram_draft([1, 2, 3, 1], 4) == ngram_draft([1], 4) == []


REQUESTS = st.tuples(st.integers(1, 30), st.integers(0, 2), st.integers(0, 12), st.integers(1, 22), st.booleans())


@settings(max_examples=25)
@given(capacity=st.sampled_from([64, 90, 400]), calls=st.lists(st.lists(REQUESTS, min_size=1, max_size=5), max_size=3))
@pytest.mark.slow
def test_any_mix_of_requests_gives_solo_results(exact, folders, capacity, calls):
    lm = gemma3n.load(folders["gemma3n"], dtype="float32", capacity=capacity)
    for call in calls:
        prompts = [random_ids(30)[:shared] + random_ids(own, family + 1) for shared, family, own, _, _ in call]
        streams = [
            lm.stream(prompt, max_tokens=count, draft="ngram" if drafts else None, **GREEDY)
            for prompt, (*_, count, drafts) in zip(prompts, call, strict=True)
        ]
        heads = [[next(stream).token] for stream in streams]
        for prompt, stream, head, (*_, count, _) in zip(prompts, streams, heads, call, strict=True):
            assert (head + [piece.token for piece in stream])[:-1] == solo(exact, prompt, count)
    assert_nothing_leaked(lm)


def test_a_short_request_passes_long_prompts_and_those_still_advance(fresh):
    engine = fresh().runtime.engine()

    def requests(length, seeds):
        return engine.requests([Prompt(random_ids(length, seed)) for seed in seeds], Options(max_tokens=1))

    long, (medium,), (short,) = requests(3000, range(4)), requests(400, [4]), requests(5, [5])
    for arrivals in (long, [medium], [short]):
        engine.serve_step(arrivals)
    assert short.done and not medium.done
    engine.serve_step([])
    assert medium.done
    before = engine.cache.length(long[0].sequence.id)
    engine.serve_step(requests(100, range(6, 30)))
    assert engine.cache.length(long[0].sequence.id) == before + 64


def test_penalties_and_biases_follow_openais_formula_with_drafts_too(demo):
    prompt, bias = demo.tokenizer.encode("ROMEO: and and and"), {300: 4.0, 17: -100}
    context, tokens = demo.context(), []
    for _ in range(40):
        scores = context.decode(tokens[-1:] or prompt)[0]
        counts = torch.bincount(torch.tensor(tokens, dtype=torch.long), minlength=len(scores))
        scores[list(bias)] += torch.tensor(list(bias.values()))
        tokens.append(int((scores - 0.3 * counts + 1.5 * (counts > 0)).argmax()))
    options = {"frequency_penalty": 0.3, "presence_penalty": -1.5, "logit_bias": bias, "max_tokens": 40, **GREEDY}
    assert demo.generate(prompt, **options).tokens == demo.generate(prompt, **options, draft="ngram").tokens == tokens
