"""The native kernels other than products, each against its torch reference."""

import pytest
import torch
from checkpoints import references, relative_error
from kernel_inputs import DENSE, with_outliers

from gemma3n.kernels.cpu import native


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_converts_exactly_both_ways(isa, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 256)
    torch.testing.assert_close(native.dequantize(values, None), values.float(), rtol=0, atol=0, equal_nan=True)
    neighbours = values.float().flatten()
    x = torch.cat([neighbours, (neighbours + neighbours.roll(1)) / 2, neighbours * 1.0003]).view(-1, 2, 3)
    pool = torch.zeros(x.shape, dtype=dtype)
    native.store(x, pool, torch.arange(len(x), dtype=torch.int32))
    torch.testing.assert_close(pool, x.to(dtype), rtol=0, atol=0, equal_nan=True)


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
