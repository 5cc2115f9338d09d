"""Google's own weights against transformers and llama.cpp. Run with: pytest -m published

It needs a Hugging Face login that has accepted Gemma's terms, about 16 GB of disk and about 24 GB of memory.
"""

import gc
import json
import shutil
from importlib.util import find_spec

import pytest
from checkpoints import edit_json, make_multimodal, relative_error
from huggingface_hub import hf_hub_download, snapshot_download
from multimodal import asking, audio, image, logits, oracle, oracle_logits, picture, save_multimodal, sound, sound_file
from peer_report import compare_with_peers
from PIL import Image
from safetensors.torch import load_file, save_file

import gemma3n
from gemma3n.api.cli.flags.arguments import DEFAULT_MODEL

E2B, SMOLLM = "google/gemma-3n-E2B-it", "HuggingFaceTB/SmolLM2-135M-Instruct"


def downloaded(name):
    try:
        hf_hub_download(name, "config.json")  # a gated repository lists its files to anyone, so ask for one first
        return snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.model", "model*.safetensors"])
    except OSError as error:
        reason = f"cannot download {name}: {' '.join(str(error.__cause__ or error).split())}"
    pytest.skip(f"{reason} (for a gated model, accept its terms on its page and run `hf auth login`)")


@pytest.mark.parametrize(
    "name", [pytest.param(E2B, marks=pytest.mark.published), pytest.param(SMOLLM, marks=pytest.mark.download)]
)
def test_trained_weights_agree_with_the_peers(name, tmp_path, capsys):
    try:
        report = compare_with_peers(name, downloaded(name), tmp_path)
    except pytest.skip.Exception as skipped:
        with capsys.disabled():  # pytest shows a reason only when it is asked to
            print(f"\nSkipped: {skipped.msg}")
        raise
    with capsys.disabled():
        print(f"\n```\n{report}\n```")
    assert not report.failures


@pytest.mark.parametrize(
    "name", [pytest.param(E2B, marks=pytest.mark.published), pytest.param("random", marks=pytest.mark.timm)]
)
def test_an_image_and_a_sound_agree_with_transformers(name, tmp_path):
    if not find_spec("timm"):
        pytest.skip("transformers needs the timm extra for images")
    folder = downloaded(name) if name == E2B else save_multimodal(tmp_path / "m")
    picture().save(png := tmp_path / "a.png")
    (wav := tmp_path / "a.wav").write_bytes(sound_file(sound(3)))
    messages = asking(image(str(png)), audio(str(wav)), "Describe both.")
    with gemma3n.load(folder, "cpu", "float32") as lm:
        ids, found = lm.encode_chat(messages), logits(lm, messages)
    expected_ids, expected = oracle_logits(folder, messages)
    oracle.cache_clear(), gc.collect()
    assert ids == expected_ids and relative_error(found, expected) < 1e-3


@pytest.mark.published
def test_the_default_model_sees_through_the_towers_that_it_fetches():
    downloaded(E2B)  # or skip, with the reason
    with gemma3n.load(DEFAULT_MODEL) as lm:
        for colour in ("red", "blue"):
            messages = asking(image(Image.new("RGB", (640, 480), colour)), "Name this colour in one word.")
            assert colour in lm.chat(messages, temperature=0, max_tokens=8).text.lower()


@pytest.mark.slow
def test_the_report_on_a_random_gemma3n_in_googles_layout(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("peer_report.find_spec", lambda _: None)  # llama.cpp cannot run a model of this shape
    folder = shutil.copytree(folders["gemma3n"], tmp_path / "m")
    text_config = json.loads((folder / "config.json").read_text())
    make_multimodal(folder)
    edit_json(folder / "config.json", text_config=text_config)  # in the spelling that transformers takes today
    edit_json(folder / "model.safetensors.index.json", metadata={})
    report = compare_with_peers("random", folder, tmp_path)
    assert not report.failures, report

    broken = shutil.copytree(folder, tmp_path / "broken")
    tensors = load_file(folder / "model-00002-of-00002.safetensors")
    tensors["model.language_model.norm.weight"].neg_()
    save_file(tensors, broken / "model-00002-of-00002.safetensors")
    failures = compare_with_peers("broken", folder, tmp_path, our_folder=broken).failures
    assert failures == ["transformers: float32 logits", "transformers: greedy text"]
