"""The modules against transformers."""

import copy
import dataclasses
import shutil

import pytest
import torch
from checkpoints import (
    PIECES,
    SHAPES,
    W,
    edit_json,
    gguf_contents,
    random_ids,
    randomised,
    reference,
    reference_logits,
    relative_error,
    unused_kv,
    write_gguf,
)
from safetensors.torch import load_file, save_file
from torch import nn

import gemma3n
from gemma3n.model import Gemma3n

TOLERANCE = 1e-4
IDS = random_ids(3 * W + 1)


def chunked(lm, ids, size, **options):
    context = lm.context(**options)
    return torch.cat([context.decode(ids[i : i + size], logits="all") for i in range(0, len(ids), size)])


@pytest.mark.parametrize("source", ["folder", "gguf"])
@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.slow) if "deep" in n else n for n in SHAPES])
def test_logits_match_transformers(name, source, folders, tmp_path, kernel_set):
    assert all(weight.count_nonzero() == weight.numel() for weight in reference(name).parameters())
    path = folders[name] if source == "folder" else write_gguf(tmp_path / "m.gguf", *gguf_contents(name))
    lm = gemma3n.load(path, dtype=torch.float32)
    expected = reference_logits(name, IDS)
    with torch.no_grad():
        assert relative_error(lm.model(torch.tensor([IDS]))[0], expected) < TOLERANCE
    for size in (1, 3, W + 1):
        assert relative_error(chunked(lm, IDS, size), expected) < TOLERANCE
    assert relative_error(lm.context().decode(IDS), expected[-1:]) < TOLERANCE


@pytest.mark.parametrize("keep_window", [True, False])
@pytest.mark.parametrize("length", [1, W - 1, W, W + 1, 3 * W + 1])
def test_any_chunking_gives_the_same_logits(exact, length, keep_window):
    expected = reference_logits("gemma3n", IDS[:length])
    for size in (1, 3, W, W + 1, length):
        assert relative_error(chunked(exact, IDS[:length], size, keep_window=keep_window), expected) < TOLERANCE


def test_module_names_are_hugging_faces(exact):
    theirs = {name.removeprefix("model.") for name in reference("gemma3n").state_dict()}
    assert set(exact.model.state_dict()) == theirs


def test_hooks_see_what_they_see_in_transformers(fresh):
    paths = [
        "laurel",
        "mlp.up_proj",
        "mlp",
        "post_attention_layernorm",
        "altup.prediction_coefs",
        "per_layer_projection",
    ]
    paths = ["layers.1", *(f"layers.1.{path}" for path in paths)]

    def outputs(model, run):
        seen = {}
        hooks = [
            model.get_submodule(path).register_forward_hook(
                lambda _, __, out, path=path: seen.update({path: out.clone()})
            )
            for path in paths
        ]
        run()
        for hook in hooks:
            hook.remove()
        return seen

    lm = fresh()
    ours = outputs(lm.model, lambda: lm.context().decode(IDS))
    theirs = outputs(reference("gemma3n").model, lambda: reference_logits("gemma3n", IDS))
    for path in paths:
        assert relative_error(ours[path], theirs[path]) < TOLERANCE, path


def test_gradients_match_transformers(fresh):
    ours, theirs, ids = fresh().model, copy.deepcopy(reference("gemma3n")), torch.tensor([IDS])
    ours(ids).square().mean().backward()
    theirs(ids, use_cache=False).logits.square().mean().backward()
    for name, weight in theirs.model.named_parameters():
        assert relative_error(ours.get_parameter(name).grad, weight.grad) < 1e-3, name


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a, self.b = (
            nn.Parameter(torch.randn(shape) / 10) for shape in [(base.in_features, 2), (2, base.out_features)]
        )

    def forward(self, x):
        return self.base(x) + x @ self.a @ self.b


def test_gradient_checkpointing_changes_no_gradient(fresh):
    model = fresh().model.requires_grad_(False)
    torch.manual_seed(0)
    for layer in model.layers:
        layer.mlp.up_proj = Lora(layer.mlp.up_proj)
        for name in ("q_proj", "k_proj", "v_proj"):
            if hasattr(layer.self_attn, name):
                setattr(layer.self_attn, name, Lora(getattr(layer.self_attn, name)))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    calls = []
    model.layers[2].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    plain = torch.autograd.grad(model(torch.tensor([IDS])).square().mean(), trained)
    model.gradient_checkpointing = True
    recomputed = torch.autograd.grad(model(torch.tensor([IDS])).square().mean(), trained)
    assert len(calls) == 3
    for a, b in zip(plain, recomputed, strict=True):
        assert a.abs().max() > 0 and relative_error(b, a) < 1e-5


def test_gradients_flow_through_packed_weights(tmp_path):
    model = gemma3n.load(write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"), "Q8_0"), dtype=torch.float32).model
    dense = copy.deepcopy(model)
    for module in dense.modules():
        if getattr(module, "packing", None):
            module.set_weight(module.dequantize())
    x = torch.randn(1, 5, 64, requires_grad=True)
    packed, expected = (torch.autograd.grad(m(embeddings=x).square().mean(), x)[0] for m in (model, dense))
    assert relative_error(packed, expected) < TOLERANCE


def test_nan_in_unused_kv_weights_changes_nothing(folders, tmp_path):
    folder = shutil.copytree(folders["gemma3n"], tmp_path / "m")
    save_file(
        load_file(folders["gemma3n"] / "model.safetensors") | unused_kv("gemma3n", torch.nan),
        folder / "model.safetensors",
    )
    lm, expected = gemma3n.load(folder, dtype=torch.float32), reference_logits("gemma3n", IDS)
    for training in (False, True):
        lm.model.train(training)
        assert relative_error(lm.model(torch.tensor([IDS]))[0], expected) < TOLERANCE
        assert relative_error(chunked(lm, IDS, 3), expected) < TOLERANCE


@pytest.mark.parametrize("lengths", [(4, 4, 4, 4), (1, W + 1, 3, 3 * W)])
def test_each_row_of_a_batch_equals_its_solo_run(exact, lengths, kernel_set):
    rows = [random_ids(length, seed) for seed, length in enumerate(lengths)]
    with torch.no_grad():
        padded = exact.model(torch.tensor([row + [0] * (max(lengths) - len(row)) for row in rows]))
    seqs = [seq for seq, row in enumerate(rows) for _ in row]
    flat = exact.context().decode(gemma3n.Batch([t for row in rows for t in row], seqs), logits="all").split(lengths)
    for row, dense, paged in zip(rows, padded, flat, strict=True):
        expected = reference_logits("gemma3n", row)
        assert relative_error(dense[: len(row)], expected) < TOLERANCE
        assert relative_error(paged, expected) < TOLERANCE


@pytest.mark.parametrize("residual", [400, 90_000])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.bfloat16, 0.1), (None, 0.02)])
def test_large_residuals_survive_narrow_dtypes(fresh, residual, dtype, tolerance, kernel_set):
    x = torch.randn(W, 64, generator=torch.Generator().manual_seed(0)) * residual
    narrow, wide = (fresh(dtype=d).context().decode(gemma3n.Batch(embeddings=x)) for d in (dtype, torch.float32))
    assert relative_error(narrow, wide) < tolerance


def test_ids_at_the_edges_of_both_tables(exact):
    vocab = SHAPES["gemma3n"]["vocab_size"]
    edges = [PIECES - 1, PIECES, vocab - 1, 0]
    context = exact.context()
    assert relative_error(context.decode(edges, logits="all"), reference_logits("gemma3n", edges)) < TOLERANCE
    for bad in (vocab, -1):
        with pytest.raises(gemma3n.InvalidBatch, match=f"token id {bad} "):
            context.decode([7, bad])
        with pytest.raises(gemma3n.InvalidArgument, match=f"token id {bad} "):
            exact.model(torch.tensor([[7, bad]]))
    assert context.cache.usage().full.cells == len(edges)


@torch.no_grad()
def test_embeddings_use_per_layer_row_zero_unless_ids_come_with_them(exact):
    theirs, ids = reference("gemma3n"), torch.tensor([IDS])
    x = exact.model.embed_tokens(ids)
    assert relative_error(exact.model(ids, embeddings=x)[0], reference_logits("gemma3n", IDS)) < TOLERANCE
    expected = theirs(
        inputs_embeds=x, per_layer_inputs=theirs.model.get_per_layer_inputs(ids * 0), use_cache=False
    ).logits
    assert relative_error(exact.model(embeddings=x), expected) < TOLERANCE
    paged = exact.context().decode(gemma3n.Batch(embeddings=x[0]), logits="all")
    assert relative_error(paged, expected[0]) < TOLERANCE


def test_prefill_skips_the_sharing_layers_for_tokens_without_logits(fresh):
    lm, rows = fresh(), []
    for layer in lm.model.layers:
        layer.mlp.register_forward_hook(lambda _, __, out: rows.append(out.shape[1]))
    lm.context().decode(IDS)
    assert rows == [len(IDS)] * 3 + [1] * 3
    with torch.no_grad():
        kept = lm.model(torch.tensor([IDS]), keep=torch.tensor([2, 20]))[0]
    assert relative_error(kept, reference_logits("gemma3n", IDS)[[2, 20]]) < TOLERANCE


@pytest.mark.parametrize("changes", [{"altup_num_inputs": 1}, {"altup_correct_scale": False}])
def test_options_that_only_a_folder_can_state(tmp_path, changes):
    theirs = randomised(SHAPES["gemma3n"] | changes)
    theirs.save_pretrained(tmp_path)
    ids = torch.tensor([IDS])
    assert relative_error(gemma3n.load(tmp_path).model(ids), theirs(ids, use_cache=False).logits) < TOLERANCE


def test_the_model_keeps_every_tensor_on_its_device(tmp_path):
    model = gemma3n.load(write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"), "Q4_0")).model.to("meta")
    logits = model(torch.zeros(2, 5, dtype=torch.long, device="meta"))
    assert logits.is_meta and logits.shape == (2, 5, 496)


def test_an_impossible_config_is_named(exact, folders, tmp_path):
    with pytest.raises(gemma3n.InvalidArgument, match="no earlier layer of its kind"):
        Gemma3n(dataclasses.replace(exact.model.config, shared_kv_layers=5))
    folder = shutil.copytree(folders["gemma3n"], tmp_path / "m")
    edit_json(folder / "config.json", num_key_value_heads=3)
    with pytest.raises(gemma3n.BadCheckpoint, match="4 heads cannot share 3 KV heads"):
        gemma3n.load(folder)
