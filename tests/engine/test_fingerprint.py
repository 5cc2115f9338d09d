"""What tells one model's saved state from another's."""

import copy
import dataclasses
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import gguf_contents, write_gguf
from places import DATA
from torch import nn

import gemma3n
from gemma3n.engine.saving import file_digests
from gemma3n.engine.saving.fingerprint import fingerprint, fingerprint_v1
from gemma3n.model.blocks import SiLU

MODEL = DATA / "cache-v1-model.gguf"
IDS = torch.arange(10, 40)[None]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the process's page map")


def reconfigure(model, **changes):
    model.config = dataclasses.replace(model.config, **changes)


CHANGES = {
    "one value": lambda m: m.layers[1].mlp.up_proj.weight.data[5, 7].add_(1),
    "the last value": lambda m: m.embed_tokens.weight.data[-1, -1].add_(1),
    "epsilon": lambda m: setattr(m.layers[2].input_layernorm, "eps", 1e-2),
    "sparsity": lambda m: setattr(m.layers[0].mlp.sparsity, "quantile", 1.0),
    "no sparsity": lambda m: setattr(m.layers[0].mlp, "sparsity", None),
    "attention scale": lambda m: setattr(m.layers[0].self_attn, "scale", 0.5),
    "embedding scale": lambda m: setattr(m.embed_tokens, "scale", 3),
    "active stream": lambda m: setattr(m.layers[1].altup, "active", 1),
    "output scale": lambda m: setattr(m.layers[1], "scale_corrected_output", False),
    "frequencies in place": lambda m: m.frequencies["full"].div_(8),
    "new frequencies": lambda m: setattr(m, "frequencies", {k: f / 2 for k, f in m.frequencies.items()}),
    "our activation": lambda m: setattr(m.layers[1].mlp, "act_fn", SiLU()),
    "torch's activation": lambda m: setattr(m.layers[1], "act_fn", nn.LeakyReLU(0.3)),
    "window": lambda m: reconfigure(m, window=3),
    "logit cap": lambda m: reconfigure(m, logit_cap=2.0),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_whatever_changes_the_logits_gets_a_cache_refused(exact, fresh, tmp_path, change):
    exact.context().save(tmp_path / "cache")
    lm = fresh()
    lm.context().load(tmp_path / "cache")
    CHANGES[change](lm.model)
    assert not torch.equal(lm.model(IDS), exact.model(IDS))
    with pytest.raises(gemma3n.BadSavedState, match="another model"):
        lm.context().load(tmp_path / "cache")


@pytest.mark.parametrize("key", ["rope.freq_base", "attention.layer_norm_rms_epsilon", "rope.scaling.factor"])
def test_settings_from_the_file_count(tmp_path, key):
    metadata, tensors = gguf_contents("gemma3")
    metadata |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 2.0}
    changed = metadata | {f"gemma3.{key}": metadata[f"gemma3.{key}"] * 2.0}
    a, b = (gemma3n.load(write_gguf(tmp_path / f"{i}.gguf", m, tensors)) for i, m in enumerate([metadata, changed]))
    assert fingerprint(a.model) != fingerprint(b.model)


@pytest.mark.parametrize("packing", ["F16", "Q4_0"])
def test_the_dtype_and_copying_do_not_count(tmp_path, packing):
    path = write_gguf(tmp_path / "m.gguf", *gguf_contents("gemma3n"), packing)
    models = [gemma3n.load(path, dtype=dtype).model for dtype in (None, "float32", "bfloat16", "float16")]
    assert len({fingerprint(model) for model in [*models, copy.deepcopy(models[0]).train()]}) == 1


def test_both_definitions_are_pinned():
    """People's files carry these values. If one changes, the code is wrong."""
    model = gemma3n.load(MODEL).model
    assert fingerprint(model) == "b9ebcea012b58c38140cd2e9f9040982"
    assert fingerprint(gemma3n.load("demo").model) == "c85c39848bf0f05c049fc59d1d23d5bd"
    assert fingerprint_v1(model).startswith("594a924d")


def test_a_run_without_saved_state_hashes_nothing(demo, monkeypatch):
    monkeypatch.setattr("gemma3n.engine.saving.fingerprint._weight_digests", None)
    assert len(demo.session(max_tokens=2, ignore_eos=True).send("Hi", echo=False).tokens) == 2


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A copy of the small model that is treated as a large one, and the reads that hashing it makes."""
    reads, pieces = [], file_digests.MappedRegion._pieces
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(file_digests, "_LEAST_FILE_SIZE", 0)
    monkeypatch.setattr(file_digests, "_SETTLING_SECONDS", -1)
    monkeypatch.setattr(file_digests.MappedRegion, "_pieces", lambda *args: reads.append(1) or pieces(*args))
    return Path(shutil.copy(MODEL, tmp_path / "m.gguf")), reads


def from_memory(model):
    """A deep copy lies in no file."""
    return fingerprint(copy.deepcopy(model))


@on_linux
def test_a_file_is_read_once_and_an_edit_of_its_private_map_still_shows(large):
    path, reads = large
    plain = fingerprint(gemma3n.load(path).model)
    first, model = len(reads), gemma3n.load(path).model
    assert first and fingerprint(model) == plain == from_memory(model) and len(reads) == first
    last_byte = model.embed_tokens_per_layer.weight.detach().view(torch.uint8).numpy().reshape(-1)[-1:]
    last_byte ^= 1
    assert plain != fingerprint(model) == from_memory(model)
    last_byte ^= 1
    assert fingerprint(model) == plain


@on_linux
def test_a_file_that_changes_or_is_replaced_is_not_taken_for_the_old_one(large, tmp_path):
    path, _ = large
    plain, times = fingerprint(gemma3n.load(path).model), path.stat()
    with path.open("r+b") as file:
        file.seek(times.st_size // 2)
        file.write(bytes(64))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    model = gemma3n.load(path).model
    assert plain != (changed := fingerprint(model)) == from_memory(model)
    os.replace(shutil.copy(MODEL, tmp_path / "new"), path)
    assert (fingerprint(model), fingerprint(gemma3n.load(path).model)) == (changed, plain)


@on_linux
def test_a_damaged_or_unwritable_record_does_no_harm(large, tmp_path, monkeypatch):
    model = gemma3n.load(large[0]).model
    plain = fingerprint(model)
    (record,) = (tmp_path / "home").rglob("*.json")
    record.write_text("[")
    assert fingerprint(model) == plain
    monkeypatch.setenv("XDG_CACHE_HOME", str(record))
    assert fingerprint(model) == plain
