"""Each native kernel against its torch reference, and each unpacker against the gguf package."""

import itertools
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from checkpoints import random_blocks, references, relative_error
from kernel_server import KernelServer, build
from torch.autograd import forward_ad

from gemma3n import kernels
from gemma3n.kernels import checks
from gemma3n.kernels.cpu import extension, native
from gemma3n.kernels.unpack import block_size, can_unpack, codebook

DEQUANTIZABLE = [kind.name for kind in gguf.quants._type_traits if kind.name != "BF16"]
DENSE = [torch.float32, torch.float16, torch.bfloat16]


NATIVE = [name for name in extension.available() if name != "reference"]
ELSEWHERE = ["arm-neon_i8mm", "arm-neon", "arm-portable", *(f"sanitized-{name}" for name in NATIVE)]
ELSEWHERE += [f"emulated-{name}" for name in ("avx512_bf16", "avx512", "avx512bw", "avx_vnni") if name not in NATIVE]


@pytest.fixture(scope="session")
def server_command(tmp_path_factory):
    return cache(lambda name: build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(params=NATIVE + [pytest.param(name, marks=pytest.mark.toolchain) for name in ELSEWHERE])
def isa(request, monkeypatch, server_command):
    place, _, name = request.param.rpartition("-")
    monkeypatch.setattr(extension, "active", name)
    torch.manual_seed(0)
    with KernelServer([*server_command(place), name]) if place else nullcontext(extension._native) as module:
        monkeypatch.setattr(extension, "_native", module)
        yield
    assert not place or module.returncode == 0


@cache
def block_pool(packing):
    blocks = random_blocks(packing, 1021, block_size(packing)[0])
    return torch.from_numpy(blocks), torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[packing]))


def weights(packing, rows, width):
    """The packed matrix, and its values according to gguf."""
    chosen = torch.arange(rows * width // block_size(packing)[0]) % 1021
    return tuple(pool[chosen].view(rows, -1) for pool in block_pool(packing))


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


def with_outliers(*shape):
    return torch.randn(shape) * torch.where(torch.rand(shape) < 0.01, 50, 1)


@pytest.mark.skipif(not os.environ.get("CI"), reason="a user's machine may lack a compiler")
def test_ci_has_the_native_kernels_on_torchs_threads():
    assert "portable" in extension.available() and extension.threaded


@pytest.mark.parametrize("packing", DEQUANTIZABLE)
def test_unpacking_matches_gguf(packing, kernel_set):
    packed, expected = weights(packing, 5, block_size(packing)[0] * 11)
    assert can_unpack(packing)
    torch.testing.assert_close(kernels.dequantize(packed, packing), expected, rtol=1e-6, atol=1e-5)
    ids = torch.tensor([[4, 0, 4]])
    torch.testing.assert_close(kernels.embedding(ids, packed, packing), expected[ids], rtol=1e-6, atol=1e-5)
    x = torch.randn(2, expected.shape[1])
    assert relative_error(kernels.linear(x, packed, packing, torch.float32), x @ expected.T) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_converts_exactly_both_ways(isa, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 256)
    torch.testing.assert_close(native.dequantize(values, None), values.float(), rtol=0, atol=0, equal_nan=True)
    neighbours = values.float().flatten()
    x = torch.cat([neighbours, (neighbours + neighbours.roll(1)) / 2, neighbours * 1.0003]).view(-1, 2, 3)
    pool = torch.zeros(x.shape, dtype=dtype)
    native.store(x, pool, torch.arange(len(x), dtype=torch.int32))
    torch.testing.assert_close(pool, x.to(dtype), rtol=0, atol=0, equal_nan=True)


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


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchs_transforms_get_the_reference():
    x, tangent = torch.randn(2, 3, 64)
    value, slope = torch.func.jvp(references.gelu, (x,), (tangent,))
    with forward_ad.dual_level():
        assert torch.equal(forward_ad.unpack_dual(kernels.gelu(forward_ad.make_dual(x, tangent))).tangent, slope)
    assert torch.equal(torch.func.vmap(kernels.gelu)(x), value)
    assert torch.equal(torch.jit.trace(lambda x: kernels.gelu(x), tangent)(x), value)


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


@pytest.mark.parametrize("shape", [(1, 1, 2), (2, 3, 42), (1, 70, 2048), (1, 0, 8)])
def test_small_operations(isa, shape):
    x, y, streams = with_outliers(*shape), torch.randn(shape), torch.randn(3, *shape)
    heads, angles = torch.randn(*shape[:2], 3, shape[2]), torch.randn(*shape[:2], shape[2] // 2)
    cases = [
        ("rms_norm", x, torch.randn(shape[-1]), 1e-6),
        ("rms_norm", x * 1e-4, None, 1e-6),
        ("rms_norm", x.transpose(0, 1), torch.randn(shape[-1]).bfloat16(), 1e-6),
        ("match_magnitude", x, y),
        ("match_magnitude", x * 1e-5, y),
        ("log_sum_exp", x),
        ("gelu", x),
        ("silu", x),
        ("tanh", x * 1e-3),
        ("tanh", x * 20, 30.0),
        ("gaussian_top_k", y + 3, 1.645),
        ("rotate", heads, angles.cos(), angles.sin()),
        ("altup_predict", streams, torch.randn(*shape[:2], 3, 3)),
        ("altup_correct", streams, y, torch.randn(*shape[:2], 3), 1),
        ("altup_inject", streams, y),
    ]
    for name, *args in cases:
        expected = getattr(references, name)(*args)
        floor = 2e-6 * min(1.0, expected.abs().max().item() * 2) if expected.numel() else 0
        torch.testing.assert_close(getattr(native, name)(*args), expected, rtol=2e-5, atol=floor, msg=name)
    assert torch.equal(native.add(x, y), x + y)
    for other in (y, torch.randn(shape[-1]), 0.3):
        assert torch.equal(native.multiply(x, other), x * other)


@pytest.mark.parametrize("name", ["gelu", "silu", "tanh"])
def test_activations_at_the_extremes(isa, name):
    x = torch.tensor([0.0, 1e-30, -1e-30, 88.0, -88.0, 1e4, -1e4, 1e12, -1e12, torch.nan])
    torch.testing.assert_close(getattr(native, name)(x), getattr(references, name)(x), equal_nan=True)


@pytest.mark.parametrize(("size", "lowest", "highest"), [(32, 0, 15), (16, -32, 31)])
def test_fitted_scales(isa, size, lowest, highest):
    x = with_outliers(203, size)
    x[0], x[1], x[2], x[3] = 0, -3, 3, x[3].abs()
    trials = torch.tensor([(15, 0), (16, -0.5), (14.6, 0.3)] if lowest == 0 else [(-32, 0), (-31.3, 0), (-30.1, 0)])
    found, expected = (module.fit_scales(x, trials, lowest, highest) for module in (native, references))
    same = torch.isclose(found, expected, rtol=1e-3, atol=1e-4).all(1)
    assert same[:4].all() and same.float().mean() > 0.95  # trials that nearly tie may swap
    errors = []
    for scale, offset in (fit[4:].T[..., None] for fit in (found, expected)):
        errors.append((((x[4:] - offset) / scale).round().clamp(lowest, highest) * scale + offset - x[4:]).norm())
    assert errors[0] < 1.01 * errors[1]


def test_log_sum_exp_of_a_whole_vocabulary(isa):
    x = torch.randn(7, 262_147) * 3
    x[0, 9], x[1, 9], x[2, 9], x[3, -1], x[4] = 30, torch.nan, torch.inf, -torch.inf, -torch.inf
    x[5, :100_000], x[6, :100_000], x[6, 9] = -torch.inf, -torch.inf, torch.nan
    torch.testing.assert_close(native.log_sum_exp(x), x.double().logsumexp(1).float(), equal_nan=True)


@pytest.mark.parametrize("dtype", DENSE, ids=str)
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(8, 2, 256), (9, 3, 64), (6, 1, 24), (4, 1, 56), (2, 2, 8)])
def test_paged_attention(isa, dtype, heads, kv_heads, dim):
    slots = torch.randperm(700, dtype=torch.int32)[:600]
    k, v = torch.randn(2, 600, kv_heads, dim)
    pools = torch.full((2, 2, 700, kv_heads, dim), torch.nan, dtype=dtype)
    for pool, module in zip(pools, (native, references), strict=True):
        module.store(k, pool[0], slots)
        module.store(v, pool[1], slots)
    torch.testing.assert_close(pools[0], pools[1], rtol=0, atol=0, equal_nan=True)
    lo, hi = torch.tensor([[0, 0, 0, 5, 7, 60, 599], [1, 31, 600, 37, 40, 591, 600]], dtype=torch.int32)
    q = torch.randn(7, heads, dim) * torch.tensor([0.1, 0.1, 0.1, 1, 10, 1, 1])[:, None, None]
    out = native.attention(q, *pools[0], slots, lo, hi)
    assert relative_error(out, references.attention(q, *pools[0], slots, lo, hi)) < 5e-5
    assert torch.equal(native.attention(q[2:3], *pools[0], slots, lo[2:3], hi[2:3]), out[2:3])


def test_every_operation_has_a_version_that_matches_its_declaration(isa):
    only_for_gpus = {"activated_linear", "gated", "run_rows", "separate_linears"}
    for variant in (each for each in checks.variants() if each.operation.name not in only_for_gpus):
        error = checks.worst_error(variant, variant.operation.versions[native.NAME], torch.device("cpu"))
        assert error <= variant.tolerance, variant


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


@pytest.mark.parametrize(
    ("rest", "message"),
    [([], "takes 4 arguments, not 3"), ([1, 1], "4 arguments, not 5"), ([1] * 14, "too many"), ([None], "eps has")],
)
def test_the_c_names_the_argument_at_fault_and_counts_them(isa, rest, message):
    with pytest.raises(ValueError, match=message):
        extension.launch("rms_norm", torch.zeros(2, 8), torch.zeros(2, 8), None, *rest)


def test_a_wrong_call_raises_instead_of_crashing(isa):
    (packed, _), x = weights("Q4_K", 8, 256), torch.zeros(1, 256)
    pool, q, one = torch.zeros(4, 1, 8), torch.zeros(1, 1, 8), torch.ones(1, dtype=torch.int32)
    calls = [
        lambda: native.linear(torch.zeros(1, 512), packed, "Q4_K", None),
        lambda: native.linear(torch.zeros(1, 256), packed, "Q6_K", torch.float32),
        lambda: native.linear(torch.zeros(1, 256), packed, "Q4_K", None, torch.zeros(1, 9)),
        lambda: native.sparse_linear(torch.zeros(1, 512), packed, "Q4_K", None, kernels.ColumnCopy()),
        lambda: extension.launch("sparse_linear", q[0], x, packed, 12, codebook(None), pool.byte(), one.long()),
        lambda: extension.launch("embedding", x, one.long(), weights("IQ2_S", 2, 256)[0], 22, codebook("IQ2_XS")),
        lambda: native.linears(x, ((packed, "Q4_K"), (packed, "Q6_K")), None),
        lambda: native.gated_linear(x, ((packed[:3], "Q4_K"), (packed, "Q4_K")), None, False),
        lambda: native.embedding(torch.tensor([8]), packed, "Q4_K"),
        lambda: native.embedding(torch.tensor([-1]), packed, "Q4_K"),
        lambda: native.rms_norm(torch.zeros(2, 8), torch.zeros(7), 1e-6),
        lambda: native.altup_correct(torch.zeros(2, 1, 8), torch.zeros(1, 8), torch.zeros(1, 2), 2),
        lambda: native.store(q, pool, one * 4),
        lambda: native.store(q, pool, one.long()),
        lambda: native.attention(q, pool, pool, -one, one * 0, one),
        lambda: native.attention(q, pool, pool, one, one * 0, one * 2),
        lambda: native.attention(q, pool, pool, one, one, one),
        lambda: native.attention(q, pool, pool[:2], one, one * 0, one),
        lambda: extension.launch("gelu", torch.zeros(2, 8)),
        lambda: extension.launch("gelu", torch.zeros(2, 8), torch.zeros(8, 2).T),
        lambda: extension.launch("no such kernel"),
    ]
    for call in calls:
        with pytest.raises((ValueError, TypeError)):
            call()


def test_the_thread_count_changes_no_bit(isa):
    (packed, _), x, threads = weights("Q4_K", 512, 512), torch.randn(9, 512), torch.get_num_threads()
    q, pool, slots = torch.randn(3, 8, 64), torch.randn(900, 2, 64), torch.arange(900, dtype=torch.int32)

    def results(count):
        torch.set_num_threads(count)
        yield native.linear(x, packed, "Q4_K", None)
        yield native.sparse_linear(x, packed, "Q4_K", None, kernels.ColumnCopy())
        yield native.attention(q, pool, pool, slots, slots[:3], slots[-3:])
        yield from (kernel(x.repeat(1, 99)) for kernel in (native.tanh, native.log_sum_exp))

    try:
        one, two, five = (list(results(count)) for count in (1, 2, 5))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, one, two)) and all(map(torch.equal, one, five))


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_a_long_list_of_calls_runs_in_order_and_stops_at_an_error(threads):
    """With more threads than cores, some are always late for a job."""
    x, ids = torch.zeros(2, 64, 2048), torch.tensor([0] * 63 + [1])
    there, back = (extension.prepare("add", x[i], x[1 - i], torch.ones(64, 2048)) for i in (1, 0))
    wrong = extension.prepare("embedding", torch.zeros(64, 2048), ids, x[0, :1].view(torch.uint8), 0, codebook(None))
    extension._native.run((there, back) * 500, threads)
    assert (x[0] == 1000).all()
    with pytest.raises(ValueError, match="embedding: an id is outside"):
        extension._native.run((there, back) * 5 + (wrong, there, back), threads)
    assert (x[0] == 1010).all()


@pytest.mark.slow
def test_without_the_extension_it_runs_and_says_so_once():
    program = (
        "import sys, warnings; sys.modules['gemma3n.kernels.cpu._native'] = None; warnings.simplefilter('always')\n"
        "import gemma3n\n"
        "for _ in range(2): print(len(gemma3n.load('demo').generate('KING', max_tokens=3, temperature=0).tokens))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "GEMMA3N_KERNELS"}
    run = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, env=environment)
    assert run.stdout.split() == ["3", "3"]
    assert run.stderr.count("native kernels are not built") == 1
