"""A model takes only its own projector from the folder that it lies in, and no tower is left out unasked."""

import shutil

import pytest
from conversions import ignore_caveats
from multimodal import save_multimodal, tower_tensors

import gemma3n
from gemma3n.convert.towers.beside import projector_beside

pytestmark = ignore_caveats


@pytest.fixture(scope="module")
def files(folder, folders, tmp_path_factory):
    """A model whose metadata calls it "birdsong", its projector, and a model of another architecture."""
    place = tmp_path_factory.mktemp("files")
    model, projector = gemma3n.convert_model(folder, place / "m.gguf", override_kv={"general.name": "Birdsong"}).files
    return model, projector, gemma3n.convert_model(folders["llama"], place / "llama.gguf").path


def lay_out(folder, files, names):
    model, projector, llama = files
    for name in names:
        shutil.copy(projector if "mmproj" in name else llama if "llama" in name else model, folder / name)
    return folder / names[0]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a-Q8_0.gguf", "b-F16.gguf", "mmproj-b-F16.gguf"], None),
        (["a.gguf", "mmproj-b.gguf"], None),  # left behind by a model that is gone
        (["a.gguf", "model.gguf", "mmproj-model.gguf"], None),
        (["a.gguf", "birdsong.gguf", "mmproj-birdsong.gguf"], None),
        (["renamed.gguf", "mmproj-birdsong-F16.gguf"], "mmproj-birdsong-F16.gguf"),
        (["a-Q8_0.gguf", "b.gguf", "mmproj-b.gguf", "mmproj-a-F16.gguf"], "mmproj-a-F16.gguf"),
        (["a-Q8_0.gguf", "a-Q4_0.gguf", "llama.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        (["a.gguf", "b.gguf", "mmproj-b.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
    ],
)
def test_only_its_own_projector_is_taken(files, tmp_path, names, expected):
    found = projector_beside(lay_out(tmp_path, files, names), "audio")
    assert found == (expected and tmp_path / expected)


def test_a_projector_that_two_models_could_own_must_be_named(files, tmp_path):
    model = lay_out(tmp_path, files, ["a.gguf", "b.gguf", "mmproj-F16.gguf"])
    with pytest.raises(gemma3n.InvalidArgument, match=r"of a\.gguf or of b\.gguf\. Name it with --media"):
        gemma3n.load(model).tower("audio")
    assert gemma3n.load(model, media=tmp_path / "mmproj-F16.gguf").tower("audio").config.hidden_size == 64


def test_a_tower_that_cannot_be_read_stops_a_conversion(folder, tmp_path):
    broken = shutil.copytree(folder, tmp_path / "m")
    (broken / "model-00003-of-00003.safetensors").unlink()
    with pytest.raises(gemma3n.MissingTower, match=r"is missing.*--no-media"):
        gemma3n.convert_model(broken, tmp_path / "out.gguf")
    assert gemma3n.convert_model(broken, tmp_path / "out.gguf", media=False).files == (tmp_path / "out.gguf",)


def test_a_changed_tower_is_not_saved_as_unchanged(folder, tmp_path):
    lm = gemma3n.load(folder)
    lm.tower("audio").embed_audio.register_forward_hook(lambda module, args, output: output * 2)
    with pytest.raises(gemma3n.InvalidArgument, match="audio tower cannot be saved: embed_audio has a hook"):
        lm.save(tmp_path / "m.gguf")


def test_a_folder_with_one_tower_is_closed_to_transformers_and_opens_here(tmp_path):
    deaf = save_multimodal(tmp_path / "deaf", {name: None for name in tower_tensors() if "audio" in name})
    with pytest.warns(RuntimeWarning, match="marked as for gemma3n only.*both towers"):
        result = gemma3n.convert_model(deaf, tmp_path / "out").path
    assert '"gemma3n-for-gemma3n-only"' in (result / "config.json").read_text()
    assert gemma3n.load(result).tower("image").config == gemma3n.load(deaf).tower("image").config
