"""The Triton kernels: interpreted and compiled without a GPU (`-m triton`), and run on a real one (`-m gpu`)."""

import json
import os
import subprocess
import sys

import gguf
import pytest
import torch
from checkpoints import (
    PIECES,
    W,
    gguf_contents,
    random_blocks,
    random_ids,
    reference_logits,
    references,
    relative_error,
    write_gguf,
)
from places import ROOT

import gemma3n
from gemma3n import kernels
from gemma3n.kernels import checks, cuda, samples
from gemma3n.kernels.cpu import extension
from gemma3n.kernels.operation import OPERATIONS
from gemma3n.kernels.unpack import block_size

pytestmark = pytest.mark.filterwarnings("error:the Triton kernel", "ignore:.*encountered in:RuntimeWarning")
HAS_GPU = torch.cuda.is_available()
# Rounding the operands to each type costs about this much of the largest result.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.triton), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """The interpreter plays an H100, whose tiles are the most varied, but never multiplies in bfloat16."""
    if (request.param == "cuda") != HAS_GPU:
        pytest.skip("interpreting needs CUDA_VISIBLE_DEVICES=''" if HAS_GPU else "needs a CUDA GPU")
    from gemma3n.kernels.cuda import target

    torch.manual_seed(0)
    if not HAS_GPU:
        stand_ins = {None: torch.float16, torch.bfloat16: torch.float32}
        monkeypatch.setattr(target, "capability", lambda device: 90)
        monkeypatch.setattr(target, "operand_type", lambda dtype, device: stand_ins.get(dtype, dtype))
        monkeypatch.setattr(cuda, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(extension, "active", "reference")
    return torch.zeros(0, device=request.param).device


@pytest.fixture
def gpu(device):
    """The unguarded kernels, taking and giving tensors on the CPU."""

    class Kernels:
        def __getattr__(self, name):
            return lambda *args: cuda.version(OPERATIONS[name])(*checks.moved(args, device)).cpu()

    return Kernels()


@pytest.fixture
def launched(device, monkeypatch):
    from gemma3n.kernels.cuda import target

    names, launch = [], target.launch
    monkeypatch.setattr(
        target, "launch", lambda kernel, *a, **k: names.append(kernel.fn.__name__) or launch(kernel, *a, **k)
    )
    return names


def is_rowwise(operation):
    cuda.register_versions()
    return cuda.NAME in operation.versions and operation.versions[cuda.NAME].__module__.endswith("rowwise")


def matrix(kind, rows, width):
    """The stored matrix, its packing, and its values according to gguf."""
    if isinstance(kind, torch.dtype):
        stored = torch.randn(rows, width).to(kind)
        return stored, None, stored.float()
    blocks = random_blocks(kind, rows, width)
    return torch.from_numpy(blocks), kind, torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))


@pytest.mark.parametrize("kind", [*samples.DENSE, *cuda.PACKINGS], ids=str)
def test_every_type_of_weight(gpu, kind):
    width = 1093 if isinstance(kind, torch.dtype) else 1056 if block_size(kind)[0] == 32 else 1280  # ragged tiles
    stored, packing, values = matrix(kind, 6, width)
    ids = torch.tensor([[5, 0, 5], [1, 2, 3]], dtype=torch.int32)
    torch.testing.assert_close(gpu.embedding(ids, stored, packing), values[ids], rtol=1e-6, atol=1e-5)
    torch.testing.assert_close(
        gpu.dequantize(stored.view(2, 3, -1), packing), values.view(2, 3, -1), rtol=1e-6, atol=1e-5
    )
    for tokens in (2, 5):
        x = torch.randn(1, tokens, width)
        assert relative_error(gpu.linear(x, stored, packing, torch.float32), x @ values.T) < TOLERANCES[torch.float32]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("kind", ["Q4_K", torch.float16], ids=str)
def test_products_of_every_size_with_gates(gpu, kind, dtype):
    stored, packing, values = matrix(kind, 133, 256)
    for tokens in (0, 1, 4, 17, 64, 131):
        x, gate = torch.randn(tokens, 256), torch.randn(tokens, 133) * (torch.rand(tokens, 133) < 0.04)
        found = gpu.linear(x, stored, packing, dtype, gate)
        assert found.shape == gate.shape and not found[gate == 0].any()
        assert not tokens or relative_error(found, x @ values.T * gate) < 2 * TOLERANCES[dtype]


@pytest.mark.parametrize("tokens", [1, 9, 70])
def test_a_gpu_without_bfloat16_does_not_overflow(gpu, monkeypatch, tokens):
    from gemma3n.kernels.cuda import target

    monkeypatch.undo()
    monkeypatch.setattr(target, "capability", lambda device: 75)
    stored, packing, values = matrix("Q8_0", 40, 256)
    x = torch.randn(tokens, 256) * torch.logspace(7, -9, tokens)[:, None]
    for dtype in (None, torch.float16, torch.bfloat16):
        for found, expected in zip(gpu.linear(x, stored, packing, dtype), x @ values.T, strict=True):
            assert relative_error(found, expected) < TOLERANCES[torch.float16]


@pytest.mark.parametrize("tokens", [2, 9])
def test_nan_stays_in_its_own_row_of_a_product(gpu, tokens):
    x = torch.randn(tokens, 256)
    x[1, 77] = torch.nan
    out = gpu.linear(x, *matrix("Q4_K", 20, 256)[:2], None)
    assert out[1].isnan().all() and out.isnan().any(1).sum() == 1


@pytest.mark.parametrize("shape", [(1, 1, 2), (2, 3, 42), (1, 3, 2048), (1, 0, 8)])
def test_rowwise_kernels(gpu, shape):
    x, y, streams = torch.randn(shape) * 1e5, torch.randn(shape), torch.randn(3, *shape)
    heads, angles = torch.randn(*shape[:2], 3, shape[2]), torch.randn(shape[1], shape[2] // 2)
    cases = [
        ("rms_norm", x, torch.randn(shape[-1]), 1e-6),
        ("rms_norm", y * 1e-4, None, 1e-6),
        ("rms_norm", x.transpose(0, 1), torch.randn(shape[-1]).bfloat16(), 1e-6),
        ("match_magnitude", x, y),
        ("match_magnitude", y * 1e-5, y),
        ("gaussian_top_k", y + 3, 0.845),
        ("gaussian_top_k", y * torch.nan, 0.845),
        ("rotate", heads, angles.cos(), angles.sin()),
        ("altup_predict", streams, torch.randn(*shape[:2], 3, 3)),
        ("altup_correct", streams, y, torch.randn(*shape[:2], 3), 1),
        ("altup_inject", streams, y),
    ]
    assert {name for name, *_ in cases} == {name for name, op in OPERATIONS.items() if is_rowwise(op)}
    for name, *args in cases:
        found, expected = getattr(gpu, name)(*args), getattr(references, name)(*args)
        floor = 3e-6 * min(1.0, 2 * expected.nan_to_num().abs().max().item()) if expected.numel() else 0
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=floor, equal_nan=True, msg=name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(8, 2, 256), (9, 3, 64), (6, 1, 10)])
def test_paged_attention(gpu, device, launched, dtype, heads, kv_heads, dim):
    slots, (k, v) = torch.randperm(200, dtype=torch.int32)[:150], torch.randn(2, 150, kv_heads, dim)
    pools = torch.full((2, 200, kv_heads, dim), torch.nan, dtype=dtype)
    written = pools.to(device, copy=True)
    for x, pool, expected in zip((k, v), written, pools, strict=True):
        cuda.version(kernels.store)(x.to(device), pool, slots.to(device))
        references.store(x, expected, slots)
    torch.testing.assert_close(written.cpu(), pools, rtol=0, atol=0, equal_nan=True)

    decoding = torch.tensor([[0, 0, 5, 149], [1, 150, 77, 150]], dtype=torch.int32)
    ends = torch.arange(80, 150, dtype=torch.int32) + 1
    two_windows = torch.stack([torch.where(ends > 110, 110, ends - 40), ends]).int()  # a second sequence from slot 110
    for lo, hi in (decoding, two_windows):
        q = torch.randn(len(lo), heads, dim) * dim**-0.5 * 3
        expected = references.attention(q, *pools, slots, lo, hi)
        assert relative_error(gpu.attention(q, *pools, slots, lo, hi), expected) < 2 * TOLERANCES[dtype]
    assert launched[2:] == ["attention_kernel", "merge_kernel", "attention_kernel"]


def test_padding_the_slots_as_a_graph_does_changes_no_bit(gpu):
    q, pools, slots = torch.randn(1, 2, 16), torch.randn(2, 70, 1, 16).half(), torch.arange(70, dtype=torch.int32)
    lo, hi = torch.tensor([[0], [70]], dtype=torch.int32)
    assert torch.equal(gpu.attention(q, *pools, slots, lo, hi), gpu.attention(q, *pools, slots.repeat(15), lo, hi))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("pool", [0, 1])
@pytest.mark.parametrize("tokens", [6, 70])
def test_one_sequences_nan_does_not_reach_another(gpu, tokens, pool, bad):
    pools, slots = torch.randn(2, tokens, 1, 16), torch.arange(tokens, dtype=torch.int32)
    pools[pool, 1, 0, 3] = bad
    out = gpu.attention(torch.rand(tokens, 2, 16), *pools, slots, torch.where(slots < 3, 0, 3).int(), slots + 1)
    assert (~out.isfinite()).flatten(1).any(1).nonzero().flatten().tolist() == [1, 2]


def test_a_wrong_call_raises_and_blames_no_kernel(device, monkeypatch):
    monkeypatch.setattr(cuda, "_sound", {})
    x, pool = torch.zeros(2, 1, 8, device=device), torch.zeros(4, 1, 16, device=device)
    for call in (
        lambda: kernels.linear(x, pool[:, 0], None, None),
        lambda: kernels.rms_norm(x, pool[0, 0], 1e-6),
        lambda: kernels.store(x, pool, torch.zeros(2, dtype=torch.int32, device=device)),
    ):
        with pytest.raises(RuntimeError):
            call()
    assert list(cuda._sound.values()) == [True] * 3


@pytest.mark.parametrize("fault", ["wrong", "does not compile", "fails later"])
def test_a_faulty_kernel_gives_way_with_one_warning(device, monkeypatch, recwarn, fault):
    real = cuda.version(kernels.rms_norm)

    def faulty(x, weight, eps):
        if fault == "does not compile" or (fault == "fails later" and x.shape[-1] == 24):
            raise RuntimeError("out of resource: shared memory")
        return real(x, weight, eps) * (1.001 if fault == "wrong" else 1)

    monkeypatch.setattr(cuda, "_sound", {})
    monkeypatch.setitem(kernels.rms_norm.versions, cuda.NAME, faulty)
    x, state = torch.randn(3, 24, device=device), torch.get_rng_state()
    for _ in range(2):
        assert torch.equal(kernels.rms_norm(x, None, 1e-6), references.rms_norm(x, None, 1e-6))
    (warning,) = [str(each.message) for each in recwarn if "Triton kernel" in str(each.message)]
    assert "rms_norm" in warning and ("off by 1.0e-03" if fault == "wrong" else "shared memory") in warning
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("name", "dtype", "tolerance"), [("gemma3n", torch.float32, 1e-4), ("llama", None, 2e-2)])
def test_a_whole_model_matches_transformers(device, launched, folders, name, dtype, tolerance):
    lm, ids = gemma3n.load(folders[name], device, dtype), random_ids(W + 4)
    context = lm.context()
    found = torch.cat([context.decode(ids[:-1], logits="all"), context.decode(ids[-1:])]).cpu()
    assert relative_error(found, reference_logits(name, ids)) < tolerance
    everything = {each for module in ("paged", "products", "rowwise") for each in dir(getattr(cuda, module))}
    assert name != "gemma3n" or set(launched) == {each for each in everything if each.endswith("_kernel")}


def test_a_triton_that_cannot_run_is_given_up_once(device, monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(cuda, "_unusable", set())
    cuda.register_versions()
    monkeypatch.setitem(kernels.rms_norm.versions, cuda.NAME, fail)
    with pytest.warns(RuntimeWarning, match="Triton cannot be used.*C compiler") as caught:
        for _ in range(2):
            assert gemma3n.load("demo", device).generate("A", max_tokens=2, ignore_eos=True).tokens
    assert len(caught) == 1 and not cuda.serves(device)


def test_a_packed_model_matches_the_exact_one(device, launched, tmp_path):
    path, ids = write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"), "Q4_0"), random_ids(W + 2)
    found = gemma3n.load(path, device, table_on_device=True).context().decode(ids).cpu()
    assert {"gemv_kernel", "gemm_kernel", "lookup_kernel"} <= set(launched)
    with torch.enable_grad():  # which selects the reference
        expected = gemma3n.load(path, "cpu", torch.float32).model(torch.tensor([ids]))[0, -1:].detach()
    assert relative_error(found[:, :PIECES], expected[:, :PIECES]) < (0.1 if HAS_GPU else 0.01)


@pytest.mark.triton
@pytest.mark.parametrize(("capability", "shared_kb"), [(75, 64), (80, 99), (90, 227)])  # sm_86 and sm_89 have 99
def test_every_kernel_compiles_and_fits(capability, shared_kb):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-P", str(ROOT / "tests/support/triton_compiler.py"), str(capability)]
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr[-3000:]
    compiled = [json.loads(line) for line in run.stdout.splitlines()]
    assert len({each["kernel"] for each in compiled}) == 13
    assert max(each["shared"] for each in compiled) <= shared_kb * 1024
    usual = [each for each in compiled if each["kernel"] == "gemm_kernel" and " in " not in each["variant"]]
    assert all(each["tensor_cores"] for each in usual) or capability < 80
    assert not any(each["stack"] for each in compiled if each["kernel"] == "gemv_kernel")
