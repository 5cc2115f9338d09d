"""Conversion in each direction: weights, configs, tokenizers and settings."""

import json
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from checkpoints import (
    BOS,
    END_OF_TURN,
    EOS,
    SHAPES,
    TEMPLATE,
    edit_json,
    gguf_contents,
    random_ids,
    reference_logits,
    relative_error,
    save_folder,
    tokenizer_model,
    unused_kv,
    write_gguf,
)
from conversions import (
    TEXTS,
    folder_bits,
    folder_weights,
    gguf_metadata,
    gguf_tensors,
    gguf_values,
    ignore_caveats,
    our_logits,
    prose,
    save_model,
    transformers_logits,
)
from places import ROOT
from safetensors.torch import save_file

import gemma3n
from gemma3n import convert_model

pytestmark = ignore_caveats
IDS = random_ids(24)
ONE_OF_EACH = ["gemma3n", "gemma3n-odd", "gemma3", "llama", "llama3"]
CHAT = [{"role": "user", "content": "the dog"}]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_folder_gives_the_gguf_that_the_gguf_package_describes(folders, tmp_path, name):
    result = convert_model(folders[name], tmp_path / "m.gguf")
    assert result.files == (result.path,) == (tmp_path / "m.gguf",) and result.size == result.path.stat().st_size
    metadata, tensors = gguf_contents(name)
    written, keys = gguf_values(result.path), gguf_metadata(result.path)
    assert written.keys() == tensors.keys()
    for key, values in tensors.items():  # its unused K and V are NaN, and ours are zeros
        np.testing.assert_allclose(written[key], np.nan_to_num(values), rtol=1e-6 * (key == "rope_freqs.weight"))
    del metadata["tokenizer.ggml.token_type"], metadata["tokenizer.ggml.scores"]
    if name.startswith("gemma3n"):  # llama.cpp would miscompute these shapes
        metadata["general.architecture"] += "-for-gemma3n-only"
    for key, value in metadata.items():
        if key.endswith("feed_forward_length") and len(set(np.atleast_1d(value))) == 1:
            value = np.max(value)
        assert keys[key][0] == pytest.approx(value), key
    assert relative_error(our_logits(result.path, IDS), reference_logits(name, IDS)) < 1e-4


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_transformers_runs_the_folder_made_from_a_gguf(tmp_path, name):
    convert_model(write_gguf(tmp_path / "m.gguf", *gguf_contents(name)), tmp_path / "hf")
    assert relative_error(transformers_logits(tmp_path / "hf", IDS), reference_logits(name, IDS)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["gemma3n", "gemma3", "llama"])
def test_there_and_back_is_bit_exact(tmp_path, name, dtype):
    source = save_model(SHAPES[name], tmp_path / "source", dtype)
    weights = {key: weight.clone() for key, weight in folder_weights(source).items()}
    weights["model.norm.weight"][:2] = torch.tensor([1e-9, -0.0])  # lost in Gemma 3's weight + 1
    if name == "gemma3n" and dtype == torch.bfloat16:
        weights |= {key: weight.to(dtype) for key, weight in unused_kv(name, 0.5).items()}
    save_file(weights, source / "model.safetensors")
    convert_model(source, tmp_path / "a.gguf")
    convert_model(tmp_path / "a.gguf", tmp_path / "b.gguf")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    convert_model(tmp_path / "b.gguf", tmp_path / "back")
    assert folder_bits(tmp_path / "back") == folder_bits(source)
    before, after = (transformers.AutoConfig.from_pretrained(f).to_dict() for f in (source, tmp_path / "back"))
    differing = {key for key in before if before[key] != after[key]}
    assert differing <= {"_name_or_path", "eos_token_id", "pad_token_id"}


@pytest.mark.parametrize("dialect", ["current", "launch", "ollama"])
def test_every_dialect_keeps_its_bytes_and_its_tokens(tmp_path, dialect):
    metadata, tensors = gguf_contents("gemma3n", dialect)
    about = {"general.license": "gemma", "general.tags": ["a", "b"], "general.sampling.top_k": 7}
    source = write_gguf(tmp_path / "m.gguf", metadata | about, tensors, "Q4_0")
    copy = convert_model(source, tmp_path / "copy.gguf").path
    before, after, keys = gguf_tensors(source), gguf_tensors(copy), gguf_metadata(copy)
    for name, (kind, data) in before.items():
        if not np.isnan(tensors[name]).any() and name != "per_layer_token_embd.weight":
            assert after[name] == (kind, data)
    assert torch.equal(our_logits(copy, IDS), our_logits(source, IDS))
    assert {key: keys[key][0] for key in about} == about
    assert keys["tokenizer.ggml.model"][0] == "llama" and keys["gemma3n.attention.shared_kv_layers"] == (2, "UINT32")

    folder = convert_model(source, tmp_path / "hf").path
    assert relative_error(transformers_logits(folder, IDS), our_logits(source, IDS)) < 1e-4
    original = sentencepiece.SentencePieceProcessor(model_proto=tokenizer_model())
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = [BOS, *original.encode(text)]
        assert theirs.encode(text) == ids and theirs.decode(ids, skip_special_tokens=True) == text
        assert [gemma3n.load(path).tokenizer.encode(text) for path in (copy, folder)] == [ids, ids]
    assert theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"] == gemma3n.load(
        source
    ).encode_chat(CHAT)
    generation = transformers.GenerationConfig.from_pretrained(folder)
    assert (generation.eos_token_id, generation.top_k, generation.do_sample) == ([EOS, END_OF_TURN], 7, True)


def test_a_folder_that_transformers_saved_has_only_tokenizer_json(tmp_path):
    folder = save_folder("gemma3n", tmp_path / "hf")
    theirs = transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True)
    theirs.save_pretrained(folder)
    (folder / "tokenizer.model").unlink()
    edit_json(folder / "generation_config.json", temperature=0.7, top_p=0.9, eos_token_id=[EOS, 77], do_sample=True)
    path = convert_model(folder, tmp_path / "m.gguf").path
    lm, keys = gemma3n.load(path), gguf_metadata(path)
    for text in [*TEXTS, prose()[:3000]]:
        assert lm.tokenizer.encode(text) == theirs.encode(text)
    assert lm.tokenizer.stop_ids == {EOS, END_OF_TURN, 77} and keys["tokenizer.chat_template"][0] == TEMPLATE
    back = json.loads((convert_model(path, tmp_path / "back").path / "generation_config.json").read_text())
    assert (back["temperature"], back["top_p"], back["eos_token_id"]) == (0.7, 0.9, [EOS, END_OF_TURN, 77])


def byte_level_folder(folder, steps):
    pre, fast = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    fast.pre_tokenizer = pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False)])
    fast.decoder = tokenizers.decoders.ByteLevel()
    options = {"vocab_size": 490, "special_tokens": ["<p>", "<e>", "<b>"], "initial_alphabet": pre.ByteLevel.alphabet()}
    corpus = [prose()[:20_000], "22 " * 500]
    fast.train_from_iterator(corpus, tokenizers.trainers.BpeTrainer(show_progress=False, **options))
    save_folder("llama", folder)
    (folder / "tokenizer.model").unlink()
    (folder / "tokenizer_config.json").unlink()
    fast.save(str(folder / "tokenizer.json"))
    return fast


@pytest.mark.parametrize("splitter", ["gpt-2", "smollm"])
def test_byte_level_tokenizers(tmp_path, splitter):
    digits = tokenizers.pre_tokenizers.Digits(individual_digits=True)
    fast = byte_level_folder(tmp_path / "hf", [digits] * (splitter == "smollm"))
    path = convert_model(tmp_path / "hf", tmp_path / "m.gguf").path
    assert gguf_metadata(path)["tokenizer.ggml.pre"][0] == splitter
    theirs = transformers.AutoTokenizer.from_pretrained(convert_model(path, tmp_path / "back").path)
    for text in TEXTS:
        assert gemma3n.load(path).tokenizer.encode(text) == theirs.encode(text) == fast.encode(text).ids


def test_a_tokenizer_that_gguf_cannot_hold_is_not_passed_over(tmp_path):
    byte_level_folder(tmp_path / "odd", [tokenizers.pre_tokenizers.Punctuation()])
    with pytest.raises(gemma3n.UnsupportedModel, match="pre-tokenizer"):
        convert_model(tmp_path / "odd", tmp_path / "m.gguf")
    byte_level_folder(tmp_path / "lower", [])
    edit_json(tmp_path / "lower/tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(gemma3n.UnsupportedModel, match="other ids"):
        convert_model(tmp_path / "lower", tmp_path / "m.gguf")


@pytest.mark.filterwarnings("error:the tokenizer")
def test_a_tokenizer_like_llama_2s_prefixes_a_space(tmp_path):
    metadata, tensors = gguf_contents("llama")
    kinds = [1 if kind == 4 else kind for kind in metadata["tokenizer.ggml.token_type"]]  # none is user-defined
    metadata |= {"tokenizer.ggml.add_space_prefix": True, "tokenizer.ggml.token_type": kinds}
    source = write_gguf(tmp_path / "m.gguf", metadata, tensors)
    folder = convert_model(source, tmp_path / "hf").path
    again = convert_model(folder, tmp_path / "again.gguf").path
    ids = [BOS, *sentencepiece.SentencePieceProcessor(model_proto=tokenizer_model()).encode(" the dog")]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert theirs.encode("the dog") == gemma3n.load(again).tokenizer.encode("the dog") == ids
    assert theirs.decode(ids[1:]) == "the dog"


def test_the_text_model_is_taken_out_of_a_multimodal_folder(folders, tmp_path):
    folder = save_folder("gemma3n", tmp_path / "all")
    weights = {k.replace("model.", "model.language_model.", 1): v.clone() for k, v in folder_weights(folder).items()}
    save_file(weights | {"model.vision_tower.weight": torch.ones(9)}, folder / "model.safetensors")
    text_config = json.loads((folder / "config.json").read_text()) | {"altup_coef_clip": 5.0}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3n", "text_config": text_config}))
    text = convert_model(folder, tmp_path / "text").path
    assert folder_bits(text) == folder_bits(folders["gemma3n"])
    assert relative_error(transformers_logits(text, IDS), reference_logits("gemma3n", IDS)) < 1e-5
    assert (text / "tokenizer.model").read_bytes() == tokenizer_model()
    assert transformers.AutoConfig.from_pretrained(text).altup_coef_clip == 5.0


@pytest.mark.parametrize("change", [{"altup_correct_scale": False}, {"query_pre_attn_scalar": 5}])
def test_settings_that_llama_cpp_has_no_key_for(tmp_path, change):
    folder = save_folder("gemma3n" if "altup_correct_scale" in change else "gemma3", tmp_path / "hf")
    edit_json(folder / "config.json", **change)
    back = convert_model(convert_model(folder, tmp_path / "m.gguf").path, tmp_path / "back").path
    assert relative_error(transformers_logits(back, IDS), transformers_logits(folder, IDS)) < 1e-4


@pytest.mark.parametrize("dest", ["m.gguf", "hf"])
def test_shards_stay_within_their_size(folders, tmp_path, dest):
    result = convert_model(folders["gemma3n"], tmp_path / dest, split_max_size="400K")
    sizes = [path.stat().st_size for path in result.files]
    assert sum(sizes) == result.size and sum(size > 200_000 for size in sizes) > 3 and max(sizes) <= 400_000
    assert set(result.files) == {path for path in tmp_path.rglob("*") if path.is_file()}
    logits = transformers_logits(result.path, IDS) if dest == "hf" else our_logits(result.path, IDS)
    assert relative_error(logits, reference_logits("gemma3n", IDS)) < 1e-4
    if dest == "m.gguf":
        assert gguf_tensors(*result.files) == gguf_tensors(
            convert_model(result.files[1], tmp_path / "joined.gguf").path
        )
        assert not any(key.startswith("split.") for key in gguf_metadata(tmp_path / "joined.gguf"))


def test_overrides_keep_the_type_of_their_key(folders, tmp_path):
    overrides = {
        "general.name": "123",
        "llama.rope.freq_base": "500",
        "llama.context_length": "int:77",
        "tokenizer.ggml.add_bos_token": "false",
        "new.list": "[1, 2]",
        "new.text": "a=b",
    }
    keys = gguf_metadata(convert_model(folders["llama"], tmp_path / "m.gguf", override_kv=overrides).path)
    expected = [("123", "STRING"), (500, "FLOAT32"), (77, "UINT32"), (False, "BOOL"), ([1, 2], "INT32")]
    assert [keys[key] for key in overrides] == [*expected, ("a=b", "STRING")]
    convert_model(folders["llama"], tmp_path / "hf", override_kv={"max_position_embeddings": "77"})
    assert transformers.AutoConfig.from_pretrained(tmp_path / "hf").max_position_embeddings == 77


@pytest.mark.slow
def test_the_function_is_reached_in_any_order_of_imports_and_by_the_script(tmp_path):
    code = "import gemma3n.convert.conversion, gemma3n; assert callable(gemma3n.convert_model) and gemma3n.Conversion"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
    script = ROOT / "scripts/convert.py"
    subprocess.run([sys.executable, script, "demo", tmp_path / "hf"], check=True)
    assert relative_error(transformers_logits(tmp_path / "hf", IDS), our_logits("demo", IDS)) < 1e-4
