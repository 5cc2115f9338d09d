"""The sampler against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from gemma3n.engine import Options
from gemma3n.engine.sampling import Sampler, distribution, highest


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


def test_draws_follow_the_distribution():
    probabilities = np.array([0.1, 0.5, 0.15, 0.25])
    sampler = Sampler(Options(top_p=1, seed=0), sample=0)
    counts = np.bincount([sampler.choose(np.log(probabilities), [], index) for index in range(8000)])
    np.testing.assert_allclose(counts / 8000, probabilities, atol=0.02)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-320}, {"top_p": 0}, {"min_p": 1}])
def test_extreme_settings_are_greedy(options):
    logits = np.array([1, -2, 30, 29.9], np.float32)
    assert distribution(logits, Options(**options), [])[0].tolist() == [2]
