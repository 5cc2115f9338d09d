"""Each unpacker against the gguf package, and each native product against the unpacked matrix."""

import itertools

import gguf
import numpy as np
import pytest
import torch
from checkpoints import references, relative_error
from kernel_inputs import DENSE, weights, with_outliers

from gemma3n import kernels
from gemma3n.kernels.cpu import extension, native
from gemma3n.kernels.unpack import block_size, can_unpack

DEQUANTIZABLE = [kind.name for kind in gguf.quants._type_traits if kind.name != "BF16"]


def rounded_to_int8(x, top=127):
    groups = x.unflatten(-1, (-1, 32))
    peak = groups.abs().amax(-1, keepdim=True)
    return ((groups * (top / peak)).round() * (peak / top)).flatten(-2)


def rounded_beside_q8_0(x):
    """As the kernel rounds it: a product with the identity, since a near tie between two scales can go either way."""
    identity = gguf.quantize(127 * np.eye(x.shape[1], dtype=np.float32), gguf.GGMLQuantizationType.Q8_0)
    return native.linear(x, torch.from_numpy(identity), "Q8_0", None) / 127


def gates(most, rows):
    """Token counts, with sparse and dense gates for them."""
    for tokens, share in itertools.product((0, 1, 2, 5, most), (0.05, 0.6)):
        yield tokens, torch.randn(tokens, rows) * (torch.rand(tokens, rows) < share)


@pytest.mark.parametrize("packing", DEQUANTIZABLE)
def test_unpacking_matches_gguf(packing, kernel_set):
    packed, expected = weights(packing, 5, block_size(packing)[0] * 11)
    assert can_unpack(packing)
    torch.testing.assert_close(kernels.dequantize(packed, packing), expected, rtol=1e-6, atol=1e-5)
    ids = torch.tensor([[4, 0, 4]])
    torch.testing.assert_close(kernels.embedding(ids, packed, packing), expected[ids], rtol=1e-6, atol=1e-5)
    x = torch.randn(2, expected.shape[1])
    assert relative_error(kernels.linear(x, packed, packing, torch.float32), x @ expected.T) < 1e-5


@pytest.mark.parametrize("packing", native.PACKINGS)
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (37, 9), (300, 16)])
def test_int8_product(isa, packing, rows, blocks):
    packed, values = weights(packing, rows, block_size(packing)[0] * blocks)
    x = with_outliers(71, values.shape[1])
    rounded = rounded_beside_q8_0(x) if packing == "Q8_0" else rounded_to_int8(x)
    expected = (rounded.double() @ values.double().T).float()
    whole = native.linear(x, packed, packing, None)
    assert relative_error(whole, expected) < 1e-5
    assert relative_error(whole, references.linear(x, packed, packing, None)) < 0.03
    for tokens in (0, 1, 2, 3, 4, 5, 17):
        assert torch.equal(native.linear(x[:tokens], packed, packing, None), whole[:tokens])
    for tokens, gate in gates(len(x), rows):
        assert torch.equal(native.linear(x[:tokens], packed, packing, None, gate), whole[:tokens] * gate)
    torch.testing.assert_close(native.dequantize(packed, packing), values, rtol=1e-6, atol=1e-5)


def test_beside_q8_0_each_group_takes_the_best_of_four_scales(isa):
    def error(rounded):
        return (rounded - x).unflatten(-1, (-1, 32)).square().sum(-1)

    x = with_outliers(50, 288)
    tried = torch.stack([error(rounded_to_int8(x, top)) for top in (127, 125, 123, 121)])
    torch.testing.assert_close(error(rounded_beside_q8_0(x)), tried.amin(0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("packing", native.PACKINGS)
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (150, 9)])
def test_product_with_sparse_input(isa, packing, rows, blocks):
    packed, values = weights(packing, rows, block_size(packing)[0] * blocks)
    x, copy = with_outliers(19, values.shape[1]), kernels.ColumnCopy()
    x[1:] *= torch.rand(x[1:].shape) < 0.05
    x[2] = 0
    whole = native.sparse_linear(x, packed, packing, None, copy)
    assert relative_error(whole, (x.double() @ values.double().T).float()) < 1e-5
    assert relative_error(whole, references.sparse_linear(x, packed, packing, None, copy)) < 1e-5
    for tokens in (0, 1, 3):
        assert torch.equal(native.sparse_linear(x[:tokens], packed, packing, None, copy), whole[:tokens])
    x[3, -1] = torch.nan
    assert native.sparse_linear(x, packed, packing, None, copy).isnan().any(1).nonzero().tolist() == [[3]]


def test_the_copy_by_columns_follows_edits(isa):
    packed, x, copy = weights("Q8_0", 100, 256)[0].repeat(1, 32), torch.randn(2, 8192), kernels.ColumnCopy()
    with pytest.raises(ValueError):
        native.sparse_linear(x[:, :256], packed, "Q8_0", None, copy)
    edits = [lambda: None, lambda: packed[70, 5:6].add_(99), packed.data[80].zero_]
    for edit in edits + [packed.data[:, byte].zero_ for byte in (2, 3402, 6000, -1)]:
        edit()
        expected = references.linear(x, packed, "Q8_0", None)
        assert relative_error(native.sparse_linear(x, packed, "Q8_0", None, copy), expected) < 1e-5


@pytest.mark.parametrize("packing", native.PACKINGS)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_int8_sums_do_not_saturate_at_the_extremes(isa, packing, byte):
    values, size = block_size(packing)
    blocks = np.full((16 * 256 // values, size), byte, np.uint8)
    start = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}.get(packing, 0)
    halves = 2 if packing in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
    blocks[:, start : start + 2 * halves] = np.ones(halves, np.float16).view(np.uint8)
    blocks = blocks.reshape(16, -1)
    matrix = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[packing]))
    for x in (torch.ones(1, 256), -torch.ones(1, 256), torch.ones(8, 256), -torch.ones(8, 256)):
        torch.testing.assert_close(native.linear(x, torch.from_numpy(blocks), packing, None), x @ matrix.T)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("packing", ["Q4_K", "Q8_0"])
def test_rounding_to_int8_does_not_hide_nan(isa, bad, tokens, packing):
    x = torch.randn(tokens, 256)
    x[0, 77] = bad
    out = native.linear(x, weights(packing, 20, 256)[0], packing, None)
    assert not out[0].isfinite().any() and out[1:].isfinite().all()


@pytest.mark.parametrize("kind", DENSE + list(native.PACKINGS), ids=str)
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (37, 13), (300, 9)])
def test_float_product(isa, kind, rows, blocks):
    if kind in DENSE:
        packing, stored = None, torch.randn(rows, blocks * (rows // 10 + 1)).to(kind)
        values = stored.float()
    else:
        packing, (stored, values) = kind, weights(kind, rows, block_size(kind)[0] * blocks)
    x = with_outliers(67, values.shape[1])
    whole = native.linear(x, stored, packing, torch.float32)
    assert relative_error(whole, (x.double() @ values.double().T).float()) < 1e-5
    assert relative_error(whole, references.linear(x, stored, packing, torch.float32)) < 1e-5
    for tokens, gate in gates(len(x), rows):
        assert torch.equal(native.linear(x[:tokens], stored, packing, torch.float32, gate), whole[:tokens] * gate)


@pytest.mark.parametrize("kind", [*DENSE, "Q8_0"], ids=str)
@pytest.mark.parametrize(
    ("tokens", "rows", "width"), [(0, 1, 32), (1, 1, 1), (7, 37, 27), (13, 300, 1571), (775, 17, 288)]
)
def test_the_product_in_int16(isa, kind, tokens, rows, width):
    if kind == "Q8_0":
        weight, values = weights(kind, rows, width := -(-width // 32) * 32)
    else:
        weight = values = with_outliers(rows, width).to(kind)
    x = with_outliers(tokens, width) * torch.logspace(-12, 12, tokens)[:, None]
    found, expected = (
        native.bulk_linear(x, weight, kind if kind == "Q8_0" else None, None),
        x.double() @ values.double().T,
    )
    assert found.shape == expected.shape
    assert ((found - expected).abs() <= 1e-4 * x.norm(dim=1)[:, None] * values.float().norm(dim=1)).all()


@pytest.mark.parametrize("factor", [30, 100, 1e3, 1e4, 1e7])
@pytest.mark.parametrize("side", ["input", "weight", "both"])
def test_int16_products_are_as_exact_as_bfloat16_beside_outliers(isa, side, factor):
    torch.manual_seed(0)
    x, weight = torch.randn(50, 600), torch.randn(37, 600)
    # A trained model gives a large channel a small partner, so that the other channels still count.
    pairs = {"input": [(x, weight, [7, 300, 301, 599])], "weight": [(weight, x, [9, 520])]}
    for large, small, channels in pairs.get(side, pairs["input"] + pairs["weight"]):
        large[:, channels] *= factor
        small[:, channels] /= factor
    x[3, 11], weight[5, 11] = factor**0.5, factor**0.5
    weight = weight.bfloat16()
    exact = x.double() @ weight.double().T
    found, in_bfloat16 = native.bulk_linear(x, weight, None, None), x.bfloat16().double() @ weight.double().T
    assert (found - exact).abs().median() < (in_bfloat16 - exact).abs().median()
    assert float(found[3, 5]) == pytest.approx(float(exact[3, 5]), rel=1e-3, abs=0.1)
    if extension.active.startswith("avx"):  # elsewhere the product is torch's, whose last bits depend on the batch
        assert torch.equal(native.bulk_linear(x[4:9], weight, None, None), found[4:9])


def test_int16_sums_hold_at_the_extremes_and_hide_no_nan(isa):
    x = torch.stack([torch.ones(512), -torch.eye(512)[3], torch.zeros(512), *torch.ones(2, 512)])
    x[3, 5], x[4, 300] = torch.nan, torch.inf
    found = native.bulk_linear(x, x[:3], None, None)
    torch.testing.assert_close(found[:3], x[:3] @ x[:3].T, rtol=1e-3, atol=0)
    assert not found[3:].isfinite().any()


@pytest.mark.parametrize("kind", [torch.float16, "Q8_0", "Q4_K", "Q6_K"], ids=str)
@pytest.mark.parametrize(("tokens", "rows", "blocks"), [(0, 1, 1), (1, 1, 1), (7, 300, 9), (391, 37, 1)])
def test_backward_product(isa, kind, tokens, rows, blocks):
    if kind in DENSE:
        packing, values = None, (stored := torch.randn(rows, blocks * 37).to(kind))
    else:
        packing, (stored, values) = kind, weights(kind, rows, block_size(kind)[0] * blocks)
    gradient = with_outliers(tokens, rows)
    found, expected = native.linear_backward(gradient, stored, packing, None), gradient.double() @ values.double()
    assert found.shape == expected.shape and (not tokens or relative_error(found, expected.float()) < 1e-5)


@pytest.mark.parametrize(("rows", "width"), [(1, 2), (37, 77), (37, 78), (300, 640)])
def test_bfloat16_weights_take_rounded_input_only_if_asked_and_the_cpu_multiplies_that(isa, rows, width):
    stored, x = torch.randn(rows, width).bfloat16(), with_outliers(67, width)
    rounded = x.bfloat16() if extension.active == "avx512_bf16" and width % 2 == 0 else x
    whole = native.linear(x, stored, None, torch.bfloat16)
    assert torch.equal(native.linear(x, stored, None, None), native.linear(x, stored, None, torch.float32))
    assert relative_error(whole, (rounded.double() @ stored.double().T).float()) < 1e-5
    for tokens, gate in gates(len(x), rows):
        assert torch.equal(native.linear(x[:tokens], stored, None, torch.bfloat16, gate), whole[:tokens] * gate)


@pytest.mark.parametrize("packing", ["Q5_1", "Q8_0"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_row_that_ends_within_a_chunk_takes_nothing_from_the_next(isa, packing, tokens):
    packed, x = weights(packing, 12, 96)[0], torch.randn(tokens, 96)
    clean = native.linear(x, packed, packing, None)
    packed[5] = 0xFF  # its scales are NaN
    damaged = native.linear(x, packed, packing, None)
    assert damaged[:, 5].isnan().all() and torch.equal(damaged[:, :5], clean[:, :5])


@pytest.mark.parametrize("dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 3, 70])
def test_fused_kernels_give_the_bits_of_their_parts(isa, tokens, dtype):
    x, residual, scale = with_outliers(tokens, 512), torch.randn(tokens, 512), torch.randn(512)
    shapes = [("Q4_K", 203), ("Q6_K", 9), ("Q4_K", 64)]
    matrices = (*((weights(packing, rows, 512)[0], packing) for packing, rows in shapes), (torch.randn(5, 512), None))
    for count in (2, 4):
        apart = [native.linear(x, *matrix, dtype) for matrix in matrices[:count]]
        assert all(map(torch.equal, native.linears(x, matrices[:count], dtype), apart))
    gate, up = matrices[0], (weights("Q3_K", 203, 512)[0], "Q3_K")
    for is_silu, activate in enumerate((native.gelu, native.silu)):
        apart = native.linear(x, *up, dtype, activate(native.linear(x, *gate, dtype)))
        assert torch.equal(native.gated_linear(x, (gate, up), dtype, is_silu), apart)
    assert torch.equal(native.rms_norm_then_add(x, scale, 1e-6, residual), residual + native.rms_norm(x, scale, 1e-6))
    total, normed = native.add_then_rms_norm(x, residual, scale, 1e-6)
    assert torch.equal(total, x + residual) and torch.equal(normed, native.rms_norm(total, scale, 1e-6))
