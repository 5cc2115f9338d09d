"""Projectors against llama.cpp. CONTRIBUTING.md says what they need."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch
from checkpoints import relative_error
from conversions import LIKE_E2B, save_model
from multimodal import picture, save_multimodal, save_tokenizer, tower_tensors

import gemma3n
from gemma3n.convert import build_tower
from gemma3n.convert.towers.projector import read_projector

pytestmark = pytest.mark.llama_cpp


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_multimodal(tmp_path_factory.mktemp("multimodal"))


@pytest.mark.filterwarnings("ignore:llama.cpp won't run this model")
@pytest.mark.parametrize(("kind", "tolerance"), [("f32", 2e-3), ("q8_0", 3e-2)])  # it writes one matrix as F16
@torch.no_grad()
def test_a_projector_from_its_converter_agrees_and_has_the_tensors_of_ours(folder, tmp_path, kind, tolerance):
    if not (source := os.environ.get("LLAMA_CPP_0_18_SOURCE")):
        pytest.skip("LLAMA_CPP_0_18_SOURCE is not set")
    theirs, script = tmp_path / "mmproj-theirs.gguf", Path(source).absolute() / "convert_hf_to_gguf.py"
    command = [sys.executable, script, folder, "--mmproj", "--outtype", kind, "--outfile", theirs]
    subprocess.run(command, check=True, capture_output=True)
    lm = gemma3n.load(folder, dtype="float32")
    for name, given in (("image", torch.rand(1, 256, 256, 3)), ("audio", torch.randn(1, 300, 128))):
        tower = read_projector(theirs, name)
        if name == "audio":  # their file has no place for the cap, which is not the usual one here
            tower = replace(tower, config=replace(tower.config, logit_cap=lm.tower(name).config.logit_cap))
        found = build_tower(tower, torch.device("cpu"), torch.float32)(given)
        assert relative_error(found, lm.tower(name)(given)) < tolerance
    ours = gemma3n.convert_model(folder, tmp_path / "ours.gguf").files[1]
    first, second = ({t.name: t.shape.tolist() for t in gguf.GGUFReader(path).tensors} for path in (ours, theirs))
    # It leaves the layer scales as vectors, with which llama.cpp itself aborts.
    assert first == {name: [1, 1, *shape, 1] if "gamma" in name else shape for name, shape in second.items()}


@pytest.mark.parametrize("kind", [None, "bf16", "f16", "q8_0"])
def test_llama_cpp_reads_an_image_through_our_projector(tmp_path, kind):
    if not (program := shutil.which("llama-mtmd-cli")):
        pytest.skip("llama-mtmd-cli is not on the PATH")
    width = 2048  # it takes the image tower's width for the text's
    save_tokenizer(text := save_model(LIKE_E2B | {"hidden_size": width}, tmp_path / "text", torch.bfloat16))
    towers = {
        name: (tensor.repeat(width // len(tensor), 1) if "embedding_projection" in name else tensor).bfloat16()
        for name, tensor in tower_tensors().items()
    }
    media = save_multimodal(tmp_path / "towers", towers)
    model, projector = gemma3n.convert_model(text, tmp_path / "m.gguf", type=kind, media=media).files
    picture().save(tmp_path / "a.png")
    options = ["--image", tmp_path / "a.png", "-p", "What?", "-n", "2", "-c", "1024", "--chat-template", "gemma", "-v"]
    run = subprocess.run([program, "-m", model, "--mmproj", projector, *options], capture_output=True, timeout=300)
    assert run.returncode == 0 and b"image decoded" in run.stdout + run.stderr, run.stderr[-2000:]
