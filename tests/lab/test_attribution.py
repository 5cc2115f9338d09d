"""Traces with gradients, edits of heads and attention weights, and activation patching."""

import copy

import pytest
import torch
from checkpoints import W, random_ids, reference, relative_error

import gemma3n

IDS, OTHER = random_ids(2 * W + 3, 1), random_ids(2 * W + 3, 2)


def test_a_list_of_prompts_gives_their_traces(demo):
    chat = [{"role": "user", "content": "Well?"}]
    prompts = ["To be", [5, 6, 7, 8], chat]
    for run, prompt in zip(demo.trace(prompts, "layers.1"), prompts, strict=True):
        assert torch.equal(run["layers.1"], demo.trace(prompt, "layers.1")["layers.1"])
    assert len(demo.trace([chat])) == 1 and demo.trace(chat).ids == demo.encode_chat(chat)


def test_gradients_and_heads_equal_transformers(exact):
    theirs, seen = copy.deepcopy(reference("gemma3n")).requires_grad_(), {}
    layer = theirs.model.layers[2]
    layer.register_forward_hook(lambda module, args, out: seen.update(layer=out))
    layer.self_attn.o_proj.register_forward_pre_hook(lambda module, args: seen.update(heads=args[0]))
    score = theirs(torch.tensor([IDS]), use_cache=False).logits[0, -1, 9]
    by_layer, by_heads = torch.autograd.grad(score, [seen["layer"], seen["heads"]])

    with torch.inference_mode():
        run = exact.trace(IDS, "layers.2", "layers.2.self_attn.heads", "layers.2.altup.router", "**.weights", grad=True)
    run.logits[-1, 9].backward()
    heads, weights = run["layers.2.self_attn.heads"], run["layers.2.self_attn.weights"]
    assert heads.shape == (len(IDS), 4, 16) and relative_error(heads.flatten(1), seen["heads"][0]) < 1e-4
    assert relative_error(run["layers.2"].grad, by_layer[:, 0]) < 1e-4
    assert relative_error(heads.grad.flatten(1), by_heads[0]) < 1e-4
    # Scaling a query's weights scales its head's output, so the two attributions agree.
    assert relative_error((weights * weights.grad).sum(-1).T, (heads * heads.grad).sum(-1)) < 1e-4
    assert run["layers.2.altup.router"].grad.flatten(1).any(1).all()
    assert all(weight.requires_grad and weight.grad is None for weight in exact.model.parameters())
    assert run.plot_stream_norms() and run.plot_attention(2) and run.lens().layers == [2]


@pytest.mark.parametrize("name", ["gemma3n", "llama"])
def test_a_knockout_equals_masking_the_token_in_transformers(folders, name):
    def knock_out(weights):
        weights[..., 2:3] *= 1e-20
        return weights / weights.sum(-1, keepdim=True)

    lm, mask = gemma3n.load(folders[name], dtype=torch.float32), torch.arange(len(IDS))[None] != 2
    with torch.no_grad():
        expected = reference(name)(torch.tensor([IDS]), attention_mask=mask, use_cache=False).logits[0, 3:]
    assert relative_error(lm.trace(IDS).logits[3:], expected) > 1e-2
    with lm.edit({"layers.*.self_attn.weights": knock_out}):
        run, context = lm.trace(IDS, "layers.1.self_attn.weights"), lm.context()
        stepwise = torch.cat([context.decode(IDS[:5], logits="all"), *(context.decode([token]) for token in IDS[5:])])
        generated = lm.generate([IDS, OTHER], max_tokens=1, temperature=0)[0]
    assert relative_error(run.logits[3:], expected) < 1e-4 and relative_error(stepwise[3:], expected) < 1e-4
    assert run["layers.1.self_attn.weights"][..., 2].max() < 1e-9
    assert generated.logprobs[0] == pytest.approx(expected[-1].log_softmax(-1).max().item(), abs=1e-4)


def test_an_edit_cannot_make_a_query_see_the_future(exact):
    with exact.edit({"layers.*.self_attn.weights": torch.ones_like}):
        assert relative_error(exact.trace(IDS).logits[:5], exact.trace(IDS[:5]).logits) < 1e-4


def test_a_knockout_leaves_padded_rows_as_they_are_alone(exact):
    def knock_out(weights):  # of the last but one, which leaves padding in that place nothing to see
        weights[..., -2] = 0
        return weights / weights.sum(-1, keepdim=True)

    ids, mask = torch.tensor([[5, 6, 0, 7]]), torch.tensor([[1, 1, 0, 1]])
    with exact.edit({"layers.*.self_attn.weights": knock_out}):
        padded = exact.model(ids, attention_mask=mask)
    assert relative_error(padded[mask.bool()], exact.model(ids[mask.bool()][None])[0]) < 1e-4


def test_gradients_outlast_their_hooks_under_checkpointing(fresh):
    def gradients(checkpointing):
        lm, ids = fresh(), torch.tensor([IDS])
        lm.model.train().gradient_checkpointing = checkpointing
        (run := lm.trace(IDS, grad=True)).logits[-1, 9].backward()
        with lm.edit({"layers.1.self_attn.weights": torch.square}):
            edited = lm.model.loss(ids)
        (edited + lm.as_transformers()(ids, labels=ids, output_attentions=True).loss).backward()
        assert lm.model.gradient_checkpointing == checkpointing
        return run["layers.1"].grad, lm.model.layers[0].input_layernorm.weight.grad

    assert all(map(torch.equal, gradients(True), gradients(False)))


def test_tracing_the_weights_changes_no_bit(demo):
    assert torch.equal(demo.trace(IDS, "**.weights").logits, demo.trace(IDS).logits)


@pytest.mark.parametrize(
    ("pattern", "parts", "cell"),
    [
        ("layers.*", 4, lambda part, token: (part, token)),
        ("layers.*.self_attn.heads", 4, lambda part, token: (token, part)),
        ("layers.[1-3].mlp", 1, lambda part, token: token),
    ],
)
def test_patching_equals_one_edit_at_a_time(exact, monkeypatch, pattern, parts, cell):
    monkeypatch.setattr("gemma3n.lab.patching._TOKENS_AT_ONCE", 35)
    source, target = IDS[:5], [*IDS[:2], *OTHER[2:5]]
    result, donor = exact.patch(source, target, 9, 11, pattern=pattern), exact.trace(source, pattern)
    assert result.scores.shape == (len(donor), parts, 5) and result.paths == list(donor)
    assert result.source_score == pytest.approx((donor.logits[-1, 9] - donor.logits[-1, 11]).item(), abs=1e-4)
    assert result.effects[..., :2].abs().max() < 1e-3  # the prompts start alike
    for index, part, token in [(0, 0, 2), (1, parts - 1, 3), (2, parts // 2, 4)]:
        path, where = result.paths[index], cell(part, token)
        with exact.edit({path: lambda x, where=where, path=path: x.__setitem__(where, donor[path][where])}):
            logits = exact.trace(target).logits[-1]
        assert result.scores[index, part, token].item() == pytest.approx((logits[9] - logits[11]).item(), abs=1e-4)
    assert len(result.plot().axes) == parts + 1 and "largest effect" in repr(result)


def test_patching_the_final_state_carries_the_whole_answer(demo):
    result = demo.patch("I am the king", "I am the man", ",", pattern="norm")
    assert result.effects[0, 0].tolist() == pytest.approx([0] * (len(result.tokens) - 1) + [1], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "pattern", "problem"),
    [
        (([5, 6], [5, 6], 9), "layers.*", "both score"),
        (([5, 6], [5, 7], "several long words"), "layers.*", "answer must be one token"),
        (([5, 6], [5, 7], 9, 4000), "layers.*", "against must be"),
        (([5, 6], [5, 7], 9), "layers.*.altup.router", "cannot be patched"),
        (([5, 6], [5, 7], 9), "layers.0.**", "cannot be patched"),
    ],
)
def test_what_cannot_be_patched_is_refused(exact, arguments, pattern, problem):
    with pytest.raises(gemma3n.InvalidArgument, match=problem):
        exact.patch(*arguments, pattern=pattern)
