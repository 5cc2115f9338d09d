"""Types and mixes, importance matrices, and `compare`."""

import json
import re
import struct
import sys

import gguf
import libgguf
import numpy as np
import pytest
import torch
import transformers
from checkpoints import PIECES, gguf_contents, reference, write_gguf
from conversions import (
    WIDE_LLAMA,
    folder_weights,
    gguf_metadata,
    gguf_tensors,
    gguf_types,
    gguf_values,
    ignore_caveats,
    prose,
    save_model,
)

import gemma3n
from gemma3n import convert_model
from gemma3n.api.cli import main
from gemma3n.convert.checkpoint import Stored
from gemma3n.convert.quantize.encode import encode

pytestmark = ignore_caveats
# The error of each type on Gaussian values, as a share of their norm, with a tenth to spare.
ERRORS = {"F32": 0, "F16": 3e-4, "BF16": 2e-3, "Q8_0": 0.006, "Q6_K": 0.02, "Q5_K": 0.04, "Q5_1": 0.042}
ERRORS |= {"Q5_0": 0.048, "Q4_K": 0.08, "Q4_1": 0.087, "Q4_0": 0.095, "IQ4_XS": 0.085, "IQ4_NL": 0.085}
ERRORS |= {"Q3_K": 0.166, "Q2_K": 0.33}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return convert_model(save_model(WIDE_LLAMA, folder), folder / "f32.gguf").path


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(prose()[:400], encoding="utf-8")
    return tmp_path / "text.txt"


def run(*args):
    assert main(list(map(str, args))) == 0


@pytest.mark.parametrize(
    ("mix", "down", "first_down", "head", "narrow"),
    [
        ("f16", "F16", "F16", "F16", "F16"),
        ("bf16", "BF16", "BF16", "BF16", "BF16"),
        ("q8_0", "Q8_0", "Q8_0", "Q8_0", "Q8_0"),
        ("q4_0", "Q4_0", "Q4_0", "Q6_K", "Q4_0"),
        ("q4_1", "Q4_1", "Q4_1", "Q6_K", "Q4_1"),
        ("q5_0", "Q5_0", "Q5_0", "Q6_K", "Q5_0"),
        ("q5_1", "Q5_1", "Q5_1", "Q6_K", "Q5_1"),
        ("q4_k_m", "Q4_K", "Q6_K", "Q6_K", "Q5_0"),
        ("q5_k_m", "Q5_K", "Q6_K", "Q6_K", "Q5_1"),
        ("q6_k", "Q6_K", "Q6_K", "Q6_K", "Q8_0"),
        ("q2_k", "Q3_K", "Q3_K", "Q6_K", "Q4_0"),
        ("q3_k_s", "Q3_K", "Q3_K", "Q6_K", "Q4_0"),
        ("q3_k_m", "Q4_K", "Q4_K", "Q6_K", "Q5_0"),
        ("q3_k_l", "Q5_K", "Q5_K", "Q6_K", "Q5_1"),
        ("q4_k_s", "Q4_K", "Q5_K", "Q6_K", "Q5_0"),
        ("q5_k_s", "Q5_K", "Q5_K", "Q6_K", "Q5_1"),
        ("iq4_nl", "IQ4_NL", "Q5_K", "Q6_K", "IQ4_NL"),
        ("IQ4_XS", "IQ4_XS", "Q5_K", "Q6_K", "IQ4_NL"),
    ],
)
def test_each_mix(wide, tmp_path, mix, down, first_down, head, narrow):
    path = convert_model(wide, tmp_path / "q.gguf", type=mix).path
    kinds, exact = gguf_types(path), gguf_values(wide)
    names = ["blk.1.ffn_down", "blk.0.ffn_down", "output", "blk.1.attn_output", "token_embd", "output_norm"]
    main_type = re.sub("_[sml]$", "", mix).upper()
    assert [kinds[f"{name}.weight"] for name in names] == [down, first_down, head, narrow, main_type, "F32"]
    for name, values in gguf_values(path).items():
        assert np.linalg.norm(values - exact[name]) <= ERRORS[kinds[name]] * np.linalg.norm(exact[name]), name
    assert gguf.LlamaFileType(gguf_metadata(path)["general.file_type"][0]).name == f"MOSTLY_{mix.upper()}"
    assert convert_model(path, tmp_path / "again.gguf", type=mix).path.read_bytes() == path.read_bytes()


def test_gemma3n_keeps_its_small_matrices_and_odd_rows_fall_back(folders, tmp_path):
    kinds = gguf_types(convert_model(folders["gemma3n"], tmp_path / "a.gguf", type="q4_0").path)
    assert {kinds[name] for name in kinds if "altup" in name or "laurel" in name or "model_proj" in name} == {"F32"}
    assert kinds["blk.5.attn_k.weight"] == kinds["blk.0.inp_gate.weight"] == "Q4_0"
    kinds = gguf_types(convert_model(folders["gemma3n-odd"], tmp_path / "b.gguf", type="q4_k_m").path)
    assert kinds["blk.0.ffn_up.weight"] == kinds["output.weight"] == "F16"


def test_tensor_types_and_the_dry_run(wide, tmp_path, capsys):
    flags = [wide, tmp_path / "m.gguf", "--tensor-type", r"blk\.0\.ffn=q4_k", "--tensor-type", "ffn_(?=up)=Q8_0"]
    run("convert", *flags, "--dry-run")
    plan = capsys.readouterr().out
    assert not list(tmp_path.iterdir()) and "F32 -> Q4_K" in plan
    run("convert", *flags)
    assert f"({(tmp_path / 'm.gguf').stat().st_size:,} bytes)" in plan
    before, after = gguf_tensors(wide), gguf_tensors(tmp_path / "m.gguf")
    expected = {f"blk.{layer}.ffn_up.weight": "Q8_0" for layer in range(8)}
    expected |= {f"blk.0.ffn_{part}.weight": "Q4_K" for part in ("up", "gate", "down")}
    assert {name: after[name][0] for name in after if after[name] != before[name]} == expected


def test_types_in_a_folder(folders, tmp_path):
    convert_model(folders["llama"], tmp_path / "hf", type="bf16", tensor_types={"embed_tokens": "f16"})
    written = folder_weights(tmp_path / "hf")
    for name, weight in reference("llama").state_dict().items():
        expected = weight.to(torch.float16 if "embed" in name else torch.bfloat16)
        assert written[name].dtype == expected.dtype and torch.equal(written[name], expected)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf").dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K"])
def test_k_quants_are_as_accurate_as_libggufs(kind, kernel_set):
    rng, shape = np.random.default_rng(0), (64, 1024)
    normal = rng.normal(size=shape)
    by_group = np.repeat(rng.normal(size=(64, 32)), 32, 1)
    usual = [normal * 0.02, normal * 1e4, rng.standard_t(4, shape), normal * (by_group > 0), normal * 2**by_group]
    odd = [normal * size for size in (0, 1e-42, 1e-20, 1e-6)] + [rng.standard_cauchy(shape).clip(-1e4, 1e4), by_group]
    odd += [abs(normal), -abs(normal), normal + 50, normal - 50, normal.round(), normal * (rng.random(shape) < 0.02)]
    code = gguf.GGMLQuantizationType[kind]
    for index, case in enumerate(usual + odd):
        values = torch.tensor(case).bfloat16().float().numpy()
        packed = encode("case", Stored(torch.tensor(values)), kind).data.numpy(), libgguf.quantize_rows(values, code)
        ours, theirs = (np.linalg.norm(gguf.dequantize(data, code) - values) for data in packed)
        assert ours <= theirs * (1.01 if index < len(usual) else 1.25), (index, ours / theirs)


def test_only_iq_types_need_libgguf(wide, tmp_path, monkeypatch):
    quantized = convert_model(wide, tmp_path / "k.gguf", type="q6_k").path
    monkeypatch.setitem(sys.modules, "libgguf", None)
    convert_model(wide, tmp_path / "q8.gguf", type="q8_0")
    assert gguf_tensors(convert_model(quantized, tmp_path / "copy.gguf").path) == gguf_tensors(quantized)
    with pytest.raises(gemma3n.InvalidArgument, match="libgguf"):
        convert_model(wide, tmp_path / "m.gguf", type="iq4_xs")
    imatrix = write_imatrix(tmp_path / "i.gguf", wide, lambda _, width: np.ones(width))
    with pytest.raises(gemma3n.MissingExtra, match="importance matrix needs the libgguf"):
        convert_model(wide, tmp_path / "q4.gguf", type="q4_0", imatrix=imatrix)
    for source, kind in [(wide, "q8_0"), (wide, None), (quantized, "q6_k")]:
        with pytest.raises(gemma3n.InvalidArgument, match="importance matrix would have no effect"):
            convert_model(source, tmp_path / "unweighted.gguf", type=kind, imatrix=imatrix)
    with pytest.warns(RuntimeWarning, match="quantized again"):
        convert_model(quantized, tmp_path / "again.gguf", type="q8_0")


def test_imatrix_holds_the_squared_inputs_that_transformers_sees(folders, exact, text, tmp_path):
    run("imatrix", "-m", folders["gemma3n"], "-f", text, "-o", tmp_path / "i.gguf", "--dtype", "float32")
    model, inputs = reference("gemma3n"), {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA3N, 6)
    hooks = [
        module.register_forward_pre_hook(lambda _, args, name=name: inputs.update({names.get_name(name): args[0]}))
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and ".layers." in name and "altup" not in name
    ]
    ids = exact.tokenizer.encode(text.read_text(encoding="utf-8"))[:-1]
    with torch.no_grad():
        model(torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    stored = gguf_values(tmp_path / "i.gguf")
    assert len(inputs) == 6 * 11 - 4 and gguf_metadata(tmp_path / "i.gguf")["general.type"][0] == "imatrix"
    for name, rows in inputs.items():
        expected = rows[0].square().sum(0).numpy()
        np.testing.assert_allclose(stored[f"{name}.weight.in_sum2"], expected, atol=1e-3 * expected.max())
        assert stored[f"{name}.weight.counts"] == len(ids)


def write_imatrix(path, model, importance):
    """`importance(name, width)` gives the entry of each matrix in the layers."""
    tensors = {}
    for name, values in gguf_values(model).items():
        if name.startswith("blk.") and values.ndim == 2:
            sums = importance(name, values.shape[1]).astype("f4")
            tensors |= {f"{name}.in_sum2": sums * 4, f"{name}.counts": np.full(1, 4, "f4")}
    return write_gguf(path, {"general.architecture": "imatrix"}, tensors)


@pytest.mark.parametrize("mix", ["q4_k_m", "q4_0"])
def test_important_columns_get_less_error_and_follow_a_slice(wide, tmp_path, mix):
    def importance(name, width):  # layer N cares for every eighth column, from column N
        return np.where(np.arange(width) % 8 == int(name.split(".")[1]), 100, 1)

    imatrix = write_imatrix(tmp_path / "i.gguf", wide, importance)
    cut = {"type": mix, "prune_layers": [0, 1], "ffn_widths": 128}
    plain = gguf_values(convert_model(wide, tmp_path / "a.gguf", **cut).path)
    weighted = gguf_values(convert_model(wide, tmp_path / "b.gguf", imatrix=imatrix, **cut).path)
    for part in ("ffn_up", "ffn_down"):
        name = f"blk.1.{part}.weight"
        exact = gguf_values(wide)[f"blk.3.{part}.weight"][: len(plain[name]), : plain[name].shape[1]]
        errors = [np.linalg.norm((values[name] - exact)[:, 3::8]) for values in (plain, weighted)]
        assert errors[1] < 0.85 * errors[0]


def dat_bytes(imatrix):
    """The entries of a GGUF importance matrix in llama.cpp's older form, without the optional end."""
    sums = {name.removesuffix(".in_sum2").encode(): v for name, v in gguf_values(imatrix).items() if "in_sum2" in name}
    entries = [struct.pack(f"<i{len(n)}sii", len(n), n, 4, len(v)) + v.tobytes() for n, v in sums.items()]
    return struct.pack("<i", len(entries)) + b"".join(entries)


def test_the_older_form_of_an_imatrix_gives_the_same_weights(wide, tmp_path):
    imatrix = write_imatrix(tmp_path / "i.gguf", wide, lambda name, width: 1 + np.arange(width) % len(name))
    dat, data = tmp_path / "i.dat", dat_bytes(imatrix)

    def quantized(imatrix):
        return convert_model(wide, tmp_path / "m.gguf", type="q4_0", imatrix=imatrix, force=True).path

    expected = gguf_tensors(quantized(imatrix))
    assert expected != gguf_tensors(quantized(None))
    for end in (b"", struct.pack("<ii", 7, 5) + b"plays"):
        dat.write_bytes(data + end)
        assert gguf_tensors(quantized(dat)) == expected
    keys = gguf_metadata(tmp_path / "m.gguf")
    assert [keys[f"quantize.imatrix.{key}"][0] for key in ("chunks_count", "dataset")] == [7, "plays"]
    dat.write_bytes(data[:-3])
    with pytest.raises(gemma3n.BadCheckpoint, match="truncated"):
        quantized(dat)


def test_a_wrong_imatrix_is_named(wide, folders, text, tmp_path):
    narrow = write_imatrix(tmp_path / "narrow.gguf", wide, lambda _, width: np.ones(width // 2))
    damaged = write_imatrix(tmp_path / "nan.gguf", wide, lambda _, width: np.full(width, np.nan))
    for source, imatrix, message in [
        (wide, narrow, "another model's"),
        (wide, damaged, "damaged"),
        (folders["llama"], narrow, "8 layers, not 2"),
        (wide, wide, "not an importance matrix"),
        (wide, text, "not an importance matrix"),
        (wide, tmp_path / "absent.gguf", "cannot read"),
    ]:
        with pytest.raises(gemma3n.Error, match=message):
            convert_model(source, tmp_path / "m.gguf", type="q4_0", imatrix=imatrix)


def test_compare_reports_what_transformers_computes(folders, exact, text, tmp_path, capsys):
    rough = convert_model(folders["gemma3n"], tmp_path / "m.gguf", tensor_types={r"blk\.[2-5]\.ffn": "q4_0"}).path
    run("compare", folders["gemma3n"], rough, "-f", text, "--layers", "--json", "--dtype", "float32")
    report = json.loads(capsys.readouterr().out)
    ids = torch.tensor(exact.tokenizer.encode(text.read_text(encoding="utf-8")))
    with torch.no_grad():
        a, b = (
            model(ids[None, :-1], use_cache=False, output_hidden_states=True)
            for model in (reference("gemma3n"), gemma3n.load(rough).to_transformers())
        )
    log_a, log_b = a.logits[0].log_softmax(-1), b.logits[0].log_softmax(-1)
    expected = {
        "tokens": len(ids) - 1,
        "perplexity_a": torch.nn.functional.nll_loss(log_a, ids[1:]).exp().item(),
        "perplexity_b": torch.nn.functional.nll_loss(log_b, ids[1:]).exp().item(),
        "kl_divergence": torch.nn.functional.kl_div(log_b, log_a, reduction="batchmean", log_target=True).item(),
        "top_token_agreement": (log_a.argmax(-1) == log_b.argmax(-1)).float().mean().item(),
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    after_a, after_b = (out.hidden_states[3].movedim(-2, 0).flatten(1) for out in (a, b))
    error = ((after_b - after_a).norm(dim=1) / after_a.norm(dim=1)).mean().item()
    assert report["layer_errors"][:3] == pytest.approx([0, 0, error], rel=1e-3) and error > 0.01


def test_compare_takes_padded_vocabularies_but_not_other_models(folders, text, tmp_path, capsys):
    launch = write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n", "launch"))
    assert gemma3n.load(launch).model.config.vocab_size == PIECES
    run("compare", folders["gemma3n"], launch, "-f", text)
    assert "0.000000 mean" in (out := capsys.readouterr().out) and "100.00%" in out
    for other, message in [("demo", "different tokenizers"), (folders["llama"], "layers cannot be compared")]:
        assert main(["compare", str(launch), str(other), "-f", str(text), "--layers"]) == 1
        assert message in capsys.readouterr().err
