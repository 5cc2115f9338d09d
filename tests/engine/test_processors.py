"""`logits_processor`, with transformers' own processors and against its `generate`."""

import pytest
import torch
import transformers
from checkpoints import PIECES, random_ids, reference

import gemma3n

PROMPT = random_ids(6)
GREEDY = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_transformers_processors_give_its_tokens(exact, draft):
    plain = exact.generate(PROMPT, **GREEDY)
    processors = transformers.LogitsProcessorList(
        [
            transformers.NoRepeatNGramLogitsProcessor(2),
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.SuppressTokensLogitsProcessor([plain.tokens[0], *range(PIECES, 496)]),
        ]
    )
    settings = {"max_new_tokens": 24, "do_sample": False, "eos_token_id": None, "use_cache": False}
    expected = reference("gemma3n").generate(torch.tensor([PROMPT]), logits_processor=processors, **settings)
    result = exact.generate(PROMPT, logits_processor=processors, draft=draft, **GREEDY)
    assert result.tokens == expected[0, len(PROMPT) :].tolist() != plain.tokens
    assert result.logprobs == pytest.approx(exact.score(PROMPT, result.tokens, per_token=True), abs=1e-4)


def test_a_processor_sees_each_prefix_once_and_may_work_in_place(exact):
    def count_up(ids, scores):
        seen.append(ids[0].tolist())
        return scores.index_fill_(1, ids[0, -1:] + 1, torch.inf)

    seen = []
    first, second = exact.generate([[20], [9, 30]], max_tokens=3, logits_processor=count_up)
    assert (first.tokens, second.tokens) == ([21, 22, 23], [31, 32, 33]) and max(first.logprobs) < 0
    assert sorted(seen) == [[9, 30], [9, 30, 31], [9, 30, 31, 32], [20], [20, 21], [20, 21, 22]]


@pytest.mark.parametrize(
    ("processor", "error"),
    [
        ("ban", gemma3n.InvalidArgument),
        (lambda ids, scores: None, gemma3n.InvalidArgument),
        (lambda ids, scores: scores[0], gemma3n.InvalidArgument),
        (lambda ids, scores: scores - torch.inf, gemma3n.InvalidArgument),
        (lambda ids, scores: scores * torch.nan, gemma3n.InvalidArgument),
        (lambda ids, scores: 1 / 0, ZeroDivisionError),
    ],
)
def test_a_bad_processor_fails_its_own_call_alone(exact, processor, error):
    expected, stream = exact.generate(PROMPT, **GREEDY).tokens, exact.stream(PROMPT, **GREEDY)
    next(stream)
    with pytest.raises(error, match=r"logits_processor|division"):
        exact.generate(PROMPT, logits_processor=processor)
    assert list(stream)[-1].result.tokens == expected
