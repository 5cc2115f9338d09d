"""Gemma 4 and the other families against llama.cpp, in both directions. CONTRIBUTING.md says what this needs."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from checkpoints import random_ids, relative_error
from conversions import TEXTS, our_logits, transformers_logits
from families import DECODERS, assistant, reference_logits, save_gemma4_tokenizer, save_multimodal, sequence
from multimodal import picture, sound, sound_file
from trained import llama_cpp_logits, llama_cpp_source, their_converter

import gemma3n
from gemma3n.convert import build_tower
from gemma3n.convert.architectures import gguf_architecture
from gemma3n.convert.gguf.file import GGUFFile
from gemma3n.convert.gguf.tokenizer import read_tokenizer
from gemma3n.convert.towers.projector import read_projector

pytestmark = pytest.mark.llama_cpp
IDS = random_ids(40)


@pytest.mark.filterwarnings("error:llama.cpp won't run")
@pytest.mark.parametrize("name", sorted(DECODERS.keys() - {"deepseek-grouped"}))
def test_llama_cpp_runs_our_file(family, name, tmp_path):
    import llama_cpp

    path = gemma3n.convert_model(family(name), tmp_path / "ours.gguf").path
    errors = (llama_cpp_logits(path, IDS) - (expected := reference_logits(name, IDS))).abs().amax(
        1
    ) / expected.abs().max()
    assert errors.median() < 5e-3 and (errors.max() < 1e-2 or "expert" in str(DECODERS[name]))  # it keeps 16-bit keys
    peer, tokenizer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False), gemma3n.load(path).tokenizer
    assert peer.tokenize(TEXTS[2].encode(), add_bos=False) == tokenizer.encode(TEXTS[2], bos=False)


@pytest.mark.parametrize("name", sorted(DECODERS.keys() - {"deepseek-grouped"}))
def test_we_run_its_converters_file(family, member, name, tmp_path):
    folder = save_multimodal(name, tmp_path / "it") if name == "12b" else family(name)  # it knows no text-only 12B
    path = their_converter(folder, tmp_path / "theirs.gguf", "f32")
    assert (
        relative_error(
            our_logits(path, IDS), transformers_logits(folder, IDS) if name == "12b" else reference_logits(name, IDS)
        )
        < 1e-4
    )
    if name not in ("granite", "ministral"):  # whose stand-in tokenizer adds no space, which it does not write down
        assert list(map(gemma3n.load(path).tokenizer.encode, TEXTS)) == list(map(member(name).tokenizer.encode, TEXTS))


@pytest.mark.parametrize("name", ["bert", "embedding-gemma"])
def test_both_embed_alike_from_either_converters_file(family, name, tmp_path):
    import llama_cpp

    folder = family(name) if name == "bert" else save_multimodal(name, tmp_path / "whole")
    lm, text = (
        gemma3n.load(folder, dtype="float32"),
        "The value of an object, naïvely, is more than a window's length of its tokens.",
    )
    expected = lm.embed(text, normalize=False)
    peer = llama_cpp.Llama(str(lm.save(tmp_path / "ours.gguf").path), embedding=True, verbose=False)
    assert relative_error(torch.tensor(peer.embed(text)[: len(expected)]), expected) < 5e-3
    theirs = gemma3n.load(their_converter(folder, tmp_path / "theirs.gguf", "f32"), dtype="float32")
    assert relative_error(theirs.embed(text, normalize=False), expected) < 1e-5


def test_llama_cpp_runs_our_t5(family, tmp_path):
    import llama_cpp as lib

    path, ids = gemma3n.convert_model(family("flan"), tmp_path / "ours.gguf").path, sequence("flan", 40)
    peer = lib.Llama(str(path), verbose=False)
    for run, part in ((lib.llama_encode, ids[:17]), (lib.llama_decode, ids[17:])):
        held = (lib.llama_token * len(part))(*part)
        assert run(peer.ctx, lib.llama_batch_get_one(held, len(held))) == 0
    found = torch.tensor(lib.llama_get_logits_ith(peer.ctx, -1)[:512])
    assert relative_error(found, reference_logits("flan", ids)[-1]) < 1e-2


def test_its_converters_drafter_has_our_tensors(member, tmp_path):
    assistant("e2b").save_pretrained(tmp_path / "hf")
    save_gemma4_tokenizer(tmp_path / "hf")
    ours, theirs = (
        gemma3n.load(x, dtype="float32")
        for x in (tmp_path / "hf", their_converter(tmp_path / "hf", tmp_path / "d.gguf", "f32"))
    )
    torch.testing.assert_close(theirs.model.state_dict(), ours.model.state_dict())
    torch.testing.assert_close(theirs.model.frequencies, ours.model.frequencies)
    assert member("e2b").generate(IDS, draft=theirs, max_tokens=4, ignore_eos=True).drafted_tokens
    names = [GGUFFile(path).infos.keys() for path in (ours.save(tmp_path / "ours.gguf").path, tmp_path / "d.gguf")]
    assert names[0] == names[1]


@pytest.mark.parametrize("name", ["e2b", "12b", "26b"])
def test_projectors_in_both_directions(name, tmp_path):
    folder = save_multimodal(name, tmp_path / "it")
    (tmp_path / "a.wav").write_bytes(sound_file(sound()))
    picture().save(tmp_path / "a.png")
    model, projector = gemma3n.convert_model(folder, tmp_path / "m.gguf").files
    theirs, lm = (
        their_converter(folder, tmp_path / "theirs.gguf", "f32", "--mmproj"),
        gemma3n.load(folder, dtype="float32"),
    )
    inputs = {"image": torch.rand(1, 96, 144, 3), "audio": torch.randn(1, 50, 640 if name == "12b" else 128)}
    for kind in list(inputs)[: 1 if name == "26b" else 2]:
        found = build_tower(read_projector(theirs, kind), torch.device("cpu"), torch.float32)(inputs[kind])
        assert relative_error(found, lm.tower(kind)(inputs[kind])) < 1e-4
    first, second = ({n: GGUFFile(path).tensor(n).shape for n in GGUFFile(path).infos} for path in (projector, theirs))
    assert first == second
    if program := shutil.which("llama-mtmd-cli"):
        options = ["--image", tmp_path / "a.png", "-p", "What?", "-n", "2", "-c", "2048", "--jinja", "-v"]
        options += ["--audio", tmp_path / "a.wav"] * (name != "26b")
        run = subprocess.run([program, "-m", model, "--mmproj", projector, *options], capture_output=True, timeout=300)
        assert run.returncode == 0 and b"image decoded" in run.stdout + run.stderr, run.stderr[-2000:]


@pytest.mark.parametrize("name", ["gemma-4", "deepseek-llm", "bert-bge"])
def test_real_vocabularies_give_the_ids_in_llama_cpps_own_tests(name):
    path = llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    fields = GGUFFile(path).fields
    tokenizer = read_tokenizer(path, gguf_architecture(fields), fields)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert [tokenizer.encode(text, bos=False) for text in texts[: len(expected)]] == expected
