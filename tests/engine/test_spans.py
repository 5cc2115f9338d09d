"""Prompts whose embeddings come partly from elsewhere, against the plain model on the same embeddings."""

import pytest
import torch
from checkpoints import W, random_ids, relative_error

import gemma3n
from gemma3n import Prompt, Span

IDS, START, LENGTH = random_ids(5 * W), 2 * W + 1, W + 2
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}


def picture(seed):
    return torch.randn(LENGTH, 64, generator=torch.Generator().manual_seed(seed))


def prompt(seed):
    return Prompt(IDS, [Span(START, picture(seed))])


def embeddings(lm, ids, seed):
    x = lm.model.embed_tokens(torch.tensor([ids])).detach()
    x[0, START : START + LENGTH] = picture(seed)
    return x


@torch.no_grad()
def logprobs(lm, ids, seed):
    """Of each token after the first."""
    logits = lm.model(torch.tensor([ids]), embeddings=embeddings(lm, ids, seed))[0, :-1]
    return logits.log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0].tolist()


def assert_right(lm, result, seed):
    assert result.logprobs == pytest.approx(logprobs(lm, IDS + result.tokens, seed)[len(IDS) - 1 :], abs=1e-4)


def test_equal_ids_with_other_spans_share_no_prefix_past_the_spans_start(fresh):
    lm = fresh()
    first, second, plain, again = (lm.generate(each, **GREEDY) for each in (prompt(1), prompt(2), IDS, prompt(1)))
    assert [result.reused_tokens for result in (first, second, plain, again)] == [0, START, START, len(IDS) - 1]
    assert first.logprobs == again.logprobs != second.logprobs
    assert_right(lm, first, 1)
    assert_right(lm, second, 2)
    assert plain.logprobs == pytest.approx(fresh().generate(IDS, **GREEDY).logprobs, abs=1e-5)


def test_spans_that_differ_only_in_their_last_value_or_in_their_ids_are_told_apart(fresh):
    lm, edited = fresh(), picture(1)
    edited[-1, -1] += 1e-3
    other_ids = [*IDS[: START + 2], IDS[START + 2] + 1, *IDS[START + 3 :]]
    others = Prompt(IDS, [Span(START, edited)]), Prompt(other_ids, prompt(1).spans)
    assert [lm.generate(each, **GREEDY).reused_tokens for each in (prompt(1), *others)] == [0, START, START + 2]


@pytest.mark.parametrize("options", [{}, {"draft": "ngram", "repetition_penalty": 1.2}], ids=["plain", "drafts"])
def test_a_batch_mixes_prompts_with_and_without_spans_in_a_tight_cache(fresh, options):
    lm = fresh(capacity=2 * len(IDS))
    first, plain, second = lm.generate([prompt(1), IDS, prompt(2)], **GREEDY, **options)
    assert_right(lm, first, 1)
    assert_right(lm, second, 2)
    assert plain.tokens == fresh().generate(IDS, **GREEDY, **options).tokens


def test_a_saved_cache_knows_its_spans(fresh, tmp_path):
    lm = fresh()
    lm.generate(prompt(1), **GREEDY)
    lm.save_cache(tmp_path / "cache")
    for seed, reused in ((1, len(IDS) - 1), (2, START)):
        (other := fresh()).load_cache(tmp_path / "cache")
        result = other.generate(prompt(seed), **GREEDY)
        assert result.reused_tokens == reused
        assert_right(other, result, seed)


def test_a_context_shift_that_would_keep_a_part_of_a_span_drops_it_whole(fresh):
    own = Span(START, fresh().model.embed_tokens(torch.tensor(IDS[START : START + LENGTH])))
    options = GREEDY | {"max_tokens": 20, "context_shift": True}
    with_span = fresh(capacity=6 * W).generate(Prompt(IDS, [own]), keep=START + 1, **options)
    plain = fresh(capacity=6 * W).generate(IDS, keep=START - 1, **options)
    assert with_span.logprobs == pytest.approx(plain.logprobs, abs=1e-4)


def test_scores_embeddings_traces_and_training_take_spans(fresh):
    lm, ids = fresh(), torch.tensor([IDS])
    expected, x = logprobs(lm, IDS, 1), embeddings(lm, IDS, 1)
    continuation = Prompt(IDS[3:], [Span(START - 3, picture(1))])
    assert lm.score(IDS[:3], continuation, per_token=True) == pytest.approx(expected[2:], abs=1e-4)
    assert relative_error(lm.embed(prompt(1), "none"), lm.model.hidden_states(ids, x)[0].detach()) < 1e-5
    assert relative_error(lm.trace(prompt(1)).logits, lm.model(ids, embeddings=x)[0].detach()) < 1e-5
    written = expected[: START - 1] + expected[START + LENGTH - 1 :]
    loss = lm.finetune([prompt(1)], steps=1, progress=False).losses[0]
    assert loss == pytest.approx(-sum(written) / len(written), abs=1e-4)


def test_a_span_keeps_the_values_that_it_was_given():
    values = picture(1)
    span = Span(0, values)
    values += 1
    assert torch.equal(span.embeddings, picture(1)) and span.digest == Span(3, picture(1)).digest


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Span(-1, picture(1)), "start must be a whole number"),
        (lambda: Span(0, picture(1)[0]), r"a tensor \[tokens, hidden\]"),
        (lambda: Span(0, picture(1) / 0), "NaN or infinity"),
        (lambda: Prompt("text"), "ids must be a flat list"),
        (lambda: Prompt(IDS, Span(0, picture(1))), "a list of gemma3n.Span"),
        (lambda: Prompt(IDS[:3], [Span(0, picture(1))]), "past the end"),
        (lambda: Prompt(IDS, [Span(3, picture(1)), Span(0, picture(2))]), "overlap"),
        (lambda: Prompt(IDS, [Span(0, torch.ones(2, 5))]), "width 5, but the model's are 64"),
        (lambda: Prompt([10**6]), "outside the vocabulary"),
    ],
)
def test_a_bad_prompt_is_named(exact, make, message):
    with pytest.raises(gemma3n.InvalidArgument, match=message):
        exact.generate(make())
