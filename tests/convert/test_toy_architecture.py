"""An architecture registered from outside the package does all that ours do. It has two key sizes and two windows."""

import json

import pytest
import torch
import torch.nn.functional as F
from checkpoints import random_ids, relative_error, save_tokenizer
from safetensors.torch import load_file, save_file
from toy.files import ToyFiles

import gemma3n
from gemma3n import convert_model
from gemma3n.api.cli import main
from gemma3n.convert import Architecture, NameMap, register
from gemma3n.convert.architectures import registry

HIDDEN, FFN, VOCABULARY, HEADS, KV_HEADS, HEAD_SIZE, FULL_KEY_SIZE, ROPE_BASE = 64, 96, 496, 4, 2, 16, 32, 100.0
WINDOWS = [4, 11, 0, 4, 11]
IDS = random_ids(30)
GREEDY = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}


def random_weights():
    shapes = {"model.embed_tokens": [VOCABULARY, HIDDEN], "model.norm": [HIDDEN], "lm_head": [VOCABULARY, HIDDEN]}
    for layer, window in enumerate(WINDOWS):
        key_size = HEAD_SIZE if window else FULL_KEY_SIZE
        own = {
            "shared_norm": [HIDDEN],
            "self_attn.q_proj": [HEADS * key_size, HIDDEN],
            "self_attn.k_proj": [KV_HEADS * key_size, HIDDEN],
            "self_attn.v_proj": [KV_HEADS * HEAD_SIZE, HIDDEN],
            "self_attn.o_proj": [HIDDEN, HEADS * HEAD_SIZE],
            "mlp.gate_proj": [FFN, HIDDEN],
            "mlp.up_proj": [FFN, HIDDEN],
            "mlp.down_proj": [HIDDEN, FFN],
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    generator = torch.Generator().manual_seed(0)
    noise = {f"{name}.weight": torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: x * x.shape[1] ** -0.5 if x.ndim == 2 else 1 + 0.2 * x for name, x in noise.items()}


WEIGHTS = random_weights()


def distances(count):
    """[query, key]: how far back the key is. A negative one is hidden."""
    return torch.arange(count)[:, None] - torch.arange(count)


def plain_logits(ids, distance=None, layers=None):
    """[tokens, vocab], with none of our code. RoPE is a complex phase for each pair of a query and a key."""
    distance = distances(len(ids)) if distance is None else distance
    x = WEIGHTS["model.embed_tokens.weight"][ids]
    for layer in layers or range(len(WINDOWS)):
        w = {name.split(".")[-2]: weight for name, weight in WEIGHTS.items() if f"layers.{layer}." in name}
        normed = F.rms_norm(x, [HIDDEN], w["shared_norm"], 1e-6)
        q = F.linear(normed, w["q_proj"]).unflatten(1, (HEADS, -1))
        k, v = (
            F.linear(normed, w[name]).unflatten(1, (KV_HEADS, -1)).repeat_interleave(HEADS // KV_HEADS, 1)
            for name in ("k_proj", "v_proj")
        )
        q, k = torch.complex(*q.chunk(2, -1)), torch.complex(*k.chunk(2, -1))
        phases = torch.exp(1j * distance[..., None] * ROPE_BASE ** -(torch.arange(q.shape[-1]) / q.shape[-1]))
        scores = torch.einsum("qhd,khd,qkd->hqk", q, k.conj(), phases).real * HEAD_SIZE**-0.5
        hidden = (distance < 0) | (distance >= (WINDOWS[layer] or torch.inf))
        attended = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v).flatten(1)
        gated = F.silu(F.linear(normed, w["gate_proj"])) * F.linear(normed, w["up_proj"])
        x = x + F.linear(attended, w["o_proj"]) + F.linear(gated, w["down_proj"])
    return F.linear(F.rms_norm(x, [HIDDEN], WEIGHTS["model.norm.weight"], 1e-6), WEIGHTS["lm_head.weight"])


def exactly(source, **options):
    return gemma3n.load(source, dtype=torch.float32, **options)


def one_by_one(context, ids, seq=0):
    return torch.cat([context.decode([token], seq) for token in ids])


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "_BY_NAME", dict(registry._BY_NAME))
    register(ToyFiles())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    settings = {
        "model_type": "toy",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": FFN,
        "num_hidden_layers": len(WINDOWS),
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "global_head_dim": FULL_KEY_SIZE,
        "windows": WINDOWS,
        "rope_theta": ROPE_BASE,
    }
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(WEIGHTS, folder / "model.safetensors")
    save_tokenizer(folder)
    return folder


@pytest.fixture
def toy(folder, registered):
    return exactly(folder)


def test_it_loads(toy, folder, capsys):
    kinds = {(spec.window, spec.key_size, spec.value_size) for spec in toy.model.config.attention_kinds.values()}
    assert kinds == {(4, 16, 16), (11, 16, 16), (None, 32, 16)}
    assert relative_error(toy.model(torch.tensor([IDS]))[0], plain_logits(IDS)) < 1e-5
    assert main(["inspect", str(folder)]) == 0 and "toy, " in capsys.readouterr().out


@pytest.mark.parametrize("keep_window", [True, False])
def test_logits_through_the_cache_past_both_windows(toy, kernel_set, keep_window):
    context = toy.context(keep_window=keep_window, micro_batch=5)
    logits = torch.cat([context.decode(IDS[:13], logits="all"), one_by_one(context, IDS[13:])])
    assert relative_error(logits, plain_logits(IDS)) < 1e-5


def test_it_generates(toy):
    prompts = [IDS[:3], IDS[:14]]
    for prompt, generation in zip(prompts, toy.generate(prompts, **GREEDY), strict=True):
        logits = plain_logits(prompt + generation.tokens)[len(prompt) - 1 : -1, : len(toy.tokenizer)]
        assert len(generation.tokens) == 16 and generation.tokens == logits.argmax(-1).tolist()


def test_it_forks(toy):
    context, other = toy.context(), random_ids(14, seed=1)
    context.decode(IDS[:15])
    context.cache.seq_cp(0, 1)
    assert relative_error(one_by_one(context, other, seq=1), plain_logits(IDS[:15] + other)[15:]) < 1e-5
    assert relative_error(one_by_one(context, IDS[15:]), plain_logits(IDS)[15:]) < 1e-5


def test_it_shifts(toy):
    context = toy.context()
    context.decode(IDS[:20])
    context.cache.seq_rm(0, 12, 18)
    context.cache.seq_add(0, 18, -1, -6)
    distance = distances(len(IDS))
    distance[20:, :12] -= 6
    distance[20:, 12:18] = -1
    assert relative_error(one_by_one(context, IDS[20:]), plain_logits(IDS, distance)[20:]) < 1e-5


def test_it_converts_to_gguf_and_back(toy, folder, tmp_path):
    gguf = convert_model(folder, tmp_path / "toy.gguf")
    assert gguf.tensors["blk.2.attn_k.weight"].shape == (64, 64) and "blk.0.attn_norm.weight" in gguf.tensors
    back = convert_model(gguf.path, tmp_path / "back").path
    torch.testing.assert_close(load_file(back / "model.safetensors"), WEIGHTS, rtol=0, atol=0)
    assert exactly(back).model.config == toy.model.config
    assert relative_error(exactly(gguf.path).context().decode(IDS, logits="all"), plain_logits(IDS)) < 1e-5


def test_it_quantizes(folder, tmp_path):
    result = convert_model(folder, tmp_path / "toy.gguf", type="q8_0")
    assert {tensor.type for tensor in result.tensors.values() if len(tensor.shape) == 2} == {"Q8_0"}
    assert 1e-4 < relative_error(one_by_one(gemma3n.load(result.path).context(), IDS), plain_logits(IDS)) < 0.1


def test_it_slices(folder):
    logits = exactly(folder, prune_layers=[0, 3]).context().decode(IDS, logits="all")
    assert relative_error(logits, plain_logits(IDS, layers=[1, 2, 4])) < 1e-5


@pytest.mark.parametrize("name", ["edited.gguf", "edited"])
def test_an_edited_model_saves(toy, tmp_path, name):
    with torch.no_grad():
        toy.model.lm_head.weight *= 2
    saved = exactly(toy.save(tmp_path / name).path)
    assert relative_error(saved.context().decode(IDS, logits="all"), 2 * plain_logits(IDS)) < 1e-5


@pytest.mark.parametrize("keep_window", [True, False])
def test_its_cache_saves_and_loads(toy, folder, tmp_path, keep_window):
    first, second = toy.context(keep_window=keep_window), exactly(folder).context()
    first.decode(IDS[:24])
    first.save(tmp_path / "cache")
    second.load(tmp_path / "cache")
    assert relative_error(one_by_one(second, IDS[24:]), plain_logits(IDS)[24:]) < 1e-5


def test_it_is_refused_by_name_until_it_is_registered(folder):
    del registry._BY_NAME["toy"]
    with pytest.raises(gemma3n.UnsupportedModel, match="architecture 'toy'; supported: gemma3n"):
        gemma3n.load(folder)


def test_mistakes_in_an_architecture_are_named(folder, tmp_path):
    class Impostor(ToyFiles):
        hf_model_types = ("llama",)

    class Nameless(ToyFiles):
        gguf_modules = Architecture.gguf_modules

    for wrong, message in [
        (ToyFiles, "an instance"),
        (Architecture(), "must set config_class"),
        (Impostor(), "already"),
    ]:
        with pytest.raises(gemma3n.InvalidArgument, match=message):
            register(wrong)
    register(Nameless())
    with pytest.raises(gemma3n.UnsupportedModel, match="gguf_modules lacks 'shared_norm'"):
        convert_model(folder, tmp_path / "toy.gguf")


def test_hf_spelling_gives_a_folder_other_tensor_names(folder, tmp_path):
    class Respelled(ToyFiles):
        hf_spelling = NameMap({"mlp": "feed_forward"})

    lm = gemma3n.load(folder)
    register(Respelled())
    lm.save(tmp_path / "respelled")
    weights = load_file(tmp_path / "respelled" / "model.safetensors")
    original = lm.model.layers[0].mlp.up_proj.weight
    assert torch.equal(weights["model.layers.0.feed_forward.up_proj.weight"], original)
    assert torch.equal(gemma3n.load(tmp_path / "respelled").model.layers[0].mlp.up_proj.weight, original)
