"""Weights that other programs have quantized: compressed-tensors' packed integers, and NVFP4 with its scales."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from checkpoints import edit_json, random_ids, relative_error, write_gguf
from conversions import folder_weights, gguf_metadata, gguf_types, gguf_values, ignore_caveats, our_logits
from hub_server import serving
from safetensors.torch import save_file

import gemma3n
from gemma3n import convert_model

pytestmark = ignore_caveats
IDS = random_ids(20)
NVFP4 = gguf.GGMLQuantizationType.NVFP4


def words(codes, bits):
    """Unsigned codes [rows, columns] as int32 words, from the low bits up."""
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[1] % (32 // bits)))
    return (codes.view(len(codes), -1, 32 // bits) << torch.arange(0, 32, bits)).sum(2).int()


def compress(source, folder, bits=4, group=32, symmetric=True, scale_type=torch.bfloat16, shuffled=False, **settings):
    """Writes the packed folder, and returns it with one that has the same weights in float32."""
    plain, packed, middle = folder_weights(source), {}, 2 ** (bits - 1)
    torch.manual_seed(0)
    for name, weight in plain.items():
        if not name.endswith("_proj.weight") or "layers" not in name or weight.shape[1] % (group or 1):
            packed[name] = weight
            continue
        rows, columns = weight.shape
        group_of = (torch.randperm(columns) if shuffled else torch.arange(columns)) // (group or columns)
        shape = (rows, columns // (group or columns))
        scales = (weight.abs().max() / middle * (0.5 + torch.rand(shape))).to(scale_type)
        zeros = torch.full(shape, middle) if symmetric else torch.randint(2**bits, shape)
        codes = ((weight / scales[:, group_of]).round() + zeros[:, group_of]).clamp(0, 2**bits - 1)
        plain[name] = (codes - zeros[:, group_of]) * scales[:, group_of].float()
        packed |= {f"{name}_packed": words(codes, bits), f"{name}_scale": scales}
        packed[f"{name}_shape"] = torch.tensor([rows, columns])
        if not symmetric:
            packed[f"{name}_zero_point"] = words(zeros.T, bits).T.contiguous()
        if shuffled:
            packed[f"{name}_g_idx"] = group_of.int()
    for name, tensors in (("packed", packed), ("plain", plain)):
        save_file(tensors, shutil.copytree(source, folder / name) / "model.safetensors")
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "group" if group else "channel"}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config |= {"config_groups": {"group_0": {"weights": weights, "input_activations": None}}} | settings
    edit_json(folder / "packed/config.json", quantization_config=config)
    return folder / "packed", folder / "plain"


@pytest.mark.parametrize(
    ("scheme", "kind"),
    [
        ({}, "Q4_0"),
        ({"group": 64, "scale_type": torch.float16}, "Q4_0"),
        ({"group": None}, "Q4_0"),
        ({"symmetric": False, "scale_type": torch.float16}, "Q5_0"),
        ({"bits": 8}, "Q8_0"),
        ({"bits": 8, "symmetric": False}, "F32"),
        ({"group": 16}, "F32"),
        ({"scale_type": torch.float32}, "F32"),
        ({"shuffled": True}, "F32"),
    ],
    ids=str,
)
def test_packed_integers_become_the_smallest_blocks_that_hold_them(folders, tmp_path, scheme, kind):
    packed, plain = compress(folders["llama"], tmp_path, **scheme)
    found, expected = (convert_model(each, tmp_path / f"{each.name}.gguf").path for each in (packed, plain))
    assert gguf_types(found)["blk.1.ffn_up.weight"] == kind
    exact = gguf_values(expected)
    for name, values in gguf_values(found).items():
        np.testing.assert_allclose(values, exact[name], rtol=0, atol=1e-7, err_msg=name)
    logits = gemma3n.load(packed).context().decode(IDS, logits="all")
    assert relative_error(logits, our_logits(plain, IDS)) < 0.05


@pytest.mark.parametrize("name", ["e2b", "26b", "deepseek", "ministral"])
def test_packed_integers_in_other_families(family, tmp_path, name):
    packed, plain = compress(family(name), tmp_path)
    assert relative_error(our_logits(packed, IDS), our_logits(plain, IDS)) < 1e-4
    assert relative_error(our_logits(convert_model(packed, tmp_path / "f").path, IDS), our_logits(plain, IDS)) < 1e-4


def test_packed_integers_from_the_hub(folders, tmp_path, monkeypatch):
    packed, plain = compress(folders["gemma3n"], tmp_path)
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.commit({path.name: path.read_bytes() for path in packed.iterdir()})
        assert relative_error(our_logits("owner/repo", IDS), our_logits(plain, IDS)) < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}, "rotated weights"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse storage"),
        ({"format": "nvfp4-pack-quantized"}, "the format 'nvfp4"),
        ({"config_groups": {"a": {"weights": {"num_bits": 3}}}}, "3 bits"),
        ({"config_groups": {"a": {"weights": {"num_bits": 4}, "input_activations": {"num_bits": 8}}}}, "activations"),
    ],
)
def test_other_schemes_are_refused(folders, tmp_path, settings, message):
    with pytest.raises(gemma3n.UnsupportedModel, match=message):
        gemma3n.load(compress(folders["llama"], tmp_path, **settings)[0])


@pytest.mark.parametrize("part", ["scale", "shape", "zero_point"])
@pytest.mark.parametrize("is_missing", [False, True])
def test_parts_that_do_not_fit_are_refused(folders, tmp_path, part, is_missing):
    packed, _ = compress(folders["llama"], tmp_path, symmetric=False)
    tensors, name = folder_weights(packed), f"model.layers.0.mlp.up_proj.weight_{part}"
    shortened = tensors.pop(name)[1:].clone()
    save_file(tensors if is_missing else tensors | {name: shortened}, packed / "new")
    (packed / "new").replace(packed / "model.safetensors")
    with pytest.raises(gemma3n.BadCheckpoint, match="up_proj do not fit together"):
        gemma3n.load(packed)


@pytest.mark.parametrize("name", ["e2b", "granite", "26b"])
def test_nvfp4_with_its_scales(family, tmp_path, name):
    source, random = convert_model(family(name), tmp_path / "source.gguf").path, np.random.default_rng(0)
    metadata, plain = {key: value for key, (value, _) in gguf_metadata(source).items()}, gguf_values(source)
    packed = dict(plain)
    for key, values in plain.items():
        if not key.endswith(("attn_q.weight", "ffn_up.weight", "up_exps.weight")):
            continue
        blocks = random.integers(0, 256, (*values.shape[:-1], values.shape[-1] // 64, 36), np.uint8)
        blocks[..., :4] = random.integers(0x60, 0x70, (*blocks.shape[:-1], 4))
        blocks = blocks.reshape(*values.shape[:-1], -1)
        scales = random.uniform(2e-4, 6e-4, values.shape[:-2] or 1).astype(np.float32)
        plain[key] = gguf.dequantize(blocks, NVFP4) * scales.reshape(*values.shape[:-2], 1, 1)
        packed |= {key: (blocks, "NVFP4"), key.replace("weight", "scale"): scales}
        packed[key.replace("weight", "input_scale")] = np.float32([0.5])
    path = write_gguf(tmp_path / "packed.gguf", metadata, packed)
    expected = our_logits(write_gguf(tmp_path / "plain.gguf", metadata, plain), IDS)

    assert relative_error(our_logits(path, IDS), expected) < 1e-5
    assert relative_error(our_logits(convert_model(path, tmp_path / "copy.gguf").path, IDS), expected) < 1e-5
    fast = gemma3n.load(path)
    assert fast.model.layers[0].self_attn.q_proj.packing == "Q8_0"
    errors = (fast.context().decode(IDS, logits="all") - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.1

    packed["blk.0.attn_q.scale"] = np.float32([1, 2])
    with pytest.raises(gemma3n.BadCheckpoint, match=r"attn_q\.scale has shape"):
        gemma3n.load(write_gguf(tmp_path / "bad.gguf", metadata, packed))
