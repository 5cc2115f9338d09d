"""`--publish`, and `compare` with several models."""

import json
import re
import shutil

import families
import pytest
import torch
from conversions import gguf_types, ignore_caveats, prose
from hub_server import serving
from huggingface_hub import ModelCard

import gemma3n
from gemma3n import convert_model
from gemma3n.api import model_card
from gemma3n.api.cli import main
from gemma3n.api.comparison import standard_error
from gemma3n.convert import open_checkpoint
from gemma3n.convert.ollama.go_template import to_jinja
from gemma3n.convert.ollama.modelfile import modelfile
from gemma3n.text import ChatTemplate

pytestmark = ignore_caveats


@pytest.fixture
def source(folders, tmp_path):
    folder = shutil.copytree(folders["llama"], tmp_path / "My model")
    (folder / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: 'a/b` <script>'\n---\n")
    (folder / "LICENSE").write_text('Terms """\nFROM elsewhere')
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(prose()[:3000], encoding="utf-8")
    return tmp_path / "text.txt"


def compared(capsys, *arguments):
    capsys.readouterr()
    assert main(["compare", *map(str, arguments), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_a_release_has_each_type_and_says_what_compare_measures(source, text, tmp_path, capsys):
    (other := tmp_path / "other.txt").write_text(prose()[4000:4300], encoding="utf-8")
    size = convert_model(source, tmp_path / "m.gguf", type="q5_0", dry_run=True).size
    flags = ["--publish", "f16,q8_0", "--publish", "Q4_0", "--size", size, "--calibrate", text, "--evaluate", other]
    folder = tmp_path / "release"
    assert main(list(map(str, ["convert", source, folder, *flags]))) == 0
    models = sorted(folder.glob("*.gguf"))
    assert [path.name for path in models[:2]] == ["My-model-F16.gguf", "My-model-Q4_0.gguf"] and len(models) == 4
    assert {path.name for path in folder.iterdir()} - {path.name for path in models} == {
        "LICENSE",
        "Modelfile",
        "README.md",
        "quality.png",
    }
    assert not list(tmp_path.glob(".*")) and next(folder.glob("*_MIX.gguf")).stat().st_size <= size
    alone = convert_model(source, tmp_path / "m.gguf", type="q4_0", calibrate=text).path
    assert alone.read_bytes() == models[1].read_bytes()

    card = ModelCard.load(folder / "README.md")
    assert card.data.license == "apache-2.0" and "`a/b <script>`" in card.text
    for path, result in zip(models, compared(capsys, source, *models, "-f", other), strict=True):
        (row,) = (line for line in card.text.splitlines() if f"({path.name})" in line)
        assert float(re.search(r"([\d.]+) ±", row)[1]) == pytest.approx(result["kl_divergence"], rel=0.1, abs=1e-4)
    assert (folder / "quality.png").read_bytes().startswith(b"\x89PNG")
    instructions = re.sub(r'(?s)""".*?"""', "", (folder / "Modelfile").read_text())
    assert re.findall("FROM.*", instructions) == ["FROM ./My-model-Q4_0.gguf"]


def test_the_card_is_measured_on_text_that_the_calibration_has_not_seen(source, text, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr("gemma3n.api.conversion.write_release", lambda *arguments: seen.extend(arguments[-2:]))
    convert_model(source, tmp_path / "release", publish="q4_0", calibrate=text)
    texts, describe = seen
    assert describe.__self__.texts and not any(each in texts.given for each in describe.__self__.texts)


def test_one_projector_serves_every_type(tmp_path):
    families.save_multimodal("e2b", source := tmp_path / "source")
    result = convert_model(source, tmp_path / "release", publish=["q8_0", "q4_0"], evaluate=[{"text": prose()[:200]}])
    assert [path.name for path in result.files if "mmproj" in path.name] == ["mmproj-source.gguf"]
    assert sum(path.stat().st_size for path in result.files) == result.size
    for name in ("source-Q8_0.gguf", "source-Q4_0.gguf"):
        assert gemma3n.load(result.path / name).tower("image")


def test_a_merged_model_is_compared_with_the_merged_weights(source, tmp_path):
    adapter = gemma3n.load(source).new_lora()
    for parameter in adapter.parameters():
        parameter.data.normal_(0, 0.2)
    options = {"merge_lora": adapter.save(tmp_path / "adapter"), "evaluate": [{"text": prose()[:200]}]}
    folder = convert_model(source, tmp_path / "release", publish="f32", **options).path
    assert "| 0.0000 ± 0.0000 |" in (folder / "README.md").read_text("utf-8") and not list(tmp_path.glob(".*"))


def test_a_model_that_predicts_no_text_gets_a_card_without_figures(family, tmp_path):
    folder = convert_model(family("bert"), tmp_path / "release", publish="q8_0").path
    assert "KL" not in (folder / "README.md").read_text() and "Q8_0" in gguf_types(*folder.glob("*.gguf")).values()


def test_nothing_is_lost_or_half_written(source, text, tmp_path, monkeypatch):
    (folder := tmp_path / "release").mkdir()
    (folder / "README.md").write_text("Mine")
    for dest, options, message in [
        (folder, {"evaluate": text}, "not empty"),
        (source, {"evaluate": text, "force": True}, "holds the source"),
        (tmp_path / "a", {}, "needs a text to measure on"),
        (tmp_path / "a", {"type": "q8_0"}, "neither type"),
        (tmp_path / "a", {"publish": "q4_0,q9"}, "each type to publish"),
        (tmp_path / "a.gguf", {}, "writes a folder"),
        (tmp_path / "a.gguf", {"publish": None, "evaluate": text}, "use compare"),
    ]:
        with pytest.raises(gemma3n.Error, match=message):
            convert_model(source, dest, **{"publish": "q4_0"} | options)
    monkeypatch.setattr(model_card, "compare", None)
    assert convert_model(source, tmp_path / "a", publish="q4_0", evaluate=text, dry_run=True).size
    with pytest.raises(TypeError):
        convert_model(source, folder, publish="q4_0", evaluate=text, force=True)
    assert [path.read_text() for path in folder.iterdir()] == ["Mine"] and not (tmp_path / "a").exists()


@pytest.mark.parametrize("name", ["gemma", "chatml", "gemma4", "gemma4-large"])
def test_the_modelfiles_template_writes_the_models_own_chats(name):
    checkpoint = open_checkpoint(gemma3n.load("demo").runtime.origin.path)
    checkpoint.chat_template = own = ChatTemplate.find(name)
    theirs = ChatTemplate(to_jinja(modelfile("m.gguf", checkpoint).split('"""')[1]))
    turns = [{"role": role, "content": f"Turn {n}"} for n, role in enumerate(["system", *["user", "assistant"] * 3])]
    for chat in (turns[1:2], turns[:2], turns[1:6], turns[:6]):
        assert theirs.render(chat) == own.render(chat)


def test_several_models_get_the_figures_that_each_gets_alone(source, text, tmp_path, capsys):
    paths = [convert_model(source, tmp_path / f"{mix}.gguf", type=mix).path for mix in ("q8_0", "q4_0")]
    flags = ["-f", text, "--chunks", 1, "--layers"]
    together = compared(capsys, source, *paths, *flags)
    assert together == [compared(capsys, source, path, *flags)[0] for path in paths]
    assert all(0 < each["kl_divergence_error"] < each["kl_divergence"] / 3 for each in together)


def test_the_standard_error_allows_for_neighbours_being_alike():
    torch.manual_seed(0)
    trials = torch.randn(300, 512, dtype=torch.float64).repeat_interleave(8, 1)
    estimated = sum(map(standard_error, trials)) / len(trials)
    assert estimated == pytest.approx(trials.mean(1).std().item(), rel=0.1)


def test_publishing_again_leaves_nothing_stale_and_follows_the_overrides(source, tmp_path):
    options = {"publish": "f32", "evaluate": [{"text": prose()[:200]}], "force": True}
    folder = convert_model(source, tmp_path / "release", split_max_size="200K", **options).path
    assert len(list(folder.glob("*.gguf"))) > 1 and "ollama create" not in (folder / "README.md").read_text("utf-8")
    (source / "LICENSE").write_text("New terms")
    keys = {"general.license": "mit", "llama.rope.freq_base": 3.0, "general.sampling.temp": 0.25}
    result = convert_model(source, folder, override_kv=keys, **options)
    assert sorted(folder.iterdir()) == sorted(result.files) and (folder / "LICENSE").read_text() == "New terms"
    card = ModelCard.load(folder / "README.md")
    assert card.data.license == "mit" and "| 0.0000 ± 0.0000 |" in card.text and "GPTQ" not in card.text
    assert "PARAMETER temperature 0.25" in (folder / "Modelfile").read_text()


def test_only_an_unchanged_model_from_the_hub_counts_as_its_quantization(source, tmp_path, monkeypatch):
    (source / "README.md").write_text("---\nsource_url: https://huggingface.co/first/model\n---\n")
    options = {"publish": "q8_0", "evaluate": [{"text": prose()[:200]}]}
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.commit({path.name: path.read_bytes() for path in source.iterdir()})
        plain = convert_model("owner/repo", tmp_path / "plain", **options).path
        sliced = convert_model("owner/repo", tmp_path / "sliced", prune_layers=[1], **options).path
    plain, sliced = (ModelCard.load(folder / "README.md") for folder in (plain, sliced))
    assert (plain.data.base_model, plain.data.get("base_model_relation")) == (["owner/repo"], "quantized")
    assert "first/model" in plain.text and "Sliced" in sliced.text and not sliced.data.get("base_model_relation")
