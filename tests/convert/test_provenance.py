"""Every conversion keeps a model's licence and origin."""

import shutil

import pytest
from conversions import gguf_metadata, ignore_caveats
from hub_server import serving
from huggingface_hub import ModelCard

import gemma3n
from gemma3n import convert_model

pytestmark = ignore_caveats
HEADER = {"license": "other", "license_name": "terms: ours", "base_model": ["some/Ancestor-7b", "local"]}
CARD = "---\nlicense: other\nlicense_name: 'terms: ours'\nbase_model:\n- some/Ancestor-7b\n- local\n---\n# Mine\n"
TERMS = "Copyright © the authors.\n"


@pytest.fixture
def source(folders, tmp_path):
    folder = shutil.copytree(folders["llama"], tmp_path / "source")
    (folder / "README.md").write_text(CARD, "utf-8")
    (folder / "LICENSE.txt").write_text(TERMS, "utf-8")
    return folder


def header(folder):
    return ModelCard.load(folder / "README.md").data.to_dict()


@pytest.mark.parametrize("route", [["a"], ["a.gguf", "b"], ["a.gguf", "b.gguf", "c"]])
def test_every_route_keeps_them(source, tmp_path, route):
    for name in route:
        source = convert_model(source, tmp_path / name).path
    assert header(source) == HEADER and (source / "LICENSE.txt").read_text("utf-8") == TERMS


def test_a_loaded_model_keeps_them_under_llama_cpps_keys(source, tmp_path):
    lm = gemma3n.load(source)
    (source / "README.md").unlink()
    keys = {key: value for key, (value, _) in gguf_metadata(lm.save(tmp_path / "m.gguf").path).items()}
    assert (keys["general.license"], keys["general.base_model.count"]) == ("other", 2)
    assert keys["general.base_model.0.repo_url"] == "https://huggingface.co/some/Ancestor-7b"


def test_a_model_from_the_hub_names_its_repository(source, tmp_path, monkeypatch):
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.commit({path.name: path.read_bytes() for path in source.iterdir()})
        folder = convert_model("owner/repo", tmp_path / "m").path
    assert header(folder) == HEADER | {"source_url": "https://huggingface.co/owner/repo"}
    assert (folder / "LICENSE.txt").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_card_that_windows_saved(source, tmp_path, encoding):
    (source / "README.md").write_text(CARD, encoding, newline="\r\n")
    assert header(convert_model(source, tmp_path / "m").path) == HEADER


@pytest.mark.parametrize("card", [b"---\nlicense: [\n---\n", b"---\n- 1\n---\n", b"\xff\0\0", b"---\nlicense: {}\n---"])
def test_a_broken_card_stops_nothing(source, tmp_path, card):
    (source / "README.md").write_bytes(card)
    assert (convert_model(source, tmp_path / "m").path / "LICENSE.txt").exists()


def test_the_users_own_card_and_terms_at_the_destination_stay(source, tmp_path):
    (folder := tmp_path / "m").mkdir()
    (folder / "README.md").write_text("---\nlicense: mit\ntags: [poems]\n---\nMy notes\n")
    (folder / "LICENSE.txt").write_text("My terms")
    for _ in range(2):
        convert_model(source, folder, force=True)
    assert header(folder) == HEADER | {"tags": ["poems"]} and ModelCard.load(folder / "README.md").text == "My notes\n"
    assert sorted(path.read_text("utf-8") for path in folder.glob("LICENSE*")) == [TERMS, "My terms"]


def test_a_key_cannot_name_a_path(source, tmp_path):
    keys = {"general.license.text.../escaped": "x", "general.license.text.config.json": "x"}
    folder = convert_model(convert_model(source, tmp_path / "m.gguf", override_kv=keys).path, tmp_path / "m").path
    assert not (tmp_path / "escaped").exists() and gemma3n.load(folder)


def test_a_gguf_on_the_hub_gets_the_terms_of_its_repository(folders, tmp_path, monkeypatch):
    bare = convert_model(folders["llama"], tmp_path / "bare.gguf").path
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.commit({"m.gguf": bare.read_bytes(), "README.md": CARD.encode(), "MODEL_LICENSE-2.0.txt": b"Terms"})
        file = convert_model("owner/repo", tmp_path / "m.gguf").path
    folder = convert_model(file, tmp_path / "m").path
    assert header(folder)["license"] == "other" and (folder / "MODEL_LICENSE-2.0.txt").read_text() == "Terms"
