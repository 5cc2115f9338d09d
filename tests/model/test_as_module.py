"""What PyTorch's users expect of any module: transforms, states, copies, and parts to build with."""

import copy
import io
import math
from dataclasses import replace

import pytest
import torch
from checkpoints import gguf_contents, random_ids, relative_error, write_gguf

import gemma3n
from gemma3n.model import AltUp, AltUpConfig, Gemma3n, Gemma3nConfig, Laurel, LaurelConfig

IDS = torch.tensor([random_ids(12, 1), random_ids(12, 2)])
MASK = torch.tensor([[1] * 12, [0] * 3 + [1] * 9])
SMALL = Gemma3nConfig(
    vocab_size=1024,
    hidden_size=64,
    ffn_widths=[128] * 3,
    heads=2,
    kv_heads=1,
    head_dim=32,
    context_length=256,
    sliding=[True, False, True],
    window=16,
    laurel_rank=8,
    per_layer_size=16,
    per_layer_vocab_size=1024,
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        kind: write_gguf(folder / f"{kind}.gguf", *gguf_contents("gemma3n"), kind) for kind in ("F32", "Q4_0", "Q8_0")
    }


@pytest.fixture(params=["F32", "Q4_0"])
def model(request, files):
    return gemma3n.load(files[request.param], dtype=torch.float32).model


def test_vmap_and_func(model):
    expected = model(IDS, attention_mask=MASK)
    mapped = torch.vmap(lambda ids, mask: model(ids[None], attention_mask=mask[None])[0])(IDS, MASK)
    assert relative_error(mapped, expected) < 1e-4

    name = "layers.1.input_layernorm.weight"
    weight = model.get_parameter(name)

    def score(weight, ids):
        return torch.func.functional_call(model, {name: weight}, (ids[None],))[0, -1].logsumexp(-1)

    by_autograd = torch.stack([torch.autograd.grad(score(weight, ids), weight)[0] for ids in IDS])
    assert relative_error(torch.vmap(torch.func.grad(score), (None, 0))(weight, IDS), by_autograd) < 1e-4
    slope = torch.func.jvp(lambda w: score(w, IDS[0]), (weight,), (torch.ones_like(weight),))[1]
    assert slope.item() == pytest.approx(by_autograd[0].sum().item(), abs=1e-4)
    losses = torch.vmap(lambda ids: model.loss(ids[None]))(IDS)
    assert losses.mean().item() == pytest.approx(model.loss(IDS).item(), rel=1e-5)


@pytest.mark.slow
def test_export_takes_any_length(model):
    tokens = torch.export.Dim("tokens", min=2, max=128)
    shapes = {"ids": {1: tokens}, "attention_mask": {1: tokens}}
    program = torch.export.export(model, (IDS,), {"attention_mask": MASK}, dynamic_shapes=shapes).module()
    ids, mask = IDS.repeat(1, 2), MASK.repeat(1, 2)
    assert relative_error(program(ids, attention_mask=mask), model(ids, attention_mask=mask)) < 1e-4


@pytest.mark.slow
def test_one_graph_is_compiled_for_the_logits_and_for_the_loss(model):
    torch.compiler.reset()
    logits = torch.compile(model, fullgraph=True, backend="eager")(IDS, attention_mask=MASK)
    assert relative_error(logits, model(IDS, attention_mask=MASK)) < 1e-4
    losses = (model.loss, torch.compile(model.loss, fullgraph=True, backend="aot_eager"))
    eager, compiled = (torch.autograd.grad(loss(IDS), model.layers[0].altup.router_norm.weight)[0] for loss in losses)
    assert relative_error(compiled, eager) < 1e-4


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("source", "target"), [("Q4_0", "F32"), ("F32", "Q4_0"), ("Q4_0", "Q8_0"), ("Q4_0", "Q4_0")])
@torch.no_grad()
def test_a_state_loads_into_a_model_of_any_packing(files, source, target, assign):
    giver, taker = gemma3n.load(files[source]), gemma3n.load(files[target])
    for weight in taker.model.state_dict().values():
        weight.zero_()
    taker.generate([5, 6], max_tokens=4)
    torch.save(giver.model.state_dict(), stored := io.BytesIO())
    taker.model.load_state_dict(torch.load(io.BytesIO(stored.getvalue())), assign=assign)
    assert torch.equal(taker.model(IDS), giver.model(IDS))
    assert taker.model.lm_head.weight is taker.model.embed_tokens.weight
    assert len({tuple(lm.generate([5, 6], max_tokens=6, seed=0).tokens) for lm in (giver, taker)}) == 1


@torch.no_grad()
def test_a_state_without_metadata_loads_unless_its_packing_is_in_doubt(files):
    four, eight = (gemma3n.load(files[kind]).model for kind in ("Q4_0", "Q8_0"))
    new = Gemma3n(four.config).eval()
    with pytest.raises(gemma3n.InvalidArgument, match=r"embed_tokens\.weight is packed as Q4_0 or IQ4_NL"):
        new.load_state_dict(dict(four.state_dict()))
    new.load_state_dict(dict(eight.state_dict()))
    assert torch.equal(new(IDS), eight(IDS))
    four.load_state_dict(dict(four.state_dict()))
    with pytest.raises(RuntimeError, match=r"size mismatch for embed_tokens\.weight"):
        Gemma3n(replace(four.config, vocab_size=500)).load_state_dict(four.state_dict())


@torch.no_grad()
def test_copies_and_conversions_leave_weights_packed_and_tied(files):
    model = gemma3n.load(files["Q4_0"], dtype=torch.float32).model
    expected = model(IDS)
    for dtype, tolerance in ((torch.float32, 1e-9), (torch.float64, 1e-4), (torch.bfloat16, 0.1)):
        twin = copy.deepcopy(model).to(dtype)
        assert twin.norm.weight.dtype == dtype and relative_error(twin(IDS).float(), expected) < tolerance
        twin.layers[0].mlp.up_proj.weight.zero_()
        for each in (twin, copy.deepcopy(twin).to("meta")):
            assert each.lm_head.weight is each.embed_tokens.weight and each.lm_head.weight.dtype == torch.uint8
    assert torch.equal(model(IDS), expected)


def test_a_new_model_starts_near_chance_and_every_weight_learns():
    torch.manual_seed(0)
    model, ids = Gemma3n(SMALL), torch.randint(1024, (4, 40))
    with model.layers[1].self_attn.register_attention_hook("weights", (weights := []).append):
        loss = model.loss(ids)
    loss.backward()
    assert abs(loss.item() - math.log(1024)) < 0.3 and weights[0][..., -1, :].max() < 0.5
    assert all(0 < weight.grad.norm() < 10 for weight in model.parameters())


@pytest.mark.filterwarnings("ignore:.* run this model correctly")
@pytest.mark.parametrize("name", ["mine.gguf", "mine"])
def test_a_built_model_generates_traces_saves_and_loads(demo, tmp_path, name):
    torch.manual_seed(0)
    model, ids = Gemma3n(SMALL), torch.tensor([demo.tokenizer.encode("To be, or not to be")])
    mine = gemma3n.from_model(model, tokenizer=demo.tokenizer, chat_template="gemma")
    mine.generate("To be", max_tokens=4)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(25):
        model.loss(ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert mine.generate("To be", max_tokens=ids.shape[1] - 3, temperature=0).text == ", or not to be"
    loaded = gemma3n.load(mine.save(tmp_path / name).path, dtype=torch.float32)
    assert relative_error(loaded.trace("To be").logits, mine.trace("To be").logits) < 1e-6
    messages = [{"role": "user", "content": "Well?"}]
    assert loaded.encode_chat(messages) == demo.encode_chat(messages)


def test_from_model_names_what_does_not_fit(demo):
    for model, tokenizer, problem in [
        (torch.nn.Linear(2, 2), None, "^model must"),
        (demo.model, "demo", "^tokenizer must"),
        (Gemma3n(replace(SMALL, vocab_size=100)), demo.tokenizer, "1024 tokens.* 100"),
    ]:
        with pytest.raises(gemma3n.InvalidArgument, match=problem):
            gemma3n.from_model(model, tokenizer)


def test_the_blocks_start_close_to_a_plain_residual_stream():
    torch.manual_seed(0)
    altup, laurel, streams = AltUp(AltUpConfig(32, streams=3)), Laurel(LaurelConfig(32, 4)), torch.randn(3, 2, 5, 32)
    predictions = altup.predict(streams)
    update = torch.randn(2, 5, 32)
    assert relative_error(altup.correct(predictions, predictions[0] + update), streams + update) < 0.05
    assert 0 < (laurel(update) - update).norm() < 0.15 * update.norm()
    with pytest.raises(gemma3n.InvalidArgument, match="active_stream"):
        AltUpConfig(32, streams=2, active_stream=2)
