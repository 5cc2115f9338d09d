"""Edits at chosen positions, inputs and attention scores, and the ways of patching."""

import pytest
import torch
from checkpoints import random_ids, relative_error

import gemma3n

IDS = random_ids(16)
PATHS = [
    "embed_tokens",
    "layers.1",
    "layers.2.input",
    "layers.4.mlp.input",
    "layers.5.self_attn.heads",
    "layers.0.self_attn.scores",
    "layers.5.self_attn.weights",
    "layers.3.altup.router",
    "lm_head",
]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("positions", [[3, 9], slice(6, None, 3), 7], ids=str)
def test_an_edit_at_positions_acts_on_the_same_tokens_everywhere(exact, path, positions):
    with exact.edit({path: lambda x: x * x.abs()}, positions=positions):
        out = exact.generate(IDS[:8], max_tokens=6, seed=0, ignore_eos=True)
        traced = exact.trace(IDS[:8] + out.tokens).logits
        scored = exact.score(IDS[:8], out.tokens, per_token=True)
        padded = exact.model(torch.tensor([[0, 0, *IDS[:8], *out.tokens]]), attention_mask=torch.arange(16)[None] > 1)
    expected = traced.log_softmax(-1)[range(7, 13), out.tokens].tolist()
    assert out.logprobs == pytest.approx(expected, abs=1e-4) and scored == out.logprobs
    assert relative_error(padded[0, 2:], traced) < 1e-4
    changed = ((traced - exact.trace(IDS[:8] + out.tokens).logits).abs() > 1e-4).any(-1).nonzero()
    assert changed[0] == torch.arange(99)[positions].min()


def test_the_function_gets_only_those_tokens_and_also_beside_spans(exact):
    donor, shapes = exact.trace(IDS[::-1], "layers.3")["layers.3"], []
    prompt = gemma3n.Prompt(IDS, [gemma3n.Span(8, torch.ones(2, 64))])

    def patch(x):
        shapes.append(x.shape)
        return donor[:, [4, 5]]

    with exact.edit({"layers.3": patch}, positions=torch.tensor([4, 5])):
        found = exact.trace(prompt, "layers.3")["layers.3"]
        exact.generate(prompt, max_tokens=3, ignore_eos=True)
    assert shapes == [(4, 2, 64)] * 2 and torch.equal(found[:, 4:6], donor[:, 4:6])
    with exact.edit({"embed_tokens.input": lambda ids: ids + 1}, positions=[2]):
        found = exact.trace(IDS, "embed_tokens")["embed_tokens"]
    assert torch.equal(found, exact.model.embed_tokens(torch.tensor(IDS) + (torch.arange(16) == 2)))
    with exact.edit({"embed_tokens": torch.zeros_like}, positions=[2]):
        assert exact.score(prompt, [5]) == pytest.approx(
            exact.trace(prompt).logits[-1].log_softmax(-1)[5].item(), abs=1e-4
        )


def test_inputs_and_scores_are_traced_only_when_named(exact):
    run = exact.trace(IDS, "layers.2.**", "layers.2.*.input", "layers.*.input", "layers.2.self_attn.scores", grad=True)
    assert torch.equal(run["layers.2.mlp.input"], run["layers.2.pre_feedforward_layernorm"])
    assert torch.equal(run["layers.3.input"], run["layers.2"]) and "layers.2.mlp.up_proj.input" not in run
    assert torch.equal(run["layers.2.self_attn.scores"].softmax(-1), run["layers.2.self_attn.weights"])
    run.logits[-1, 5].backward()
    assert run["layers.2.mlp.input"].grad.any() and run["layers.2.self_attn.scores"].grad.any()


def test_scores_of_minus_infinity_knock_a_key_out_and_hidden_keys_stay_hidden(exact):
    mask = torch.ones(16, 16).tril().bool()
    mask[4:, 1] = False
    with exact.edit(
        {"**.scores": lambda x: x.nan_to_num(neginf=9).index_fill(-1, torch.tensor(1), -torch.inf)},
        positions=range(4, 16),
    ):
        found = exact.trace(IDS).logits
    assert relative_error(found, exact.model(torch.tensor([IDS]), attention_mask=mask[None, None])[0]) < 1e-5


@pytest.mark.parametrize("positions", [[-1], [0.5], "4", slice(-2, None)], ids=str)
def test_bad_positions(exact, positions):
    with pytest.raises(gemma3n.InvalidArgument, match="positions"), exact.edit({"layers.1": abs}, positions=positions):
        pass


# Patching

SOURCE, TARGET = [2, 30, 31, 32, 33, 34], [2, 30, 41, 42, 33, 44]


@pytest.mark.parametrize("pattern", ["layers.*", "layers.*.self_attn.heads", "layers.*.mlp.input", "norm"])
@pytest.mark.parametrize(
    "source", [SOURCE, [2, 30, 9, 8, 7, 6, 5, 4], [2, 30, 9, 8]], ids=["same", "longer", "shorter"]
)
def test_patching_all_streams_is_an_edit_at_that_position(exact, pattern, source):
    found = exact.patch(source, TARGET, 5, pattern=pattern, all_streams=True)
    expected = {6: [0, 1, 2, 3, 4, 5], 8: [0, 1, 4, 5, 6, 7], 4: [0, 1, None, None, 2, 3]}[len(source)]
    assert found.counterparts == expected and found.scores.shape == (len(found.paths), 1, 6)
    donors, axis = exact.trace(source, pattern), 1 if pattern == "layers.*" else 0
    for path, scores in zip(found.paths, found.scores[:, 0], strict=True):
        for token, place in enumerate(expected):
            edits = {} if place is None else {path: lambda _, part=donors[path].narrow(axis, place, 1): part}  # noqa: B008
            with exact.edit(edits, positions=token):
                assert scores[token] == pytest.approx(exact.score(TARGET, [5]), abs=1e-4)


def test_the_layers_below_a_patch_do_not_run_again(fresh):
    lm, rows = fresh(), dict.fromkeys(range(6), 0)
    for place, layer in enumerate(lm.model.layers):
        layer.mlp.register_forward_hook(lambda _, args, out, place=place: rows.update({place: rows[place] + len(out)}))
    lm.patch(SOURCE, TARGET, 5, pattern="layers.3")
    assert list(rows.values()) == [3] * 4 + [3 + 4 * 6] * 2


@pytest.mark.parametrize("pattern", ["layers.*", "layers.*.self_attn.heads"])
@pytest.mark.parametrize("all_streams", [False, True])
def test_the_gradients_estimate_nears_the_exact_effect_as_the_patch_shrinks(fresh, pattern, all_streams):
    lm, errors = fresh(), []
    lm.model.double()
    own = lm.model.embed_tokens(torch.tensor(TARGET[2:4])).detach()
    for size in (3e-2, 3e-3):
        source = gemma3n.Prompt(TARGET, [gemma3n.Span(2, own + size * own.flip(-1))])
        exact, estimate = (
            lm.patch(source, TARGET, 5, 6, pattern=pattern, method=m, all_streams=all_streams)
            for m in ("exact", "gradient")
        )
        errors.append(relative_error(estimate.effects, exact.effects))
    assert errors[1] < 0.02 and errors[1] < errors[0] / 4
    assert all(weight.grad is None for weight in lm.model.parameters())


def test_lists_of_pairs(exact, member):
    found = exact.patch([SOURCE, TARGET[:4]], [TARGET, SOURCE], [5, 6], against=7, method="gradient")
    assert (
        torch.equal(found[1].scores, exact.patch(TARGET[:4], SOURCE, 6, 7, method="gradient").scores)
        and found[0].plot()
    )
    assert member("rwkv").patch([SOURCE], [TARGET], 5)[0].effects[-1, 0, -1] == pytest.approx(1, abs=1e-3)
    for call, message in [
        (lambda: exact.patch([SOURCE] * 2, [TARGET], 5), "2 sources, but 1 targets"),
        (lambda: exact.patch(SOURCE, TARGET, 5, method="fast"), "exact"),
        (lambda: exact.patch(SOURCE, TARGET, lambda logits: logits[5].item(), method="gradient"), "return a tensor"),
    ]:
        with pytest.raises(gemma3n.InvalidArgument, match=message):
            call()


def test_an_edit_gets_its_tokens_in_the_order_of_its_positions(exact):
    plain = exact.trace(IDS, "layers.2")
    with exact.edit({"layers.2": lambda _: plain["layers.2"][:, [5, 2]]}, positions=iter([5, 2])):
        assert torch.equal(exact.trace(IDS).logits, plain.logits)
        with pytest.raises(gemma3n.InvalidArgument, match="move tokens"):
            exact.generate(IDS, context_shift=True)
