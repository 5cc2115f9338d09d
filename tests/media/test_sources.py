"""Where towers are found, what is fetched for them, and what conversions keep."""

import json
import re
import shutil

import gguf
import pytest
import torch
from checkpoints import PIECES, edit_json, gguf_contents, relative_error, write_gguf
from hub_server import go_offline, serving
from multimodal import IDS, TEMPLATE, asking, audio, image, logits, picture, save_multimodal, sound, tower_tensors
from sentencepiece import sentencepiece_model_pb2

import gemma3n
from gemma3n.api.cli import main
from gemma3n.api.cli.flags.arguments import DEFAULT_MODEL
from gemma3n.convert.towers.projector import choose_projector

SEE, HEAR = asking(image(picture()), "What?"), asking(audio((sound(), 16_000)))
BOTH = asking(audio((sound(), 16_000)), "or", image(picture()))


def load(source, **options):
    return gemma3n.load(source, dtype=torch.float32, **options)


def tower_bytes(*words):
    return sum(tensor.nbytes for name, tensor in tower_tensors().items() if any(word in name for word in words))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def launch_era(folder, tmp_path_factory):
    """A text GGUF whose vocabulary ends before the soft and end tokens."""
    metadata, tensors = gguf_contents("gemma3n", "launch")
    pieces = sentencepiece_model_pb2.ModelProto.FromString((folder / "tokenizer.model").read_bytes()).pieces
    for token, kind in zip(range(PIECES - 4, PIECES), (4, 4, 3, 3), strict=True):
        metadata["tokenizer.ggml.tokens"][token], metadata["tokenizer.ggml.token_type"][token] = (
            pieces[token].piece,
            kind,
        )
    path = tmp_path_factory.mktemp("launch") / "m-Q4_K_M.gguf"
    return write_gguf(path, metadata | {"tokenizer.chat_template": TEMPLATE}, tensors)


@pytest.fixture(scope="module")
def converted(folder, tmp_path_factory):
    return gemma3n.convert_model(folder, tmp_path_factory.mktemp("converted") / "m.gguf")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "cache", monkeypatch) as hub:
        yield hub


def assert_like_the_folder(lm, seeing, messages=BOTH):
    assert relative_error(logits(lm, messages)[:, :PIECES], logits(seeing, messages)[:, :PIECES]) < 1e-5


def test_the_default_model_fetches_each_tower_at_its_first_use_and_nothing_else(
    hub, folder, launch_era, seeing, caplog
):
    hub.other_commits["unsloth/gemma-3n-E2B-it"] = hub.commit(contents(folder))
    hub.other_commits[DEFAULT_MODEL.partition(":")[0]] = hub.commit({launch_era.name: launch_era.read_bytes()})
    lm = load(DEFAULT_MODEL)
    lm.generate("Text", max_tokens=1)
    assert hub.fetched == [launch_era.name] and not hub.ranged_bytes
    assert_like_the_folder(lm, seeing, HEAR)
    assert 0 < hub.ranged_bytes - tower_bytes("audio") < 30_000  # the headers
    assert "Downloading the audio tower of unsloth/gemma-3n-E2B-it (0.2 MB)" in caplog.text
    assert_like_the_folder(lm, seeing)
    assert 0 < hub.ranged_bytes - tower_bytes("audio", "vision") < 150_000
    assert not any(name.endswith(".safetensors") for name in hub.fetched)

    before = hub.ranged_bytes
    hub.other_commits["unsloth/gemma-3n-E2B-it"] = hub.commit(contents(folder) | {"README.md": b"New"})
    assert_like_the_folder(load(DEFAULT_MODEL), seeing)
    go_offline()
    assert_like_the_folder(load(DEFAULT_MODEL), seeing)
    assert hub.ranged_bytes == before


def test_a_download_that_breaks_off_goes_on_where_it_was(hub, folder, launch_era, seeing):
    hub.commit(contents(folder))
    lm, hub.range_budget = load(launch_era, media="owner/repo"), tower_bytes("vision") // 2
    with pytest.raises(gemma3n.DownloadFailed, match="cannot download owner/repo"):
        lm.chat(SEE)
    hub.range_budget = float("inf")
    assert_like_the_folder(lm, seeing, SEE)
    assert hub.ranged_bytes - tower_bytes("vision") < 300_000


def test_a_tower_arrives_through_a_busy_hub_and_connections_that_drop(hub, folder, launch_era, seeing):
    hub.commit(contents(folder))
    hub.busy, hub.longest_range = range(1, 1000, 3), tower_bytes("audio") // 8
    assert_like_the_folder(load(launch_era, media="owner/repo"), seeing, HEAR)
    assert 0 < hub.ranged_bytes - tower_bytes("audio") < 30_000  # no byte came twice


def test_a_server_that_ignores_ranges_is_not_believed(hub, folder, launch_era):
    hub.commit(contents(folder))
    hub.ignores_ranges = True
    with pytest.raises(gemma3n.DownloadFailed, match="does not give parts"):
        load(launch_era, media="owner/repo").chat(SEE)


def test_a_folder_on_the_hub_fetches_only_what_its_text_shards_lack(hub, folder, seeing):
    hub.commit(contents(folder))
    lm = load("owner/repo")
    hub.commit({"config.json": b"{}"})  # the towers must be those of the text model's commit
    assert_like_the_folder(lm, seeing)
    assert 0 < hub.ranged_bytes - tower_bytes("embed_") < 5000


def test_a_projector_in_the_repository_is_found_and_fetched_by_halves(hub, converted, seeing):
    model, projector = (path.read_bytes() for path in converted.files)
    hub.commit({"m-Q4_K_M.gguf": model, "mmproj-Q8_0.gguf": b"worse", "mmproj-F32.gguf": projector})
    lm = load("owner/repo")
    assert_like_the_folder(lm, seeing, HEAR)
    assert hub.ranged_bytes < tower_bytes("audio") + 300_000 and hub.fetched == ["m-Q4_K_M.gguf"]
    assert_like_the_folder(lm, seeing)


def test_local_sources(folder, launch_era, converted, seeing, tmp_path):
    projector = converted.files[1]
    assert (
        projector.name == "mmproj-m.gguf" and gguf.GGUFReader(projector).fields["general.type"].contents() == "mmproj"
    )
    for source, media in [(converted.path.parent, None), (launch_era, folder), (launch_era, str(projector))]:
        assert_like_the_folder(load(source, media=media), seeing)
    shutil.copy(projector, tmp_path / "any name.gguf")
    assert_like_the_folder(load(shutil.copy(launch_era, tmp_path)), seeing, HEAR)


@pytest.mark.parametrize(
    ("model", "candidates", "expected"),
    [
        ("e2b-Q4_K_M.gguf", ["mmproj-e4b-f16.gguf", "e2b.mmproj-Q8_0.gguf", "mmproj-F16.gguf"], 1),
        ("e2b-UD-Q4_K_XL.gguf", ["mmproj-e4b-f16.gguf", "mmproj-model-f16.gguf", "mmproj-BF16.gguf"], 2),
        ("a-q8_0.gguf", ["mmproj-a-f16.gguf", "mmproj-a-q8_0.gguf"], 1),
        ("a-q8_0-00001-of-00002.gguf", ["mmproj-a-f16.gguf", "mmproj-a-q8_0.gguf"], 1),
        ("a.gguf", ["mmproj-b-Q8_0.gguf", "mmproj-b-F32.gguf"], 1),
    ],
)
def test_the_projector_of_the_models_own_name_comes_first(model, candidates, expected):
    assert choose_projector(model, candidates) == candidates[expected]
    with pytest.raises(gemma3n.InvalidArgument, match="several projectors"):
        choose_projector(model, ["mmproj-x.gguf", "mmproj-y.gguf"])


def test_text_needs_no_tower_and_media_say_what_is_missing(folder, launch_era, folders, tmp_path, converted):
    broken = shutil.copytree(folder, tmp_path / "m")
    (broken / "model-00003-of-00003.safetensors").unlink()
    (tmp_path / "mmproj.gguf").write_bytes(converted.files[1].read_bytes()[:100_000])
    deaf = save_multimodal(tmp_path / "deaf", {name: None for name in tower_tensors() if "audio" in name})
    for lm, error, message in [
        (load(launch_era), gemma3n.MissingTower, "has no audio tower, and no projector .* --media"),
        (load(folder, media=False), gemma3n.MissingTower, "loaded without media"),
        (load(launch_era, media=deaf), gemma3n.MissingTower, "deaf has no audio tower"),
        (load(folders["llama"]), gemma3n.MissingTower, "not supported for the architecture llama"),
        (load(broken), gemma3n.ModelNotFound, "model-00003-of-00003.safetensors is missing"),
        (load(shutil.copy(launch_era, tmp_path)), gemma3n.BadCheckpoint, "mmproj.gguf is truncated"),
        (load(launch_era, media=launch_era), gemma3n.BadCheckpoint, "is not a projector"),
        (gemma3n.load("demo", media=folder), gemma3n.BadCheckpoint, "for a model of width 64"),
    ]:
        assert len(lm.generate("Text", max_tokens=2, ignore_eos=True).tokens) == 2
        with pytest.raises(error, match=message):
            lm.chat(HEAR)
    with pytest.raises(gemma3n.ModelNotFound, match=r"nowhere\.gguf does not exist"):
        load(launch_era, media="nowhere.gguf")


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"model.audio_tower.conformer.1.norm.weight": None}, {}, "lacks the tensor audio_tower.conformer.1.norm"),
        ({"model.audio_tower.extra": torch.ones(1)}, {}, "no place for: audio_tower.extra"),
        ({"model.audio_tower.conformer.1.norm.weight": torch.ones(5)}, {}, r"has shape \[5\], not \[32\]"),
        ({"model.audio_tower.conformer.1.norm.weight": torch.ones(32).char()}, {}, "is I8"),
        ({}, {"conf_attention_context_right": 2}, "conf_attention_context_right is 2, not 0"),
        ({}, {"conf_num_attention_heads": 0}, "impossible audio tower"),
        ({}, {"conf_num_hidden_layers": 10**9}, "lacks the tensor audio_tower.conformer.2"),
    ],
)
def test_a_tower_that_does_not_fit_is_refused_by_name(tmp_path, tensors, settings, message):
    config = save_multimodal(tmp_path, tensors) / "config.json"
    edit_json(config, audio_config=json.loads(config.read_text())["audio_config"] | settings)
    with pytest.raises(gemma3n.BadCheckpoint, match=message):
        load(tmp_path).chat(HEAR)


def test_launch_era_image_weights_are_turned_back(tmp_path):
    bias = "model.vision_tower.timm_model.conv_stem.conv.bias"
    swapped = {
        name: x.transpose(2, 3).contiguous() for name, x in tower_tensors().items() if "vision" in name and x.ndim == 4
    }
    with pytest.warns(RuntimeWarning, match="kernels were transposed"):
        found = logits(load(save_multimodal(tmp_path / "old", swapped | {bias: None})), SEE)
    assert torch.equal(found, logits(load(save_multimodal(tmp_path / "new", {bias: torch.zeros(64)})), SEE))


def test_convert_keeps_the_towers_in_both_directions_unless_told(converted, seeing, folder, tmp_path):
    for _ in range(2):
        assert main(["convert", str(converted.path), str(tmp_path / "back"), "--force"]) == 0
    assert_like_the_folder(load(tmp_path / "back"), seeing)
    assert json.loads((tmp_path / "back/config.json").read_text())["boa_token_id"] == IDS["boa"]
    deaf = save_multimodal(tmp_path / "deaf", {name: None for name in tower_tensors() if "audio" in name})
    for media in (False, deaf):
        with pytest.raises(gemma3n.FileAccessError, match="vision and audio weights would be lost"):
            gemma3n.convert_model(folder, tmp_path / "back", media=media, force=True)
    assert main(["convert", str(folder), str(tmp_path / "text.gguf"), "--no-media"]) == 0
    assert [path.name for path in tmp_path.glob("*.gguf")] == ["text.gguf"]
    (tmp_path / "mmproj-q.gguf").write_text("mine")
    with pytest.raises(gemma3n.FileAccessError, match=r"mmproj-q\.gguf"):
        gemma3n.convert_model(folder, tmp_path / "q.gguf", type="q8_0")
    with pytest.raises(gemma3n.FileAccessError, match=r"mmproj-q\.gguf lies there"):
        gemma3n.convert_model(folder, tmp_path / "q.gguf", media=False, force=True)


@pytest.mark.parametrize(("mix", "expected"), [(None, "F32"), ("bf16", "F16"), ("q8_0", "F16")])
def test_convolutions_of_images_get_the_type_that_llama_cpp_runs_unless_they_stay_exact(
    folder, tmp_path, mix, expected
):
    tensors = gguf.GGUFReader(gemma3n.convert_model(folder, tmp_path / "m.gguf", type=mix).files[1]).tensors
    assert {t.tensor_type.name for t in tensors if re.match(r"v\..*(conv\w*|proj)\.weight", t.name)} == {expected}


def test_a_launch_era_gguf_gains_towers_and_a_saved_model_keeps_their_edits(launch_era, folder, seeing, tmp_path):
    with pytest.warns(RuntimeWarning, match="transformers won't take images or sound"):
        lm = load(gemma3n.convert_model(launch_era, tmp_path / "whole", media=folder).path)
    assert_like_the_folder(lm, seeing)
    with torch.no_grad():
        lm.tower("audio").audio_tower.conformer[1].norm.weight[::2] *= -1
    saved = load(lm.save(tmp_path / "edited.gguf").path)
    assert_like_the_folder(saved, lm)
    assert relative_error(logits(saved, HEAR), logits(seeing, HEAR)[:, :PIECES]) > 0.1
