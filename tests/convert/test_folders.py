"""Hugging Face folders, as every program leaves them."""

import codecs
import json
import shutil

import pytest
import torch
import transformers
from checkpoints import (
    edit_json,
    make_multimodal,
    random_ids,
    reference,
    reference_logits,
    relative_error,
    save_folder,
)
from conversions import transformers_logits
from safetensors.torch import load_file, save_file

import gemma3n

INDEX = "model.safetensors.index.json"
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


@pytest.mark.parametrize(
    "prefix",
    [
        "model.language_model.language_model.language_model.",
        "language_model.model.",
        "base_model.model.model.",
        "module.model.",
        "_orig_mod.model.",
    ],
)
def test_prefixes_that_wrappers_leave(folder, prefix):
    tower = {f"{prefix}vision_tower.layers.0.weight": torch.ones(3)}
    rewrite(folder, lambda tensors: tower | {prefix + name.removeprefix("model."): t for name, t in tensors.items()})
    assert_right(folder)


def test_a_wrapper_around_each_layer(folder):
    rewrite(
        folder, lambda tensors: {n.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): t for n, t in tensors.items()}
    )
    assert_right(folder)


def test_foreign_and_doubled_names_are_quoted(folder):
    rewrite(folder, lambda tensors: tensors | {f"module.{name}": t.clone() for name, t in tensors.items()})
    with pytest.raises(gemma3n.BadCheckpoint, match=r"two models: it has both model\..* and module\.model\."):
        gemma3n.load(folder)
    rewrite(folder, lambda tensors: {f"student.{name}": tensor for name, tensor in tensors.items()})
    with pytest.raises(gemma3n.BadCheckpoint, match=r"One of them is student\.model\.layers\."):
        gemma3n.load(folder)


@pytest.fixture
def sharded(tmp_path):
    """A folder of several shards, and its index's map from tensors to shards."""
    save_folder("gemma3n", tmp_path, max_shard_size="600KB")
    return tmp_path, json.loads((tmp_path / INDEX).read_text())["weight_map"]


def test_complete_shards_load_whatever_the_index_says(sharded):
    folder, weight_map = sharded
    for stale_shard in ("model-00001-of-00009.safetensors", "model.safetensors", min(weight_map.values())):
        edit_json(folder / INDEX, weight_map=dict.fromkeys(weight_map, stale_shard))
        assert_right(folder)
    (folder / INDEX).unlink()
    assert_right(folder)
    (folder / max(weight_map.values())).unlink()
    with pytest.raises(gemma3n.ModelNotFound, match="only some of the model's shards"):
        gemma3n.load(folder)


def test_old_shards_do_not_stand_in_for_a_download_that_has_begun(sharded):
    folder, weight_map = sharded
    edit_json(
        folder / INDEX, weight_map={n: f"model-0000{i % 9 + 1}-of-00009.safetensors" for i, n in enumerate(weight_map)}
    )
    shutil.copy(folder / min(weight_map.values()), folder / "model-00001-of-00009.safetensors")
    with pytest.raises(gemma3n.ModelNotFound, match=r"model-00002-of-00009\.safetensors is missing"):
        gemma3n.load(folder)


@pytest.mark.parametrize(
    "stale",
    [
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"quantization": {"group_size": 64, "bits": 4}},
        {"intermediate_size": [96] * 8, "activation_sparsity_pattern": [0.95, 0.7] + [0.0] * 6},
        {"bos_token_id": -1, "eos_token_id": [-1, 1]},
    ],
    ids=lambda stale: next(iter(stale)),
)
def test_stale_config_entries_are_passed_over_and_not_handed_on(folders, folder, tmp_path, stale):
    edit_json(folder / "config.json", **stale)
    assert_right(folder)
    copy = gemma3n.convert_model(folder, tmp_path / "copy").path
    assert relative_error(transformers_logits(copy, IDS), EXPECTED) < 1e-4
    assert not any(key.startswith("quantization") for key in json.loads((copy / "config.json").read_text()))


def test_weights_that_another_library_quantized_are_refused(folder):
    rewrite(folder, lambda tensors: tensors | {"model.layers.0.mlp.up_proj.weight": torch.ones(96, 8).to(torch.uint8)})
    with pytest.raises(gemma3n.UnsupportedModel, match=r"up_proj\.weight is U8"):
        gemma3n.load(folder)
    edit_json(folder / "config.json", quantization_config={"bits": 4})
    with pytest.raises(gemma3n.UnsupportedModel, match="quantized by another library"):
        gemma3n.load(folder)
