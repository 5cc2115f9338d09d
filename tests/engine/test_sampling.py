"""The sampler against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from gemma3n.engine.options import Options
from gemma3n.engine.sampling.cpu import choose, distribution, highest
from gemma3n.engine.sampling.gpu import read_choices, start_choosing
from gemma3n.engine.sampling.noise import Draws, uniform
from gemma3n.engine.sampling.rules import TokenRule


@given(
    seed=st.integers(0, 100),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.sampled_from([0, 1, 7, 64, 9000]),
    top_p=st.sampled_from([0.1, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 0.5]),
    penalty=st.sampled_from([1.0, 1.3]),
)
def test_the_distribution_is_transformers(seed, temperature, top_k, top_p, min_p, penalty):
    logits = np.random.default_rng(seed).normal(0, 3, 5003).astype(np.float32)
    history = [int(logits.argmax()), int(logits.argmin()), 3, 3]
    steps = [transformers.RepetitionPenaltyLogitsProcessor(penalty), transformers.TemperatureLogitsWarper(temperature)]
    steps += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    steps += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    steps += [transformers.MinPLogitsWarper(min_p)]
    scores = transformers.LogitsProcessorList(steps)(torch.tensor([history]), torch.tensor(logits[None]).double())
    options = Options(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=penalty)
    tokens, probabilities = distribution(logits, options, history)
    ours = np.zeros(len(logits))
    ours[tokens] = probabilities
    np.testing.assert_allclose(ours, scores.softmax(-1)[0], rtol=1e-4)


@given(size=st.integers(1, 3000), count=st.integers(1, 40), levels=st.sampled_from([2, 50, 10**6]))
def test_highest_equals_a_stable_sort(size, count, levels):
    scores = np.random.default_rng(size).integers(0, levels, size).astype(np.float32)
    assert highest(scores, count).tolist() == sorted(range(size), key=lambda i: -scores[i])[:count]


@pytest.mark.parametrize("top_k", [0, 64])
@pytest.mark.slow
def test_draws_follow_the_distribution(top_k):
    probabilities, draws = torch.tensor([0.1, 0.5, 0.15, 0.25]), Draws(0, sample=0)
    rules = [TokenRule(Options(top_p=1, top_k=top_k), noise=draws.key(index)) for index in range(8000)]
    on_host = [choose(probabilities.log(), rule, 4) for rule in rules]
    for choices in (on_host, choose_all(probabilities.log().expand(8000, 4), rules, 4)):
        np.testing.assert_allclose(np.bincount([c.token for c in choices]) / 8000, probabilities, atol=0.02)


QUESTIONS = st.builds(
    TokenRule,
    options=st.builds(
        Options,
        temperature=st.sampled_from([0, 1e-320, 0.3, 1.0, 2.5, 1e300]),
        top_k=st.sampled_from([1, 7, 64, 9000]),
        top_p=st.sampled_from([0, 0.123, 0.953, 1.0]),
        min_p=st.sampled_from([0.0, 0.05, 1]),
        repetition_penalty=st.sampled_from([1.0, 3.0]),
        top_logprobs=st.sampled_from([0, 1, 5]),
    ).filter(lambda options: options.temperature < 1e300 or options.min_p < 1),
    history=st.lists(st.integers(0, 99), max_size=60),
    noise=st.integers(0, 999).map(Draws(0, 0).key),
    allowed=st.sampled_from([None, np.arange(90) % 7 == 3, np.arange(90) == 89]),
    biases=st.sampled_from([{}, {3: 5.0, 89: -1e6, 40: 0.25}]),
    token=st.sampled_from([None, None, 0, 95]),
    scores=st.sampled_from([None, torch.arange(100.0).sin()]),
)


def choose_all(logits, rules, vocabulary):
    return read_choices(start_choosing(logits, rules, vocabulary), rules)


@given(st.lists(QUESTIONS, min_size=1, max_size=5), st.integers(0, 100))
def test_sampling_on_a_device_chooses_what_the_host_does(rules, seed):
    logits = torch.randn(len(rules), 100, generator=torch.Generator().manual_seed(seed)) * 3
    for row, rule, found in zip(logits, rules, choose_all(logits, rules, 90), strict=True):
        expected = choose(row, rule, 90)
        assert found.token == expected.token and list(found.top_logprobs) == list(expected.top_logprobs)
        assert found.logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert found.top_logprobs == pytest.approx(expected.top_logprobs, abs=1e-5)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_broken_logits_show_in_their_own_row_only(bad):
    logits, rules = torch.randn(3, 100), [TokenRule(Options())] * 3
    logits[1, 95] = bad
    for choices in (choose_all(logits, rules, 90), [choose(row, rules[0], 90) for row in logits]):
        assert np.isnan([choice.logprob for choice in choices]).tolist() == [False, True, False]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-320}, {"top_p": 0}, {"min_p": 1}])
def test_extreme_settings_are_greedy(options):
    logits = np.array([1, -2, 30, 29.9], np.float32)
    assert distribution(logits, Options(**options), [])[0].tolist() == [2]


def test_the_noise_is_uniform_and_independent_across_tokens_and_places():
    noise = np.stack([uniform(np.arange(2000), *Draws(7, 0).key(place)) for place in range(2000)])
    assert np.abs(np.histogram(noise, 50, (0, 1))[0] / noise.size * 50 - 1).max() < 0.02
    for table in (noise, noise.T):  # each entry has a standard deviation of 1 / sqrt(2000), or 0.022
        assert np.abs(np.corrcoef(table) - np.eye(2000)).max() < 0.14
    assert np.abs(np.bincount(noise[:, :20].argmin(1)) - 100).max() < 35
