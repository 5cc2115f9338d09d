"""Tracing and editing, against transformers."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from adapters import IDS, logits_of
from checkpoints import reference, reference_logits, relative_error

import gemma3n
from gemma3n.errors import NotTraced

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


def their_outputs(model, modules):
    seen = {}
    with ExitStack() as hooks:
        for path, module in modules.items():
            hooks.enter_context(module.register_forward_hook(lambda _, __, out, path=path: seen.update({path: out})))
        logits_of(model)
    return seen


@pytest.mark.parametrize("name", ["gemma3n", "gemma3n-odd", "gemma3", "llama"])
def test_layers_match_the_hidden_states_of_transformers(folders, name):
    run = gemma3n.load(folders[name], dtype=torch.float32).trace(IDS, "layers.*", "norm")
    theirs = reference(name).model
    expected = their_outputs(reference(name), {path: theirs.get_submodule(path) for path in run})
    assert list(run) == [*(f"layers.{i}" for i in range(len(theirs.layers))), "norm"]
    errors = [relative_error(run[path], expected[path].squeeze(-3)) for path in run]
    with torch.no_grad():
        states = reference(name)(torch.tensor([IDS]), output_hidden_states=True).hidden_states
    errors += [relative_error(run[f"layers.{i}"], states[i + 1].squeeze(-3)) for i in range(len(theirs.layers) - 1)]
    print(f"{name}: largest relative error {max(errors):.1e}")
    assert max(errors) < 1e-4 and relative_error(run.logits, reference_logits(name, IDS)) < 1e-4


@pytest.mark.parametrize("index", [0, 5])
def test_the_inside_of_a_layer_matches_transformers(exact, index):
    model, seen = copy.deepcopy(reference("gemma3n")), {}
    model.set_attn_implementation("eager")
    layer = model.model.layers[index]

    def spy(method, name):
        original = getattr(layer.altup, method)
        setattr(layer.altup, method, lambda *a: [out := original(*a), seen.setdefault(name, []).append(out.clone())][0])

    spy("predict", "predictions")
    spy("correct", "corrections")
    spy("compute_router_modalities", "router")
    layer.register_forward_pre_hook(lambda _, args: seen.update(per_layer_input=args[2]))
    outputs = their_outputs(model, {path: layer.get_submodule(path) for path in ("laurel", "mlp.act_fn", "self_attn")})
    expected = {
        "altup.predictions": seen["predictions"][0][:, 0],
        "altup.corrections": seen["corrections"][0][:, 0],
        "altup.router": torch.cat(seen["router"]),
        "per_layer_input": seen["per_layer_input"][0],
        "laurel": outputs["laurel"][0],
        "mlp.act_fn": outputs["mlp.act_fn"][0],
        "self_attn.weights": outputs["self_attn"][1][0],
    }
    run = exact.trace(IDS, f"layers.{index}.**")
    for path, tensor in expected.items():
        assert relative_error(run[f"layers.{index}.{path}"], tensor) < 1e-4, path
    if index == 0:
        assert 0.02 < (run["layers.0.mlp.sparsity"] != 0).float().mean() < 0.1


@pytest.mark.parametrize("name", ["gemma3n", "gemma3", "llama"])
def test_every_path_has_its_tokens_and_passes_an_edit_unchanged(folders, name):
    lm, shapes = gemma3n.load(folders[name], dtype=torch.float32), set()
    run = lm.trace(IDS, "**")
    assert len(run) > 30 and all(len(IDS) in tensor.shape[:2] and tensor.shape[0] > 1 for tensor in run.values())
    assert torch.equal(run.stack("layers.[01].mlp"), torch.stack([run["layers.0.mlp"], run["layers.1.mlp"]]))
    with lm.edit({"**": lambda x: shapes.add(x.shape)}):
        assert torch.equal(logits_of(lm), run.logits)
    assert {run["layers.1"].shape, run["layers.1.mlp.up_proj"].shape} <= shapes


def test_the_lens_is_the_model_cut_short(exact, monkeypatch):
    monkeypatch.setattr("gemma3n.model.loss._LOGITS_AT_ONCE", 496 * 7)
    run, model = exact.trace(IDS), copy.deepcopy(reference("gemma3n"))
    lens = run.lens(top=3)
    for layer in (5, 3):
        del model.model.layers[layer + 1 :]
        expected = logits_of(model)
        assert relative_error(run.layer_logits(layer), expected) < 1e-4
        assert torch.equal(lens.ids[layer], expected.topk(3).indices)
        torch.testing.assert_close(lens.probabilities[layer], expected.softmax(-1).topk(3).values, atol=1e-4, rtol=0)


def test_tokens_label_the_trace(demo):
    run = demo.trace("Good morrow, 🦙", logits=False)
    assert run.tokens[0] == "<bos>" and "".join(run.tokens[1:]) == r"Good morrow, \xf0\x9f\xa6\x99"
    assert run["layers.5"].shape == (4, len(run.tokens), 128) and run.logits is None
    messages = [{"role": "user", "content": "Hi"}]
    assert demo.trace(messages).ids == demo.encode_chat(messages)


def test_a_trace_ignores_another_threads_work(fresh):
    lm, done = fresh(), []
    expected = lm.trace(IDS)["layers.0"]

    def generate_meanwhile(*_):
        if not done:
            done.append(1)
            with ThreadPoolExecutor() as pool:
                pool.submit(lm.generate, IDS, **GREEDY).result()

    with lm.model.layers[1].register_forward_hook(generate_meanwhile):
        assert torch.equal(lm.trace(IDS)["layers.0"], expected) and done


def test_mistakes_name_their_neighbours(exact):
    for pattern, hint in [
        ("layers.*.laurl", r"layers.\*.laurel"),
        ("layers.9", "layers.0"),
        ("router", "altup.router"),
    ]:
        with pytest.raises(gemma3n.InvalidArgument, match=f"matches no module. Nearby: [^,]*{hint}"):
            exact.trace(IDS, "norm", pattern)
    run = exact.trace(IDS, ["layers.*.laurel"])
    with pytest.raises(NotTraced, match=r"Nearby: layers\.2\.laurel"):
        run["layers.2"]
    with pytest.raises(NotTraced, match=r"layers\.\*"):
        run.lens()
    assert run.get("norm") is None and "norm" not in run
    with pytest.raises(gemma3n.InvalidArgument, match="empty"):
        exact.trace([])
    with pytest.raises(gemma3n.PromptTooLong):
        exact.trace([7] * (exact.model.config.context_length + 1))
    assert not any(module._forward_hooks for module in exact.model.modules())


def test_an_edit_holds_in_generation_and_only_within_its_block(fresh):
    lm, model = fresh(), copy.deepcopy(reference("gemma3n"))
    for layer in model.model.layers:
        layer.laurel.register_forward_hook(lambda _, __, out: out * 0.25)
    expected = list(IDS)
    for _ in range(8):
        expected.append(int(logits_of(model, expected)[-1, :480].argmax()))
    before = lm.generate(IDS, **GREEDY)
    with lm.edit({"layers.*.laurel": lambda x: x * 0.25}):
        assert relative_error(lm.trace(IDS).logits, logits_of(model)) < 1e-4
        inside = [lm.generate(IDS, **GREEDY) for _ in range(2)]
    after = lm.generate(IDS, **GREEDY)
    assert inside[0].tokens == inside[1].tokens == expected[len(IDS) :] != before.tokens
    assert inside[1].reused_tokens == after.reused_tokens == 0 and after.logprobs == before.logprobs
    assert lm.generate(IDS, **GREEDY).reused_tokens == len(IDS) - 1


def test_a_stream_that_crosses_a_block_leaves_nothing_behind(fresh):
    lm = fresh()
    stream = lm.stream(IDS, **GREEDY)
    tokens = [next(stream).token]
    with lm.edit({"layers.0": torch.neg}):
        tokens += [next(stream).token for _ in range(3)]
    tokens += [piece.token for piece in stream][:-1]
    assert lm.generate(IDS + tokens, **GREEDY).logprobs == fresh().generate(IDS + tokens, **GREEDY).logprobs


def test_patching_a_layer_from_another_run(exact):
    source = exact.trace(IDS[::-1], "layers.5")
    with exact.edit({"layers.5": lambda _: source["layers.5"]}):
        assert torch.equal(logits_of(exact), source.logits)


def test_an_edit_may_work_in_place_or_broadcast_and_sees_each_row_of_a_batch(exact):
    def silence(streams):
        streams[2] = 0

    batch, mask = torch.tensor([IDS[:4], IDS[4:8], IDS[8:12], IDS[12:16]]), torch.tensor([1.0, 1, 0, 1])[:, None, None]
    with torch.no_grad(), exact.edit({"layers.1": silence, "layers.2.mlp": lambda _: torch.ones(64)}):
        together = exact.model(batch)
    with exact.edit({"layers.1": lambda x: x * mask, "layers.2.mlp": torch.ones_like}):
        assert relative_error(together[2], logits_of(exact, IDS[8:12])) < 1e-5
    assert relative_error(together[2], logits_of(exact, IDS[8:12])) > 0.05


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"layers.0": lambda x: x[:, :2]}, r"layers.0 was given \[4, 20, 64\] and returned \[4, 2, 64\]"),
        ({"layers.0": lambda x: (x,)}, "returned tuple"),
        ({"layers.0": 0}, "map patterns to functions"),
        ({"layers.0": torch.neg, "layers.0.mpl": torch.neg}, "Nearby: layers.0.mlp"),
    ],
)
def test_a_bad_edit_is_named_and_leaves_no_trace(fresh, edits, message):
    lm = fresh()
    with pytest.raises(gemma3n.InvalidArgument, match=message), lm.edit(edits):
        lm.generate(IDS, **GREEDY)
    assert lm.generate(IDS, **GREEDY).logprobs == fresh().generate(IDS, **GREEDY).logprobs
