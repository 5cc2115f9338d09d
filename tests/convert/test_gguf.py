"""GGUF files: every dialect, and every way in which one can be wrong."""

import copy
import os
import struct
import sys

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from checkpoints import (
    BOS,
    END_OF_TURN,
    EOS,
    PIECES,
    SHAPES,
    gguf_contents,
    random_blocks,
    random_ids,
    randomised,
    reference,
    reference_logits,
    relative_error,
    tokenizer_model,
    write_gguf,
)
from conversions import TEXTS, gguf_metadata, ignore_caveats, our_logits, transformers_logits
from hypothesis import given, settings
from hypothesis import strategies as st

import gemma3n
from gemma3n.convert.gguf.file import GGUFFile
from gemma3n.convert.gguf.write import write_gguf as our_write_gguf
from gemma3n.convert.output import OutputTensor

IDS = random_ids(20)


def assert_right(path, ids=IDS):
    logits = gemma3n.load(path, dtype=torch.float32).context().decode(ids, logits="all")
    assert relative_error(logits[:, :PIECES], reference_logits("gemma3n", ids)[:, :PIECES]) < 1e-4


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("sound") / "m.gguf", *gguf_contents("gemma3n"), "Q8_0")


@pytest.mark.parametrize("dialect", ["current", "launch", "ollama"])
def test_dialects(tmp_path, dialect):
    path = write_gguf(
        tmp_path / ("sha256-0a1b" if dialect == "ollama" else "m.gguf"), *gguf_contents("gemma3n", dialect)
    )
    assert_right(path, IDS if dialect == "launch" else [*IDS, PIECES + 3])
    lm = gemma3n.load(path)
    assert lm.has_chat_template
    assert max(lm.generate("the", max_tokens=200, temperature=50, top_k=0, top_p=1, ignore_eos=True).tokens) < PIECES


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_quantized_files_equal_their_dequantized_weights(tmp_path, kind):
    """As in Ollama's files, the stacked AltUp projections, the router and LAuReL are quantized too."""
    metadata, tensors = gguf_contents("gemma3n")
    packed = write_gguf(tmp_path / "packed.gguf", metadata, tensors, kind)
    values = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(packed).tensors}
    dense = write_gguf(tmp_path / "dense.gguf", metadata, values)
    expected = gemma3n.load(dense, dtype=torch.float32).context().decode(IDS, logits="all")
    assert relative_error(gemma3n.load(packed, dtype="float32").context().decode(IDS, logits="all"), expected) < 1e-4
    fast = gemma3n.load(packed)
    assert (fast.context().decode(IDS, logits="all") - expected).norm() / expected.norm() < 0.1
    assert fast.model.altup_projections[0].packing == (None if "F16" in kind else kind)


def test_a_type_without_a_kernel_loads_packed_and_warns(tmp_path):
    metadata, tensors = gguf_contents("gemma3n")
    blocks = random_blocks("MXFP4", 96, 64)
    name = "blk.2.ffn_up.weight"
    with pytest.warns(RuntimeWarning, match="MXFP4 weights have no native kernel"):
        lm = gemma3n.load(write_gguf(tmp_path / "a.gguf", metadata, tensors | {name: (blocks, "MXFP4")}))
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4)
    dense = gemma3n.load(write_gguf(tmp_path / "b.gguf", metadata, tensors | {name: values}))
    assert lm.model.layers[2].mlp.up_proj.weight.dtype == torch.uint8
    contexts = lm.context(), dense.context()
    for token in IDS[:5]:
        assert relative_error(*(context.decode([token]) for context in contexts)) < 2e-3


def test_editing_weights_never_touches_the_file(sound):
    before = sound.read_bytes()
    lm = gemma3n.load(sound)
    lm.model.layers[0].mlp.up_proj.weight.zero_()
    lm.model.norm.weight.data.zero_()
    assert not lm.context().decode(IDS).any()
    assert sound.read_bytes() == before


def test_split_files(tmp_path):
    write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"), split=60)
    shards = sorted(tmp_path.iterdir())
    assert len(shards) == 3
    for source in (*shards, tmp_path):
        assert_right(source)
    shards[1].rename(tmp_path / "renamed.gguf")
    with pytest.raises(gemma3n.ModelNotFound, match=r"shard .*m-00002-of-00003\.gguf is missing"):
        gemma3n.load(shards[0])
    with pytest.raises(gemma3n.BadCheckpoint, match="one of 3 shards"):
        gemma3n.load(tmp_path / "renamed.gguf")


def test_a_folder_is_searched_by_metadata(tmp_path):
    some = {"x.weight": np.ones((2, 2), np.float32)}
    write_gguf(tmp_path / "a.gguf", {"general.architecture": "clip", "general.type": "mmproj"}, some)
    write_gguf(tmp_path / "b.gguf", {"general.architecture": "gemma3n", "general.type": "adapter"}, some)
    with pytest.raises(gemma3n.ModelNotFound, match="holds no model"):
        gemma3n.load(tmp_path)
    write_gguf(tmp_path / "mmproj-misnamed.gguf", *gguf_contents("gemma3n"))
    assert_right(tmp_path)
    for name, kind in [("a.gguf", "projector"), ("b.gguf", "LoRA adapter")]:
        with pytest.raises(gemma3n.BadCheckpoint, match=f"{kind}, not a language model"):
            gemma3n.load(tmp_path / name)
    write_gguf(tmp_path / "second.gguf", *gguf_contents("llama"))
    with pytest.raises(gemma3n.InvalidArgument, match=r"several models.*mmproj-misnamed\.gguf, second\.gguf"):
        gemma3n.load(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty. Download it again"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 3\n", "Git LFS pointer.*git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "saved web page.*/resolve/"),
        (b"PK\x03\x04....", "pickled PyTorch checkpoint"),
        (b"tjgg\x03\0\0\0", "preceded GGUF"),
        (b"hello", "not a GGUF file"),
        (b"GGUF", "truncated"),
        (b"GGUF" + struct.pack("<IQQ", 4, 0, 0), "version 4"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**62, 0), "truncated or damaged"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "lacks general.architecture"),
    ],
)
def test_impostors_are_named(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    for source in (tmp_path / "m.gguf", tmp_path):
        with pytest.raises(gemma3n.BadCheckpoint, match=message):
            gemma3n.load(source)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "qwen2"}, {}, "architecture 'qwen2'; supported: gemma3n"),
        ({"gemma3n.block_count": None}, {}, "lacks gemma3n.block_count"),
        ({"gemma3n.block_count": 2**31}, {}, "claims 2147483648 layers"),
        ({"gemma3n.block_count": "six"}, {}, "block_count must be a whole number"),
        ({"gemma3n.feed_forward_length": [96, 96]}, {}, "2 entries for 6 layers"),
        ({"gemma3n.attention.head_count_kv": [2, 2, 2, 2, 2, 1]}, {}, "head_count_kv differs between layers"),
        ({"gemma3n.rope.scaling.type": "yarn"}, {}, "yarn RoPE scaling"),
        ({"tokenizer.ggml.eos_token_id": 9999}, {}, "special token 9999"),
        ({"tokenizer.ggml.scores": [0.0]}, {}, "scores do not match"),
        ({"general.sampling.top_p": 7.0}, {}, "sampling default: top_p"),
        ({}, {"blk.3.ffn_up.weight": None}, "lacks the tensor blk.3.ffn_up.weight"),
        ({}, {"blk.3.ffn_up.weight": (95, 64)}, r"blk.3.ffn_up.weight has shape \[95, 64\], not \[96, 64\]"),
        ({}, {"altup_proj.weight": (2, 64, 64)}, r"altup_proj.weight has shape \[2, 64, 64\]"),
        ({}, {"blk.0.attn_q.bias": (64,)}, "no place for: blk.0.attn_q.bias"),
    ],
)
def test_inconsistent_files_are_named(tmp_path, keys, tensors, message):
    metadata, stored = gguf_contents("gemma3n")
    stored |= {name: shape and np.ones(shape, np.float32) for name, shape in tensors.items()}
    path = write_gguf(tmp_path / "m.gguf", metadata | keys, {k: v for k, v in stored.items() if v is not None})
    with pytest.raises(gemma3n.BadCheckpoint, match=message):
        gemma3n.load(path)


@settings(max_examples=60)
@given(share=st.floats(0, 1))
def test_a_cut_download_fails_at_open(sound, share):
    data = sound.read_bytes()
    cut = sound.with_name("cut.gguf")
    cut.write_bytes(data[: 4 + int(share**4 * (len(data) - 40))])
    with pytest.raises(gemma3n.BadCheckpoint, match="truncated"):
        gemma3n.load(cut)


@settings(max_examples=400)
@given(data=st.data())
@pytest.mark.filterwarnings("ignore:.*no native kernel")
@pytest.mark.slow
def test_a_damaged_header_loads_or_raises_our_error(sound, data):
    content = bytearray(sound.read_bytes())
    regions = [(0, content.index(b"<pad>") + 200), (content.index(b"tokenizer.ggml.bos"), GGUFFile(sound).data_start)]
    extremes = st.sampled_from([0, 1, 2, 9, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1])
    patches = st.binary(min_size=1, max_size=4) | extremes.map(lambda n: n.to_bytes(8, "little").rstrip(b"\0") or b"\0")
    for _ in range(data.draw(st.integers(1, 3))):
        at, patch = data.draw(st.one_of(*(st.integers(*region) for region in regions))), data.draw(patches)
        content[at : at + len(patch)] = patch
    path = sound.with_name("damaged.gguf")
    path.unlink(missing_ok=True)  # an earlier example's mapping may still be alive
    path.write_bytes(content)
    try:
        lm = gemma3n.load(path)
    except gemma3n.Error as error:
        assert str(path) in str(error) or "tokenizer" in str(error)
    else:
        assert lm.context().decode([7]).shape == (1, lm.model.config.vocab_size)


def test_the_last_row_of_a_table_beyond_2_to_the_31_elements(tmp_path, kernel_set):
    rows, width = 262_400, 8960
    last = random_blocks("Q8_0", 1, width)
    writer = gguf.GGUFWriter(tmp_path / "big.gguf", "gemma3n")
    writer.add_tensor_info("table", (rows, width), np.float32, rows * last.size, gguf.GGMLQuantizationType.Q8_0)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_ti_data_to_file, writer.close):
        step()
    with (tmp_path / "big.gguf").open("r+b") as file:  # sparse: only the last row is written
        file.seek(-(-file.seek(0, 2) // 32) * 32 + (rows - 1) * last.size)
        file.write(last.tobytes())
    table = gemma3n.model.weights.Embedding(1, 1)
    table.set_weight(GGUFFile(tmp_path / "big.gguf").tensor("table").data, "Q8_0")
    assert rows * width > 2**31
    assert np.array_equal(table(torch.tensor([rows - 1])), gguf.dequantize(last, gguf.GGMLQuantizationType.Q8_0))


def test_our_writer_replaces_a_file_only_when_done(tmp_path):
    path, values = tmp_path / "m.gguf", np.arange(64, dtype=np.float32).reshape(2, 32)
    metadata = {"general.architecture": "gemma3n", "count": 3, "flags": [True, False]}
    our_write_gguf(path, metadata, {"t": OutputTensor.float32("t", torch.from_numpy(values))})
    reader, mapped = gguf.GGUFReader(path), GGUFFile(path).tensor("t").data
    assert np.array_equal(reader.tensors[0].data, values) and reader.fields["flags"].contents() == [True, False]

    class FillsTheDisk(OutputTensor):
        def steps(self, name):
            yield from OutputTensor.float32(name, torch.from_numpy(values[0])).steps(name)
            raise OSError(28, "No space left on device")

    before = path.read_bytes()
    with pytest.raises(gemma3n.FileAccessError, match="No space left"):
        our_write_gguf(path, metadata, {"t": FillsTheDisk((2, 32), "F32", [])})
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    our_write_gguf(path, metadata, {"t": OutputTensor.float32("t", mapped * 2)})
    assert np.array_equal(mapped, values) and np.array_equal(GGUFFile(path).tensor("t").data, values * 2)


def test_ollamas_key_for_the_local_rope_base(tmp_path):
    path = write_gguf(tmp_path / "blob", *gguf_contents("gemma3n-odd", "ollama"))
    assert gemma3n.load(path).model.config.rope_base_sliding == 300


@pytest.mark.skipif(sys.platform != "linux", reason="about Linux's accounting of private mappings")
def test_a_file_larger_than_memory_opens(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"))
    os.truncate(path, 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))  # sparse
    try:
        assert_right(path)
    finally:
        path.unlink()


def test_a_model_with_unused_tensors_can_be_copied(sound):
    lm = gemma3n.load(sound)
    assert lm.runtime.origin.unused and lm.encode_chat([{"role": "user", "content": "Hi"}])
    assert copy.deepcopy(lm).generate(IDS, max_tokens=4, seed=1).tokens == lm.generate(IDS, max_tokens=4, seed=1).tokens


def assert_tokenizes_like_sentencepiece(source):
    ours, theirs = gemma3n.load(source).tokenizer, sentencepiece.SentencePieceProcessor(model_proto=tokenizer_model())
    assert [ours.encode(text) for text in TEXTS] == [[BOS, *theirs.encode(text)] for text in TEXTS]
    assert (ours.eos_id, ours.stop_ids) == (EOS, {EOS, END_OF_TURN})


@ignore_caveats
@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer.ggml.scores": None},
        {"tokenizer.ggml.bos_token_id": None, "tokenizer.ggml.eos_token_id": None},
        {f"tokenizer.ggml.{role}_token_id": 2**32 - 1 for role in ("bos", "eos", "eot", "padding")},
    ],
    ids=["no scores", "no ids", "ids of -1"],
)
def test_optional_keys_of_the_tokenizer(tmp_path, keys):
    metadata, tensors = gguf_contents("gemma3n")
    path = write_gguf(tmp_path / "m.gguf", metadata | keys, tensors)
    assert_tokenizes_like_sentencepiece(path)
    assert_tokenizes_like_sentencepiece(gemma3n.convert_model(path, tmp_path / "copy.gguf").path)


def test_sizes_that_llama_cpp_takes_as_lists_or_does_not_read(tmp_path):
    metadata, tensors = gguf_contents("gemma3n-deep")
    keys = {"attention.head_count": [4] * 30, "attention.head_count_kv": [2] * 30}
    keys |= dict.fromkeys(["feed_forward_length", "activation_sparsity_scale", "embedding_length_per_layer_input"])
    keys |= dict.fromkeys(["altup.num_inputs", "attention.shared_kv_layers", "attention.sliding_window_pattern"])
    path = write_gguf(tmp_path / "m.gguf", metadata | {f"gemma3n.{key}": v for key, v in keys.items()}, tensors)
    assert relative_error(our_logits(path, IDS), reference_logits("gemma3n-deep", IDS)) < 1e-4


@torch.no_grad()
def gemma3_logits(**changes):
    """Of the reference Gemma 3's weights, under other settings."""
    model = randomised(copy.deepcopy(SHAPES["gemma3"]) | changes)
    model.load_state_dict(reference("gemma3").state_dict())
    return model(torch.tensor([IDS]), use_cache=False).logits[0]


def test_gemma3_without_a_window_and_with_the_older_scaling_key(tmp_path):
    metadata, tensors = gguf_contents("gemma3")
    keys = dict.fromkeys(["attention.sliding_window", "rope.scaling.type", "rope.scaling.factor"])
    keys["rope.scale_linear"] = 8.0
    path = write_gguf(tmp_path / "m.gguf", metadata | {f"gemma3.{key}": v for key, v in keys.items()}, tensors)
    assert relative_error(our_logits(path, IDS), gemma3_logits(layer_types=["full_attention"] * 7)) < 1e-4


OLLAMA_GEMMA3 = {  # the keys of each blob, and the settings of the model that it stands for
    "4b": ({"context_length": 131_072, "attention.layer_norm_rms_epsilon": None}, {}),
    "4b with a short context": ({"context_length": 8192, "mm.tokens_per_image": 256}, {}),
    "1b": (
        {"context_length": 32_768, "final_logit_softcapping": 30.0}
        | {"rope.global.freq_base": 5e3, "rope.local.freq_base": 300.0},
        {"rope_scaling": None, "rope_theta": 5e3, "rope_local_base_freq": 300.0},
    ),
}


@pytest.mark.parametrize("size", OLLAMA_GEMMA3)
def test_ollamas_gemma3_is_repaired_when_loaded_and_when_converted(tmp_path, size):
    keys, settings = OLLAMA_GEMMA3[size]
    metadata, tensors = gguf_contents("gemma3")
    metadata = {key: value for key, value in metadata.items() if ".rope." not in key and "template" not in key}
    metadata |= {f"gemma3.{key}": value for key, value in keys.items()} | {"tokenizer.ggml.add_padding_token": False}
    for key, extra in {"tokens": "<image_soft_token>", "scores": 0.0, "token_type": 4}.items():
        metadata[f"tokenizer.ggml.{key}"].append(extra)
    blob = write_gguf(tmp_path / "sha256-0a1b", metadata, tensors | {"v.post_layernorm.weight": np.ones(4, "f4")})
    file, folder = (gemma3n.convert_model(blob, tmp_path / name, media=False).path for name in ("m.gguf", "hf"))
    expected = gemma3_logits(**settings)
    assert relative_error(transformers_logits(folder, IDS), expected) < 1e-4
    for source in (blob, file):
        assert relative_error(our_logits(source, IDS), expected) < 1e-4
        assert_tokenizes_like_sentencepiece(source)
        lm = gemma3n.load(source)
        prompt = lm.tokenizer.decode(lm.encode_chat([{"role": "user", "content": "the"}]), special=True)
        assert prompt == "<bos><start_of_turn>user\nthe<end_of_turn>\n<start_of_turn>model\n"
        assert len(lm.tokenizer) == 496
    written = gguf_metadata(file)
    assert len(written["tokenizer.ggml.tokens"][0]) == 496 and "tokenizer.ggml.add_padding_token" not in written
