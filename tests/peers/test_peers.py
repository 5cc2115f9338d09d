"""Trained models and llama.cpp. Run with: pytest -m "download or llama_cpp" """

import ctypes
import re
from dataclasses import replace
from runpy import run_path

import pytest
import tokenizers
import torch
import transformers
from checkpoints import random_ids
from places import ROOT
from trained import PROSE, SMOLLM, TEXTS, divergence, llama_cpp_logits

import gemma3n
from gemma3n.api import measure
from gemma3n.api.cli import main
from gemma3n.kernels.cpu import native


@pytest.mark.download
def test_smollm2_from_the_hub():
    lm, theirs = gemma3n.load(SMOLLM), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    # transformers' GPT2Tokenizer ignores the file's rule for digits, which changes runs of spaces before a number.
    by_the_file = tokenizers.Tokenizer.from_pretrained(SMOLLM)
    for text in TEXTS:
        assert lm.tokenizer.encode(text) == by_the_file.encode(text).ids
        assert lm.tokenizer.decode(lm.tokenizer.encode(text)) == theirs.decode(theirs.encode(text))
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    ids = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert lm.encode_chat(messages) == ids
    reply = lm.chat(messages, temperature=0)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    assert reply.tokens == model.generate(torch.tensor([ids]), max_new_tokens=50)[0, len(ids) : -1].tolist()
    assert "Paris" in reply.text and reply.finish_reason == "stop"


@pytest.mark.download
def test_gemma3_knows_its_facts(gemma3):
    text = gemma3n.load(gemma3).generate("Monday, Tuesday, Wednesday,", max_tokens=8, temperature=0).text
    assert text.startswith(" Thursday")


@pytest.mark.download
@pytest.mark.parametrize("name", ["gemma3", "smollm2"])
def test_default_perplexity_is_within_2_percent_of_float32(request, name):
    source = request.getfixturevalue("gemma3") if name == "gemma3" else SMOLLM
    models = [gemma3n.load(source, dtype=dtype) for dtype in (None, torch.float32)]
    (fast, count), (exact, _) = (measure.perplexity(lm, measure.chunks(lm, PROSE, 768)[:2]) for lm in models)
    print(f"{name}: perplexity {fast:.3f} by default, {exact:.3f} in float32, over {count} tokens")
    assert exact < 60 and abs(fast / exact - 1) < 0.02


@pytest.mark.download
@pytest.mark.llama_cpp
@pytest.mark.parametrize(("mix", "packing"), [("Q3_K_S", "Q3_K"), ("IQ4_NL", "IQ4_NL")])
@pytest.mark.parametrize("name", ["gemma3", "smollm2"])
def test_small_quantizations_of_trained_models(request, tmp_path, capsys, name, mix, packing):
    import llama_cpp

    source = request.getfixturevalue("gemma3") if name == "gemma3" else SMOLLM
    dense, path = gemma3n.convert_model(source, tmp_path / "dense.gguf", type="f16").path, tmp_path / "small.gguf"
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")
    assert llama_cpp.llama_model_quantize(bytes(dense), bytes(path), ctypes.byref(options)) == 0

    models = [gemma3n.load(path, dtype=dtype) for dtype in (None, torch.float32)]
    packings = {getattr(module, "packing", None) for module in models[0].model.modules()}
    assert packing in packings and packings <= {None, *native.PACKINGS}
    assert main(["generate", "-m", str(path), "--raw", "Monday, Tuesday, Wednesday,", "-n", "8", "--top-k", "1"]) == 0
    assert re.match(" (and )?(Thursday|Friday)", capsys.readouterr().out)
    ids = models[1].tokenizer.encode(PROSE)[:100]
    assert divergence(llama_cpp_logits(path, ids), models[1].context().decode(ids, logits="all")) < 0.05
    (fast, _), (exact, _) = (measure.perplexity(lm, measure.chunks(lm, PROSE, 768)[:2]) for lm in models)
    print(f"{name} in {mix}: perplexity {fast:.3f} by default, {exact:.3f} in float32")
    assert exact < 60 and abs(fast / exact - 1) < 0.02


@pytest.mark.download
@pytest.mark.llama_cpp
def test_gemma3_against_llama_cpp(gemma3):
    import llama_cpp

    lm, peer = gemma3n.load(gemma3), llama_cpp.Llama(str(gemma3), vocab_only=True, verbose=False)
    for text in TEXTS:
        assert lm.tokenizer.encode(text) == peer.tokenize(text.encode())
        assert lm.tokenizer.decode(lm.tokenizer.encode(text)) == text
    ids = lm.tokenizer.encode(PROSE)[:600]
    exact = gemma3n.load(gemma3, dtype=torch.float32).context().decode(ids, logits="all")
    ours, theirs = (
        divergence(lm.context().decode(ids, logits="all"), exact),
        divergence(llama_cpp_logits(gemma3, ids), exact),
    )
    print(f"KL divergence from float32: ours {ours:.5f}, llama.cpp {theirs:.5f}")
    assert ours <= theirs < 0.05


@pytest.mark.llama_cpp
@pytest.mark.parametrize("mix", ["q4_k_m", "q4_0", "q8_0"])
def test_llama_cpp_computes_the_same_on_a_random_benchmark_file(tmp_path, mix):
    script = run_path(str(ROOT / "scripts/make_random_gguf.py"))
    narrow = {"hidden_size": 256, "ffn_widths": (2048,) * 30, "vocab_size": 1024, "per_layer_vocab_size": 1024}
    script["write"](tmp_path / "m.gguf", replace(script["real_config"]("e2b"), window=16, **narrow), mix)
    ids = random_ids(40)
    exact = gemma3n.load(tmp_path / "m.gguf", dtype=torch.float32).context().decode(ids, logits="all")
    error = ((llama_cpp_logits(tmp_path / "m.gguf", ids) - exact).norm() / exact.norm()).item()
    print(f"{mix}: llama.cpp differs from float32 by {error:.3f}")
    assert error < 0.15  # it rounds activations to int8; unrelated logits would differ by 1.4
