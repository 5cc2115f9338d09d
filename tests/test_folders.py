"""Hugging Face folders, local and from a stand-in for the hub."""

import codecs
import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from checkpoints import (
    S,
    edit_json,
    gguf_contents,
    random_ids,
    reference,
    reference_logits,
    relative_error,
    save_folder,
    unused_kv,
    write_gguf,
)
from huggingface_hub.hf_api import RepoSibling
from safetensors.torch import load_file, save_file

import gemma3n

IDS = random_ids(20)
EXPECTED = reference_logits("gemma3n", IDS)


def assert_right(source):
    lm = gemma3n.load(source, dtype=torch.float32)
    assert relative_error(lm.context().decode(IDS, logits="all"), EXPECTED) < 1e-4
    return lm


@pytest.fixture
def folder(folders, tmp_path):
    return shutil.copytree(folders["gemma3n"], tmp_path / "model")


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    path.unlink()
    save_file(tensors, path)


def make_multimodal(folder):
    """Google's layout: nested config in the launch-era spelling, unused K/V, and a shard with no text tensors."""
    text = json.loads((folder / "config.json").read_text())
    del text["rope_parameters"]
    text |= {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": None, "query_pre_attn_scalar": 256}
    text |= {"intermediate_size": 96, "layer_types": [*text["layer_types"], S, S]}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3n", "text_config": text, "vision_config": {}}))
    tensors = load_file(folder / "model.safetensors") | unused_kv("gemma3n", 1.0)
    shards = {
        "model-00001-of-00002.safetensors": {"model.vision_tower.layers.0.weight": torch.ones(3)},
        "model-00002-of-00002.safetensors": {"model.audio_tower.steps": torch.ones(3).long()}
        | {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()},
    }
    for name, shard in shards.items():
        save_file(shard, folder / name)
    (folder / "model.safetensors").unlink()
    edit_json(folder / "model.safetensors.index.json", weight_map={k: name for name in shards for k in shards[name]})


def test_multimodal_folder(folder):
    make_multimodal(folder)
    assert_right(folder)


def test_constants_in_their_older_spelling(folders, tmp_path):
    folder = shutil.copytree(folders["gemma3"], tmp_path / "old")
    constants = {"rope_theta": 5e3, "rope_local_base_freq": 300.0, "query_pre_attn_scalar": 100, "rms_norm_eps": 1e-3}
    edit_json(folder / "config.json", rope_parameters=None, **constants)
    ids = torch.tensor([random_ids(20)])
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    assert relative_error(gemma3n.load(folder, dtype=torch.float32).model(ids), expected) < 1e-4


def test_bare_text_model(folder):
    rewrite(folder, lambda tensors: {name.removeprefix("model."): tensor for name, tensor in tensors.items()})
    assert_right(folder)


def test_shards_and_any_path_into_the_folder(tmp_path):
    save_folder("gemma3n", tmp_path, max_shard_size="600KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    for source in (tmp_path, str(tmp_path), shards[1], tmp_path / "config.json", tmp_path / "tokenizer.model"):
        assert_right(source)
    shards[1].unlink()
    with pytest.raises(gemma3n.ModelNotFound, match=f"{shards[1].name} is missing"):
        gemma3n.load(tmp_path)


@pytest.mark.parametrize("encode", [lambda text: codecs.BOM_UTF8 + text.encode(), lambda text: text.encode("utf-16")])
def test_files_saved_on_windows(folder, exact, encode):
    (folder / "chat_template.jinja").write_text(
        json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(encode(path.read_text().replace("\n", "\r\n")))
    messages = [{"role": "user", "content": "hi"}]
    assert assert_right(folder).encode_chat(messages) == exact.encode_chat(messages)


def test_an_explicit_head_is_honoured(folder):
    table = reference("gemma3n").lm_head.weight.detach()
    rewrite(folder, lambda tensors: tensors | {"lm_head.weight": table.clone()})
    model = assert_right(folder).model
    assert model.lm_head.weight is model.embed_tokens.weight
    rewrite(folder, lambda tensors: tensors | {"lm_head.weight": -table})
    assert relative_error(gemma3n.load(folder, dtype="float32").context().decode(IDS, logits="all"), -EXPECTED) < 1e-4


def test_bfloat16_weights_stay_as_stored_unless_float32_is_asked_for(folder):
    rewrite(folder, lambda tensors: {name: tensor.bfloat16() for name, tensor in tensors.items()})
    fast, exact = gemma3n.load(folder), gemma3n.load(folder, dtype=torch.float32)
    assert (fast.model.lm_head.weight.dtype, exact.model.lm_head.weight.dtype) == (torch.bfloat16, torch.float32)
    assert exact.model.embed_tokens_per_layer.weight.dtype == torch.bfloat16
    assert relative_error(fast.context().decode(IDS), exact.context().decode(IDS)) < 5e-3


def test_without_a_tokenizer_only_ids_work(folder):
    (folder / "tokenizer.model").unlink()
    with pytest.raises(gemma3n.ModelNotFound, match="has no tokenizer"):
        assert_right(folder).generate("hi")


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"", "is empty"),
        ("model.safetensors", LFS_POINTER, "Git LFS pointer"),
        ("model.safetensors", b"<html>", "saved web page"),
        ("model.safetensors", slice(-100), "truncated"),
        ("model.safetensors", None, "model.safetensors is missing"),
        ("tokenizer.model", LFS_POINTER, "Git LFS pointer"),
        ("tokenizer.model", slice(1001), "tokenizer .* is damaged"),
        ("tokenizer.json", b'{"model": 3}', "tokenizer .* is damaged"),
        ("config.json", slice(100), "not valid JSON"),
        ("config.json", b"[]", "JSON object"),
        ("config.json", b"[" * 100_000, "not valid JSON"),
        ("config.json", {"model_type": "qwen2"}, "architecture 'qwen2'"),
        ("config.json", {"hidden_size": "wide"}, "hidden_size must be a whole number"),
        ("config.json", {"hidden_size": 32}, r"embed_tokens.weight has shape \[496, 64\], not \[496, 32\]"),
        ("config.json", {"num_kv_shared_layers": 0}, "lacks the tensor layers.4.self_attn.k_proj.weight and 5 more"),
        ("config.json", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("config.json", {"attention_bias": True}, "sets attention_bias"),
        ("config.json", {"rope_scaling": {"rope_type": "yarn"}}, "yarn RoPE scaling"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantized by another library"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_fail_at_open(folder, name, content, message):
    if content is None:
        (folder / name).unlink()
    elif isinstance(content, dict):
        edit_json(folder / name, **content)
    else:
        (folder / name).write_bytes((folder / name).read_bytes()[content] if isinstance(content, slice) else content)
    with pytest.raises(gemma3n.Error, match=message):
        gemma3n.load(folder)


def test_pickles_adapters_and_stray_shards_are_refused(folder, tmp_path):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(gemma3n.UnsupportedModel, match="never loaded"):
        gemma3n.load(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={"model.embed_tokens.weight": "../x.safetensors"})
    with pytest.raises(gemma3n.BadCheckpoint, match="not a safetensors file beside it"):
        gemma3n.load(folder)
    edit_json(tmp_path / "adapter_config.json", r=8)
    with pytest.raises(gemma3n.BadCheckpoint, match="LoRA adapter"):
        gemma3n.load(tmp_path)


@pytest.mark.parametrize("source", ["models/missing.gguf", "./owner/repo", "no-such-model", "a" * 5000, "", None])
def test_a_missing_path_is_not_looked_up_on_the_hub(source, hub):
    with pytest.raises((gemma3n.ModelNotFound, gemma3n.InvalidArgument), match='"demo"'):
        gemma3n.load(source)
    assert hub.listings == 0


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `hub.repo` as owner/repo, into a cache that is laid out like the real one."""
    hub = SimpleNamespace(repo=tmp_path / "remote", fetched=[], listings=0, failure=None)
    root = tmp_path / "cache/models--owner--repo"
    (root / "refs").mkdir(parents=True)
    hub.repo.mkdir()

    def model_info(_, repo, files_metadata, timeout):
        assert files_metadata and timeout <= 30  # a silent hub must not block a cached model
        hub.listings += 1
        if hub.failure:
            raise hub.failure
        files = [path for path in hub.repo.rglob("*") if path.is_file()]
        return SimpleNamespace(siblings=[RepoSibling(str(p.relative_to(hub.repo)), p.stat().st_size) for p in files])

    def download(repo, name):
        hub.fetched.append(name)
        (root / "refs/main").write_text("abc")
        (root / "snapshots/abc" / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(hub.repo / name, root / "snapshots/abc" / name)

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return hub


def test_the_hub_gives_only_the_text_model(hub, folder, capsys):
    make_multimodal(folder)
    shutil.copytree(folder, hub.repo, dirs_exist_ok=True)
    for extra in ("README.md", "modeling.py", "pytorch_model.bin"):
        (hub.repo / extra).write_text("x")
    assert_right("owner/repo")
    assert [name for name in hub.fetched if not name.endswith(".json")] == [
        "tokenizer.model",
        "model-00002-of-00002.safetensors",
    ]
    assert "Downloading owner/repo (2 MB)" in capsys.readouterr().err
    hub.failure = ConnectionError("no route")
    assert_right("owner/repo")


def test_the_hub_gives_only_the_chosen_quantization(hub):
    (hub.repo / "F16").mkdir()
    write_gguf(hub.repo / "F16/m-F16.gguf", *gguf_contents("gemma3n"), split=100)
    write_gguf(hub.repo / "m-Q4_K_M.gguf", *gguf_contents("gemma3n"))
    for decoy in ("m-BF16.gguf", "mmproj-F16.gguf", "m-Q4_K_S.gguf", "config.json"):
        (hub.repo / decoy).write_text("x")
    assert_right("owner/repo")
    assert_right("owner/repo:f16")
    assert hub.fetched == ["m-Q4_K_M.gguf", "F16/m-F16-00001-of-00002.gguf", "F16/m-F16-00002-of-00002.gguf"]
    with pytest.raises(gemma3n.ModelNotFound, match=r"no model matches Q2_K.*m-BF16, m-Q4_K_M, m-Q4_K_S"):
        gemma3n.load("owner/repo:Q2_K")
    hub.failure = ConnectionError("no route")
    assert_right("owner/repo:Q4_K_M")
    with pytest.raises(gemma3n.DownloadFailed, match="no route"):
        gemma3n.load("owner/repo:BF16")


@pytest.mark.parametrize(
    ("failure", "message"),
    [("GatedRepoError", "is gated.*hf auth login"), ("RepositoryNotFoundError", "neither a local path nor a model")],
)
def test_the_hubs_refusals_are_explained(hub, failure, message):
    hub.failure = getattr(huggingface_hub.errors, failure).__new__(getattr(huggingface_hub.errors, failure))
    with pytest.raises(gemma3n.Error, match=message):
        gemma3n.load("owner/repo")
