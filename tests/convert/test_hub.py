"""Models by name or address: what is fetched, and what serves when the hub does not."""

import shutil
from pathlib import Path

import pytest
import torch
from checkpoints import (
    edit_json,
    gguf_contents,
    make_multimodal,
    random_ids,
    reference_logits,
    relative_error,
    write_gguf,
)
from conversions import gguf_metadata, our_logits
from families import save_folder
from hub_server import go_offline, serving
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import save

import gemma3n
from gemma3n.api.cli import main
from gemma3n.convert import open_checkpoint

IDS = random_ids(20)
Q4, Q8 = "m-Q4_K_M.gguf", "m-Q8_0.gguf"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The bytes of a small GGUF. With a version, they are another file's."""
    data = write_gguf(tmp_path_factory.mktemp("hub") / "m.gguf", *gguf_contents("llama")).read_bytes()
    return lambda version=0: data + bytes(version)


def files_of(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


def opened(source, revision=None):
    """(commit, path in the repository) of what a name loads."""
    parts = open_checkpoint(source, revision).path.parts
    commit, *path = parts[parts.index("snapshots") + 1 :]
    return commit, "/".join(path)


def assert_right(source):
    assert relative_error(our_logits(source, IDS), reference_logits("gemma3n", IDS)) < 1e-4


@pytest.mark.parametrize("source", ["models/missing.gguf", "./owner/repo", "no-such-model", "a" * 5000, "", None])
def test_a_missing_path_is_not_looked_up_on_the_hub(source, hub):
    with pytest.raises((gemma3n.ModelNotFound, gemma3n.InvalidArgument), match='"demo"'):
        gemma3n.load(source)
    assert hub.requests == 0


def test_the_hub_gives_only_the_text_model(hub, folders, tmp_path, caplog):
    make_multimodal(folder := shutil.copytree(folders["gemma3n"], tmp_path / "model"))
    hub.commit(files_of(folder) | dict.fromkeys(["README.md", "modeling.py", "pytorch_model.bin"], b"x"))
    assert_right("owner/repo")
    not_json = [name for name in hub.fetched if not name.endswith(".json")]
    assert not_json == ["README.md", "tokenizer.model", "model-00002-of-00002.safetensors"]  # the card has the licence
    assert "Downloading owner/repo (2 MB)" in caplog.text
    go_offline()
    assert_right("owner/repo")


def test_a_stale_index_and_config_on_the_hub(hub, folders, tmp_path):
    make_multimodal(folder := shutil.copytree(folders["gemma3n"], tmp_path / "model"))
    edit_json(folder / "config.json", quantization_config={"bits": 4})
    stale = {"model.embed_tokens.weight": "model-00001-of-00005.safetensors"}
    edit_json(folder / "model.safetensors.index.json", weight_map=stale)
    packed = save({"model.embed_tokens.weight": torch.ones(4, 4, dtype=torch.uint8)})
    hub.commit(files_of(folder) | {"model.safetensors": packed})
    with pytest.raises(gemma3n.UnsupportedModel, match="quantized by another library"):
        gemma3n.load("owner/repo")
    assert hub.fetched == ["config.json"]
    hub.commit(files_of(folder))
    assert_right("owner/repo")
    go_offline()
    assert_right("owner/repo")


def test_the_hub_gives_only_the_chosen_quantization(hub, tmp_path):
    (split := tmp_path / "split").mkdir()
    write_gguf(split / "m-F16.gguf", *gguf_contents("gemma3n"), split=100)
    decoys = dict.fromkeys(["m-BF16.gguf", "mmproj-F16.gguf", "m-Q4_K_S.gguf", "config.json"], b"x")
    whole = write_gguf(tmp_path / Q4, *gguf_contents("gemma3n")).read_bytes()
    hub.commit(files_of(split, "F16/") | decoys | {Q4: whole})
    assert_right("owner/repo")
    assert_right("owner/repo:f16")
    assert hub.fetched == [Q4, "F16/m-F16-00001-of-00002.gguf", "F16/m-F16-00002-of-00002.gguf"]
    assert_right("hf.co/owner/repo/blob/main/F16/m-F16-00002-of-00002.gguf")
    with pytest.raises(gemma3n.ModelNotFound, match=r"no model matches Q2_K.*m-BF16, m-Q4_K_M, m-Q4_K_S"):
        gemma3n.load("owner/repo:Q2_K")
    go_offline()
    assert_right("owner/repo:Q4_K_M")
    with pytest.raises(gemma3n.DownloadFailed, match="offline"):
        gemma3n.load("owner/repo:BF16")


def test_without_q4_k_m_the_nearest_size_up_is_chosen_and_then_the_nearest_down(hub, model):
    quants = ["Q4_K_M", "Q4_0", "Q5_K_M", "Q8_0", "bf16", "f32", "Q3_K_M", "UD-IQ2_M", "mine"]
    for first, quant in enumerate(quants):
        hub.commit({f"m-{each}.gguf": model() for each in quants[first:]})
        assert opened("owner/repo")[1] == f"m-{quant}.gguf"
    hub.commit(dict.fromkeys(["big-Q5_0.gguf", "small-Q5_0.gguf", "big-F16.gguf"], model()), "two")
    with pytest.raises(gemma3n.ModelNotFound, match=r"several models.*from: big-Q5_0, small-Q5_0$"):
        gemma3n.load("owner/repo@two")


def test_names_as_people_paste_them(hub, model, folders):
    old = hub.commit({Q4: model(), Q8: model()}, "v1.0")
    proposed = hub.commit({Q4: model(), Q8: model()}, "refs/pr/3")
    main = hub.commit({Q4: model(), Q8: model(), "a b.gguf": model()} | files_of(folders["llama"], "hf/"))
    site = "https://huggingface.co/owner/repo"
    expected = {
        "owner/repo": (main, Q4),
        "hf.co/owner/repo:Q8_0": (main, Q8),
        "hf.co/owner/repo:latest": (main, Q4),
        f"hf://owner/repo/{Q8}": (main, Q8),
        f"hf://owner/repo@v1.0/{Q8}": (old, Q8),
        f" {site}/\n": (main, Q4),
        f"{site}?library=transformers#usage": (main, Q4),
        f"{site}?show_file_info={Q8}": (main, Q8),
        f"{site}/tree/v1.0": (old, Q4),
        f"{site}/tree/main/hf": (main, "hf"),
        f"{site}/blob/main/hf/config.json": (main, "hf"),
        f"{site}/blob/main/a%20b.gguf": (main, "a b.gguf"),
        f"{site}/blob/refs%2Fpr%2F3/{Q8}": (proposed, Q8),
        f"{site}/tree/refs/pr/3": (proposed, Q4),
        f"{site}/resolve/{old}/{Q8}?download=true": (old, Q8),
        f"owner/repo@{old[:7]}": (old, Q4),
        "owner/repo@refs/pr/3:Q8_0": (proposed, Q8),
        "owner/repo:Q8_0@v1.0": (old, Q8),
    }
    assert {name: opened(name) for name in expected} == expected
    go_offline()
    assert {name: opened(name) for name in expected} == expected


def test_a_revision_given_beside_the_name(hub, model, tmp_path, capsys):
    metadata, tensors = gguf_contents("llama")
    tagged = write_gguf(tmp_path / "v1.gguf", metadata | {"general.version": "1"}, tensors)
    hub.commit({Q4: tagged.read_bytes()}, "v1")
    hub.commit({Q4: model()})
    copy = gemma3n.convert_model("owner/repo", tmp_path / "copy.gguf", revision="v1").path
    path = gemma3n.load("owner/repo", revision="v1").runtime.origin.path
    assert path.read_bytes() == tagged.read_bytes()
    assert main(["inspect", "owner/repo", "--revision", "v1"]) == 0 and str(path) in capsys.readouterr().out
    assert gguf_metadata(copy)["general.version"][0] == "1"
    for source, revision, message in [
        ("owner/repo", "v2", "no branch, tag or commit named v2"),
        ("owner/repo@main", "v1", "Leave one out"),
        ("owner/repo", "../x", "a revision is the name of"),
        ("owner/repo", 1, "a revision is the name of"),
        (Path(tagged), "v1", "only a model on Hugging Face has revisions"),
        ("https://huggingface.co/datasets/owner/repo", None, "not the address of a model"),
        ("hf.co/owner", None, "not the address of a model"),
    ]:
        with pytest.raises(gemma3n.Error, match=message):
            open_checkpoint(source, revision)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [((401, "GatedRepo"), "is gated.*hf auth login"), ((401, "RepoNotFound"), "neither a local path nor a model")],
)
def test_a_refusal_is_explained_and_spares_what_was_downloaded(hub, model, caplog, refusal, message):
    commit = hub.commit({Q4: model(), Q8: model(1)})
    opened("owner/repo")
    hub.refusal = refusal
    assert opened("owner/repo") == (commit, Q4) and "Using the earlier download" in caplog.text
    with pytest.raises(gemma3n.Error, match=message):
        gemma3n.load("owner/repo:Q8_0")


def test_a_newer_commit_hides_no_download(hub, model):
    first = hub.commit({Q4: model(), "m-F16.gguf": model(1)})
    assert [opened(name)[0] for name in ("owner/repo", "owner/repo:F16")] == [first, first]
    second = hub.commit({Q4: model(2), Q8: model(3)})
    assert opened("owner/repo:Q8_0") == (second, Q8)
    assert opened("owner/repo:F16") == (first, "m-F16.gguf")
    go_offline()
    assert opened("owner/repo") == (first, Q4)


@pytest.mark.parametrize("form", ["split", "folder"])
def test_a_cut_update_leaves_the_whole_download_in_use(hub, folders, tmp_path, form):
    (split := tmp_path / "split").mkdir()
    write_gguf(split / "m.gguf", *gguf_contents("llama"), split=12)
    files = files_of(split if form == "split" else folders["llama"])
    last = "m-00002-of-00002.gguf" if form == "split" else "model.safetensors"
    first = hub.commit(files)
    opened("owner/repo")
    second, hub.cut = hub.commit(files | {last: files[last][:-4] + bytes(4)}), [last]
    assert opened("owner/repo")[0] == first
    hub.refusal = (401, "RepoNotFound")
    assert opened("owner/repo")[0] == first
    hub.refusal, hub.cut = None, []
    assert opened("owner/repo")[0] == second
    go_offline()
    assert opened("owner/repo")[0] == second


def test_another_revision_never_stands_in(hub, model):
    hub.commit({Q8: model()}, "other")
    main = hub.commit({Q4: model(1), Q8: model(2)})
    opened("owner/repo@other")
    opened("owner/repo")
    go_offline()
    for name in ("owner/repo:Q8_0", "owner/repo@other:Q4_K_M", "owner/repo@v9", f"owner/repo@{main}:Q8_0"):
        with pytest.raises(gemma3n.DownloadFailed):
            gemma3n.load(name)


def test_offline_a_name_gives_what_it_gave_last(hub, model):
    for files in ({Q4: model()}, {Q8: model(1)}):
        expected = (hub.commit(files), *files)
        assert opened("owner/repo") == expected
    go_offline()
    assert opened("owner/repo") == expected


def test_a_tag_at_the_same_commit_hides_no_download(hub, model):
    first = hub.refs["v1"] = hub.commit({Q4: model()})
    assert opened("owner/repo") == opened("owner/repo@v1") == (first, Q4)
    hub.commit({Q4: model(1)})
    hub.cut = [Q4]
    assert opened("owner/repo") == (first, Q4)


def test_the_choices_in_a_folder_can_be_named(hub, model):
    hub.commit(dict.fromkeys([Q4, f"a/{Q4}", "a/n-Q4_K_M.gguf"], model()))
    with pytest.raises(gemma3n.ModelNotFound, match="owner/repo@main:NAME, from: a/m-Q4_K_M, "):
        opened("hf.co/owner/repo/tree/main/a")
    assert opened("owner/repo:a/m-Q4_K_M")[1] == f"a/{Q4}"


def test_a_commit_that_was_loaded_by_its_hash_never_stands_in_for_a_branch(hub, model):
    proposal = hub.commit({Q8: model()}, "other")
    hub.commit({Q4: model(1), Q8: model(2)})
    opened(f"owner/repo@{proposal}")
    opened("owner/repo")
    go_offline()
    with pytest.raises(gemma3n.DownloadFailed):
        gemma3n.load("owner/repo:Q8_0")


def test_other_programs_find_our_download_offline(hub, model):
    hub.commit({Q4: model()})
    assert open_checkpoint("owner/repo").path == Path(hf_hub_download("owner/repo", Q4, local_files_only=True))


def test_an_embedder_that_was_fetched_without_its_pooling_does_not_load_offline(hub, tmp_path):
    files = files_of(save_folder("bert", tmp_path / "bert"))
    hub.commit(files | {"modules.json": b"[]"})
    for file in files:
        hf_hub_download("owner/repo", file)
    go_offline()
    with pytest.raises(gemma3n.DownloadFailed, match="offline"):
        gemma3n.load("owner/repo")


@pytest.mark.parametrize(
    ("wanted", "meant", "others"),
    [
        ("Q4_0", "gemma-4-E2B_q4_0-it", ["gemma-4-E2B-it-mmproj"]),
        ("Q4_0", "gemma-3_Q4_0_it", ["gemma-3_Q4_0_4_8"]),
        ("Q4_K_M", "m-Q4_K_M-imatrix", ["m-Q4_K_S-imatrix", "m-BF16.imatrix"]),
        ("Q4_K_M", "m-Q4_K_M", ["m-Q4_K_M-imat"]),
        ("imat", "m-imat-Q4_K_M", ["m-Q4_K_M"]),
        ("Q4_K_M", "Q4_K_M/m", ["Q8_0/m"]),
        ("Q6_K", "m-Q6_K-it", ["m-Q6_K_L-it", "m-UD-Q6_K_XL"]),
        ("Q4_0", "m-q4_0-unquantized.Q4_0-it", ["m-q4_0-unquantized.Q8_0"]),
        ("f16", "m.fp16", ["m.bf16"]),
        ("UD-Q4_K_XL", "m-UD-Q4_K_XL-it", ["m-Q4_K_XL-it"]),
        ("Q8_0", "m-Q8_0-it", ["MTP/m-Q8_0-MTP", "m-assistant-Q8_0", "mmproj-Q8_0"]),
        ("MTP", "MTP/m-Q8_0-MTP", ["m-Q8_0"]),
        ("latest", "m_q4_0-it", ["m-BF16", "m_q8_0-it", "mtp-m-Q4_K_M"]),
    ],
)
def test_a_type_is_found_wherever_publishers_put_it(hub, model, wanted, meant, others):
    hub.commit({f"{stem}.gguf": model() for stem in (meant, *others)})
    assert opened(f"owner/repo:{wanted}")[1] == f"{meant}.gguf"


@pytest.mark.parametrize(
    ("wanted", "stem"), [("Q4_K", "m-Q4_K_M"), ("Q4_0", "m-q4_0-unquantized.Q8_0"), ("F16", "m-BF16")]
)
def test_another_type_is_not_taken_for_the_one_asked_for(hub, model, wanted, stem):
    hub.commit({f"{stem}.gguf": model()})
    with pytest.raises(gemma3n.ModelNotFound, match="no model matches"):
        opened(f"owner/repo:{wanted}")


def test_a_rejected_token_spares_public_models_and_is_named_for_the_others(hub, model, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    hub.token_problem = 'User Access Token "laptop" is expired'
    commit = hub.commit({Q4: model()})
    assert opened("owner/repo") == (commit, Q4)
    with pytest.raises(gemma3n.DownloadFailed, match=r"rejects your token .*laptop.* is expired.*hf auth login"):
        opened("owner/private")


@pytest.mark.parametrize("request_number", range(4))
def test_a_busy_hub_is_asked_again(hub, model, request_number):
    commit = hub.commit({Q4: model()})
    hub.busy = {request_number + 1}
    assert opened("owner/repo") == (commit, Q4) and hub.requests > request_number + 1


def test_a_hub_that_stays_busy_is_given_up_and_not_waited_for_if_the_model_is_here(hub, model):
    commit = hub.commit({Q4: model(), Q8: model(1)})
    opened("owner/repo")
    hub.requests, hub.busy = 0, range(100)
    assert opened("owner/repo") == (commit, Q4) and hub.requests == 1
    with pytest.raises(gemma3n.DownloadFailed, match="503"):
        opened("owner/repo:Q8_0")
