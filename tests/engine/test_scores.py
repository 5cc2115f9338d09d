"""Embeddings and log-likelihoods, against transformers."""

import json

import numpy as np
import pytest
import torch
from checkpoints import random_ids, reference, reference_logits, relative_error

import gemma3n
from gemma3n.api.cli import main

TEXTS = [random_ids(length, seed=length) for length in (1, 9, 300, 4)]  # one spans two steps


@pytest.mark.parametrize("name", ["gemma3n", "llama"])
def test_embeddings_pool_transformers_last_hidden_state(folders, name):
    lm = gemma3n.load(folders[name], dtype=torch.float32)
    lm.model.lm_head.register_forward_hook(lambda *_: pytest.fail("logits were computed"))
    with torch.no_grad():
        states = [reference(name).model(torch.tensor([ids]), use_cache=False).last_hidden_state[0] for ids in TEXTS]
    assert max(map(relative_error, lm.embed(TEXTS, "none"), states)) < 1e-4
    for pooling, pool in {"mean": lambda x: x.mean(0), "last": lambda x: x[-1], "cls": lambda x: x[0]}.items():
        assert relative_error(lm.embed(TEXTS, pooling), torch.stack(list(map(pool, states)))) < 1e-4
    mean = states[1].mean(0)
    assert relative_error(lm.embed(TEXTS[1], normalize=True), mean / mean.norm()) < 1e-4
    assert lm.embed([]).shape == (0, 64)
    assert torch.equal(lm.embed(np.array(["a", "bc"])), lm.embed(text for text in ("a", "bc")))


def expected_logprobs(prompt, continuation):
    rows = reference_logits("gemma3n", prompt + continuation).log_softmax(-1)[len(prompt) - 1 : -1]
    return rows[range(len(rows)), continuation].tolist()


@pytest.mark.parametrize("capacity", [340, None])
def test_scores_match_transformers_without_all_logits_at_once(fresh, capacity, monkeypatch):
    lm, prompt, rows = fresh(capacity=capacity), random_ids(40), []
    lm.generate(prompt + TEXTS[2], max_tokens=1)  # which leaves more in the cache than a score may reuse
    for found, continuation in zip(lm.score(prompt, TEXTS, per_token=True), TEXTS, strict=True):
        assert found == pytest.approx(expected_logprobs(prompt, continuation), abs=1e-3)
    decode = gemma3n.Context.decode_validated

    def counting(context, batch):
        rows.append(batch.wanted.sum())
        return decode(context, batch)

    monkeypatch.setattr(gemma3n.Context, "decode_validated", counting)
    assert lm.score([7], TEXTS[2]) == pytest.approx(sum(expected_logprobs([7], TEXTS[2])), abs=0.02)
    assert max(rows) == 128


def test_a_score_is_what_generating_the_text_reports(demo):
    messages = [{"role": "user", "content": "Who comes?"}]
    reply = demo.chat(messages, max_tokens=1, temperature=0)
    assert demo.score(messages, [reply.text, ""]) == [pytest.approx(reply.logprobs[0], abs=1e-3), 0]
    assert demo.score("Good morrow, my", " lord") > demo.score("Good morrow, my", " drol")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda lm: lm.embed("a", "max"), "pooling is one of"),
        (lambda lm: lm.embed([[5], []]), "text 1 is empty"),
        (lambda lm: lm.embed([5] * 21), "21 tokens, but the context holds 20"),
        (lambda lm: lm.score([5] * 11, [5] * 10), "21 tokens, but the context holds 20"),
        (lambda lm: lm.score([], [5]), "the prompt is empty"),
        (lambda lm: lm.score("a", [9999]), "outside the vocabulary"),
    ],
)
def test_bad_input_is_named(fresh, call, cause):
    with pytest.raises(gemma3n.InvalidArgument, match=cause):
        call(fresh(capacity=20))


def test_the_embed_command_reads_a_text_from_each_line(demo, tmp_path, capsys):
    (tmp_path / "t.txt").write_bytes("Good morrow\r\n\r\ncafé\r\n".encode("utf-8-sig"))
    assert main(["embed", "-m", "demo", "-f", str(tmp_path / "t.txt"), "--pooling", "last"]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(row["line"], row["text"]) for row in rows] == [(1, "Good morrow"), (3, "café")]
    torch.testing.assert_close(torch.tensor(rows[1]["embedding"]), demo.embed("café", "last"))
