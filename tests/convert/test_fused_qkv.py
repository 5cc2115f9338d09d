"""GGUFs that llama.cpp's converter wrote with --fuse-qkv."""

import gguf
import numpy as np
import pytest
import torch
from checkpoints import gguf_contents, random_ids, write_gguf
from conversions import ignore_caveats

import gemma3n

IDS = torch.tensor([random_ids(20)])


def fused_copy(source, path):
    """Each layer that has Q, K and V gets one tensor for their weights, and one for their biases."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name in [name for name in tensors if ".attn_v." in name]:
        rows, kinds = zip(*(tensors.pop(name.replace("attn_v", f"attn_{each}")) for each in "qkv"), strict=True)
        (kind,) = set(kinds)
        tensors[name.replace("attn_v", "attn_qkv")] = np.concatenate(rows), kind
    assert len(tensors) < len(reader.tensors)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_same(plain, fused):
    expected, found = (gemma3n.load(path).model(IDS) for path in (plain, fused))
    assert torch.equal(found, expected)


@pytest.mark.parametrize("kind", ["F32", "BF16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("name", ["llama", "gemma3", "gemma3n"])
def test_fused_weights_give_the_same_logits(tmp_path, name, kind):
    metadata, tensors = gguf_contents(name)
    tensors = {name: np.nan_to_num(values) for name, values in tensors.items()}  # so that unused ones are quantized too
    plain = write_gguf(tmp_path / "plain.gguf", metadata, tensors, matrix_type=kind)
    assert_same(plain, fused_copy(plain, tmp_path / "fused.gguf"))


@ignore_caveats
@pytest.mark.parametrize("name", ["e2b", "26b", "embedding-gemma", "bert"])
def test_layers_of_other_sizes_or_without_v_and_biases(family, tmp_path, name):
    plain = gemma3n.convert_model(family(name), tmp_path / "plain.gguf", type="q8_0").path
    assert_same(plain, fused_copy(plain, tmp_path / "fused.gguf"))


def test_a_fused_tensor_of_another_size_is_refused(tmp_path):
    metadata, tensors = gguf_contents("llama")
    rows = np.concatenate([tensors.pop(f"blk.0.attn_{each}.weight") for each in "qkv"])
    for cut in (1, 2):
        path = write_gguf(tmp_path / f"{cut}.gguf", metadata, tensors | {"blk.0.attn_qkv.weight": rows[:-cut]})
        with pytest.raises(gemma3n.BadCheckpoint, match=r"blk\.0\.attn_"):
            gemma3n.load(path)
