"""The whole product on a real CUDA or Apple GPU. It builds its own weights, and needs no network."""

import threading

import numpy as np
import pytest
import torch
from checkpoints import W, gguf_contents, random_ids, reference_logits, relative_error, write_gguf
from multimodal import asking, audio, image, logits, picture, save_multimodal, sound, tower_tensors

import gemma3n
from gemma3n.api.cli import main

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings(r"error:the \w+ kernel", "error:a CUDA graph")]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
IDS = random_ids(3 * W + 1)


@pytest.fixture(params=["cuda", "mps"])
def device(request):
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"needs a {request.param} device")
    return request.param


def test_the_doctor_finds_nothing(device):
    assert main(["doctor", "--device", device, "--dtype", "float32", "--quick"]) == 0


def test_the_gpu_is_the_default(device, monkeypatch):
    monkeypatch.delenv("GEMMA3N_DEVICE")
    lm = gemma3n.load("demo")
    assert (
        lm.device.type in (device, "cpu" if device == "mps" else device)
        and lm.model.embed_tokens_per_layer.weight.is_cpu
    )
    assert len(lm.generate("ROMEO:", max_tokens=20, ignore_eos=True).tokens) == 20


@pytest.mark.parametrize("name", ["gemma3n", "gemma3n-odd", "gemma3", "llama3"])
def test_float32_matches_transformers_in_any_chunks(device, folders, name):
    lm, expected = gemma3n.load(folders[name], device, torch.float32), reference_logits(name, IDS)
    assert relative_error(lm.model(torch.tensor([IDS]))[0].cpu(), expected) < 2e-4
    assert relative_error(lm.context(micro_batch=8).decode(IDS).cpu(), expected[-1:]) < 2e-4  # steps without logits
    for size in (1, 3, W + 1):
        context = lm.context()
        found = torch.cat([context.decode(IDS[i : i + size], logits="all") for i in range(0, len(IDS), size)])
        assert relative_error(found.cpu(), expected) < 2e-4


@pytest.mark.parametrize("options", [{"unpack": False}, {"unpack": True}, {"table_on_device": True}], ids=str)
def test_every_placement_of_packed_weights_matches_the_cpu(device, tmp_path, options):
    path = write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"), "Q4_0")
    on_gpu, on_cpu = (gemma3n.load(path, where, torch.float32, **options) for where in (device, "cpu"))
    assert on_gpu.model.embed_tokens_per_layer.weight.is_cpu != ("table_on_device" in options)
    sampling = {"max_tokens": 12, "seed": 1, "n": 3, "repetition_penalty": 1.1, "top_logprobs": 2, "ignore_eos": True}
    for found, expected in zip(on_gpu.generate(IDS, **sampling), on_cpu.generate(IDS, **sampling), strict=True):
        assert found.tokens == expected.tokens and found.logprobs == pytest.approx(expected.logprobs, abs=2e-3)
    assert relative_error(on_gpu.embed(IDS), on_cpu.embed(IDS)) < 2e-4


def test_cache_edits_and_saved_state(device, fresh, tmp_path):
    logits = []
    for where in (device, "cpu"):
        context = fresh(device=where).context()
        context.decode(IDS)
        context.cache.seq_cp(0, 1)
        context.cache.seq_rm(1, 2, 5)
        context.cache.seq_add(1, 5, -1, -3)
        context.cache.defrag()
        context.save(tmp_path / where)
        context.load(tmp_path / device)
        logits.append(context.decode(gemma3n.Batch([7, 8], [0, 1])).cpu())
    assert relative_error(*logits) < 2e-4


def test_gradients_pass_through_packed_weights(device, tmp_path):
    path, gradients = write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"), "Q4_0"), []
    for where in (device, "cpu"):
        model = gemma3n.load(path, where, torch.float32, unpack=False).model
        model(torch.tensor([IDS])).logsumexp(-1).sum().backward()
        gradients.append(model.layers[0].input_layernorm.weight.grad.cpu())
    assert relative_error(*gradients) < 1e-3


def test_float16_does_not_overflow(device, fresh):
    embeddings = torch.randn(70, 64, generator=torch.Generator().manual_seed(0)) * 1e5
    found, expected = (
        lm.context().decode(gemma3n.Batch(embeddings=embeddings)).cpu()
        for lm in (fresh(device=device, dtype=torch.float16), fresh())
    )
    assert relative_error(found, expected) < 0.05


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float16, 0.1)])
def test_the_towers_run_there_and_do_not_overflow(device, tmp_path, dtype, tolerance):
    name = "model.vision_tower.timm_model.msfa.ffn.pw_proj.conv.weight"  # in Google's weights, it reaches 98
    folder = save_multimodal(tmp_path, {name: tower_tensors()[name] * 400})
    lm, messages = gemma3n.load(folder, device, dtype), asking(image(picture()), audio((sound(), 16_000)))
    found, expected = (
        each.runtime.reader.chat(messages).spans for each in (lm, gemma3n.load(folder, "cpu", torch.float32))
    )
    assert all(relative_error(a.embeddings, b.embeddings) < tolerance for a, b in zip(found, expected, strict=True))
    assert all(weight.device == lm.device for kind in ("image", "audio") for weight in lm.tower(kind).parameters())
    assert logits(lm, messages).isfinite().all()


@needs_cuda
def test_graphs_match_eager_steps_while_the_pools_grow(fresh, replays, monkeypatch):
    lm, random = fresh(device="cuda"), np.random.default_rng(0)
    replayed = lm.context(keep_window=False)
    monkeypatch.setenv("GEMMA3N_REPLAY", "0")
    eager, held = lm.context(keep_window=False), []
    for step in range(80):  # nothing waits between steps, so the host runs ahead of the copies
        count = int(random.choice([1, 2, 3, 5, 7, 8, 33, 64]))
        batch = gemma3n.Batch(random_ids(count, step), random.integers(0, 5, count))
        held.append((replayed.decode(batch), eager.decode(batch)))
    assert max(relative_error(*pair) for pair in held) < 2e-4 and len(replays) > 40


@needs_cuda
def test_hooks_and_new_weights_reach_the_next_step(fresh, replays):
    models = fresh(device="cuda"), fresh()

    def assert_alike():
        found, expected = (lm.generate(IDS, max_tokens=6, temperature=0, ignore_eos=True) for lm in models)
        assert found.logprobs == pytest.approx(expected.logprobs, abs=2e-3)
        return len(replays)

    before = assert_alike()
    hooks = [lm.model.layers[0].laurel.register_forward_hook(lambda _, __, out: out * 2) for lm in models]
    assert 0 < before == assert_alike()
    for lm, hook in zip(models, hooks, strict=True):
        hook.remove()
        lm.model.layers[1].mlp.up_proj.set_weight(torch.full((96, 64), 0.1, device=lm.device))
    assert assert_alike() > before


@needs_cuda
def test_a_decoded_token_synchronises_once():
    stream = gemma3n.load("demo", "cuda").stream("ROMEO:", max_tokens=30, ignore_eos=True)
    for _ in range(10):
        next(stream)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="called a synchronizing") as caught:
            for _ in range(10):
                next(stream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 10


@needs_cuda
def test_threads_share_one_model(fresh):
    lm, prompts, found = fresh(device="cuda"), [random_ids(9 + seed, seed) for seed in range(6)], {}
    options = {"max_tokens": 10, "temperature": 0}
    threads = [
        threading.Thread(target=lambda i=i: found.update({i: lm.generate(prompts[i], **options)})) for i in range(6)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert [found[i].tokens for i in range(6)] == [each.tokens for each in fresh().generate(prompts, **options)]


@needs_cuda
def test_running_out_of_memory_is_explained_and_survived(fresh):
    lm = fresh(device="cuda")
    context = lm.context()
    hook = lm.model.norm.register_forward_hook(lambda _, __, out: out.new_empty(1 << 40))
    with hook, pytest.raises(gemma3n.OutOfMemory, match=r"needs another 4096.00 GiB, but .* is free\. Lower"):
        context.decode(IDS)
    assert relative_error(context.decode(IDS).cpu(), reference_logits("gemma3n", IDS)[-1:]) < 2e-4
