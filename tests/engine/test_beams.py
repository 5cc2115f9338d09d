"""Beam search, against transformers."""

import json

import families
import pytest
import torch
import transformers
from checkpoints import PIECES, random_ids

import gemma3n

IDS = random_ids(12)


def their_beams(model, ids, stop_ids, beams, max_tokens, **options):
    """Each beam's new tokens, without the stop token."""
    found = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        do_sample=False,
        num_beams=beams,
        num_return_sequences=beams,
        max_new_tokens=max_tokens,
        eos_token_id=sorted(stop_ids),
        pad_token_id=min(stop_ids),
        **options,
    )
    texts = [row[len(ids) :] for row in found.tolist()]
    return [text[: next((i for i, token in enumerate(text) if token in stop_ids), None)] for text in texts]


@pytest.mark.parametrize("options", [{}, {"length_penalty": 0.0}, {"length_penalty": 2.0}, {"repetition_penalty": 1.5}])
@pytest.mark.parametrize("beams", [2, 5])
def test_the_beams_are_those_of_transformers(exact, folders, beams, options):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folders["gemma3n"], dtype=torch.float32)
    padding = list(range(PIECES, exact.model.config.vocab_size)) or None
    unstopped = exact.generate(IDS, beams=beams, max_tokens=12, ignore_eos=True).tokens
    stop_ids = {unstopped[3], unstopped[7]}  # so that beams end at different lengths
    found = exact.generate(IDS, beams=beams, n=beams, max_tokens=12, ignore_eos=True, stop_tokens=stop_ids, **options)
    expected = their_beams(theirs, IDS, stop_ids, beams, 12, suppress_tokens=padding, **options)
    assert [each.tokens for each in found] == expected


@pytest.mark.download
@pytest.mark.parametrize("prompt", ["The capital of France is", "def fibonacci(n):", "Once upon a time", "Thank you!"])
def test_the_beams_of_a_trained_model(prompt):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lm = gemma3n.load(name, dtype=torch.float32)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = lm.tokenizer.encode(prompt)
    found = lm.generate(ids, beams=4, n=4, max_tokens=24)
    assert [each.tokens for each in found] == their_beams(theirs, ids, lm.tokenizer.stop_ids, 4, 24)


@pytest.mark.parametrize("name", ["rwkv", "t5", "deepseek", "12b"])
def test_every_kind_of_cache_gives_each_beam_its_own_probabilities(member, name):
    lm, ids = member(name), families.sequence(name, 14)
    found = lm.generate(ids, beams=3, n=3, max_tokens=6, ignore_eos=True)
    assert len({tuple(each.tokens) for each in found}) == 3
    for each in found:
        assert each.logprobs == pytest.approx(lm.score(ids, each.tokens, per_token=True), abs=1e-4)


def test_the_best_beam_stays_in_a_context(exact):
    context = exact.context()
    context.decode(IDS[:8])
    found = exact.generate(IDS[8:], context=context, beams=3, max_tokens=6, ignore_eos=True)
    assert found.tokens == exact.generate(IDS, beams=3, max_tokens=6, ignore_eos=True).tokens
    assert context.cache.seqs() == [0]
    assert torch.equal(context.decode([9]), exact.context().decode([*IDS, *found.tokens, 9]))


def test_beams_obey_a_schema_and_stop_strings(demo):
    names = ["Romeo", "Juliet", "Mercutio"]
    found = demo.generate("My name is ", beams=8, n=2, schema={"enum": names})
    assert all(json.loads(each.text) in names and each.finish_reason == "stop" for each in found)
    assert {each.text for each in demo.generate("ROMEO:", beams=3, n=2, regex="yes|no")} == {"yes", "no"}
    assert "\n" not in demo.generate("ROMEO:\n", beams=3, stop="\n").text


def test_a_full_cache_ends_the_beams(fresh):
    found = fresh(capacity=24).generate(IDS, beams=3, max_tokens=None, ignore_eos=True)
    assert found.finish_reason == "length" and 4 <= len(found.tokens) <= 13


def test_misuse(exact):
    for call, message in [
        (lambda: exact.stream(IDS, beams=2), "cannot be streamed"),
        (lambda: exact.generate(IDS, beams=2, n=3), "cannot give"),
        (lambda: exact.generate(IDS, length_penalty=2), "needs beams"),
        (lambda: exact.generate(IDS, beams=2, cache_policy="h2o:8"), "cannot go with"),
        (lambda: exact.generate(IDS, beams=1000), "beams"),
    ]:
        with pytest.raises(gemma3n.InvalidArgument, match=message):
            call()
