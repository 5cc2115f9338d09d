"""A converted tokenizer gives the same ids, or the conversion refuses."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers
from checkpoints import gguf_contents, tokenizer_model, write_gguf
from conversions import ignore_caveats
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, normalizers, pre_tokenizers

import gemma3n
from gemma3n import convert_model

pytestmark = ignore_caveats
SPACED = [" the dog", "the\x85dog", "a<table>b\nc"]


def edited(source, folder, **steps):
    """A copy of the folder, and its tokenizer with those steps replaced."""
    shutil.copytree(source, folder)
    fast = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, step in steps.items():
        setattr(fast, name, step)
    fast.save(str(folder / "tokenizer.json"))
    return fast


def assert_refused(folder, tmp_path):
    with pytest.raises(gemma3n.UnsupportedModel, match=r"other ids.*to a folder"):
        convert_model(folder, tmp_path / "m.gguf")
    assert not (tmp_path / "m.gguf").exists()


@pytest.mark.parametrize(
    ("name", "normalizer"),
    [
        ("deepseek", normalizers.NFKC()),
        ("deepseek", normalizers.Strip()),
        ("deepseek", normalizers.Replace("colour", "color")),
        ("bert", normalizers.BertNormalizer(handle_chinese_chars=False)),
        ("flan", normalizers.Lowercase()),
        ("e2b", normalizers.Sequence([normalizers.Nmt(), normalizers.Replace(" ", "▁")])),
    ],
)
def test_a_normalizer_that_gguf_lacks_is_refused(family, tmp_path, name, normalizer):
    edited(family(name), tmp_path / "hf", normalizer=normalizer)
    assert_refused(tmp_path / "hf", tmp_path)


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
def test_an_added_token_with_rules_of_its_own_is_refused(family, tmp_path, flag):
    fast = edited(family("deepseek"), tmp_path / "hf")
    fast.add_tokens([AddedToken("ing", **{flag: True})])
    fast.save(str(tmp_path / "hf/tokenizer.json"))
    assert_refused(tmp_path / "hf", tmp_path)


def test_transformers_tells_a_document_from_its_query_after_a_conversion(family, tmp_path):
    folder = convert_model(convert_model(family("reranker"), tmp_path / "m.gguf").path, tmp_path / "hf").path
    original = tokenizers.Tokenizer.from_file(str(family("reranker") / "tokenizer.json")).encode("a query", "a text")
    pair = transformers.AutoTokenizer.from_pretrained(folder)("a query", "a text")
    assert (pair["input_ids"], pair["token_type_ids"]) == (original.ids, original.type_ids)


def test_a_sentencepiece_model_that_normalizes_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders["llama"], tmp_path / "hf")
    model = sentencepiece_model_pb2.ModelProto.FromString(tokenizer_model())
    model.normalizer_spec.remove_extra_whitespaces = True
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    assert_refused(folder, tmp_path)


@pytest.mark.parametrize("like", ["Llama 2", "T5"])
def test_a_tokenizer_json_that_spaces_otherwise_than_sentencepiece_keeps_its_ids(family, tmp_path, like):
    if like == "T5":
        words = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
        fast = edited(family("flan"), tmp_path / "hf", pre_tokenizer=words)
    else:
        metadata, tensors = gguf_contents("llama")
        metadata["tokenizer.ggml.token_type"] = [1 if k == 4 else k for k in metadata["tokenizer.ggml.token_type"]]
        plain = convert_model(write_gguf(tmp_path / "plain.gguf", metadata, tensors), tmp_path / "plain").path
        words = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        fast = edited(plain, tmp_path / "hf", pre_tokenizer=words, normalizer=normalizers.Sequence([]))
    as_gguf = convert_model(tmp_path / "hf", tmp_path / "m.gguf").path
    for source in (as_gguf, convert_model(as_gguf, tmp_path / "again").path):
        ours = gemma3n.load(source).tokenizer
        for text in SPACED:
            assert ours.encode(text, bos=False) == fast.encode(text, add_special_tokens=False).ids


def test_a_folder_keeps_the_ids_of_a_sentencepiece_model_that_no_tokenizer_json_can_follow(tmp_path):
    metadata, tensors = gguf_contents("llama")
    source = write_gguf(tmp_path / "m.gguf", metadata | {"tokenizer.ggml.add_space_prefix": True}, tensors)
    folder = convert_model(source, tmp_path / "hf").path
    model = sentencepiece_model_pb2.ModelProto.FromString(tokenizer_model())
    model.normalizer_spec.add_dummy_prefix = True
    original = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    ours, theirs = gemma3n.load(folder).tokenizer, transformers.AutoTokenizer.from_pretrained(folder)
    for text in SPACED:
        assert ours.encode(text) == theirs.encode(text) == original.encode(text, add_bos=True)


@pytest.mark.parametrize("destination", ["m.gguf", "folder"])
def test_a_tokenizer_that_cannot_be_read_is_not_left_out(family, tmp_path, destination):
    folder = shutil.copytree(family("bert"), tmp_path / "hf")
    pieces = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(pieces), encoding="utf-8")
    with pytest.raises(gemma3n.UnsupportedModel, match=r"vocab\.txt.*save_pretrained"):
        convert_model(folder, tmp_path / destination)
