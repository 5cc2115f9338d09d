"""A conversion that is refused, fails or is killed loses nothing and leaves nothing under the final name."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from checkpoints import gguf_contents, write_gguf
from conversions import ignore_caveats
from filelock import FileLock

import gemma3n
from gemma3n import convert_model
from gemma3n.api.cli import main
from gemma3n.convert.checkpoint import Stored
from gemma3n.convert.output import OutputTensor
from gemma3n.convert.selection import Selection
from gemma3n.files.writing import replacing
from gemma3n.kernels.memory import MappedFile

pytestmark = ignore_caveats
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
LAYOUTS = [("m.gguf", None), ("m.gguf", "200K"), ("hf", None)]
# Converts as the command does, but stops for good some blocks into the writing.
STALLING = """
import itertools, sys, time
from gemma3n.api.cli import main
from gemma3n.convert import output

def stalling(*args, blocks=output._in_order):
    yield from itertools.islice(blocks(*args), 10)
    print("stalled", flush=True)
    time.sleep(3600)

output._in_order = stalling
sys.exit(main(sys.argv[1:]))
"""


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(("dest", "split"), LAYOUTS)
def test_nothing_is_replaced_without_force(folders, tmp_path, dest, split):
    path = convert_model(folders["llama"], tmp_path / dest, split_max_size=split).path
    before = contents(tmp_path)
    with pytest.raises(gemma3n.FileAccessError, match="--force"):
        convert_model(folders["llama"], tmp_path / dest, split_max_size=split)
    with pytest.raises(gemma3n.InvalidArgument, match="being read"):
        convert_model(path, tmp_path / dest, split_max_size=split, force=True)
    assert contents(tmp_path) == before
    convert_model(folders["llama"], tmp_path / dest, split_max_size=split, force=True, ffn_widths=95)
    assert gemma3n.load(path).model.config.ffn_widths == (95, 95) and contents(tmp_path).keys() == before.keys()


def test_force_replaces_only_the_model_in_a_folder(folders, tmp_path):
    convert_model("demo", tmp_path)
    mine = [tmp_path / "notes.txt", tmp_path / "model-backup.safetensors"]
    for path in mine:
        path.write_text("mine")
    result = convert_model(folders["llama"], tmp_path, split_max_size="200K", force=True)
    assert set(tmp_path.iterdir()) == {*result.files, *mine}
    assert not (tmp_path / "model.safetensors").exists() and not (tmp_path / "tokenizer.json").exists()


@posix
@pytest.mark.parametrize(("dest", "split"), LAYOUTS)
def test_a_write_that_fails_halfway_keeps_the_old_model(folders, tmp_path, dest, split):
    import resource

    convert_model(folders["llama"], tmp_path / dest, split_max_size=split, ffn_widths=95)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        for name in (dest, "new-" + dest):
            with pytest.raises(gemma3n.FileAccessError, match=f"cannot write .*{name}: File too large"):
                convert_model(folders["llama"], tmp_path / name, split_max_size=split, force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("config", ['{"model_type": "gemma3n", "text_config": {}}', '{"editor": "vi"}', "nonsense"])
def test_force_spares_a_folder_that_holds_more_than_a_text_model(demo, tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(gemma3n.FileAccessError, match="another folder"):
        demo.save(tmp_path, force=True)
    assert contents(tmp_path) == {Path("config.json"): config.encode()}


def test_force_replaces_a_gguf_in_any_number_of_shards(folders, tmp_path):
    for width, split in [(96, "200K"), (95, "100K"), (94, None), (93, "200K")]:
        result = convert_model(
            folders["llama"], tmp_path / "m.gguf", split_max_size=split, ffn_widths=width, force=True
        )
        assert set(tmp_path.iterdir()) == set(result.files)
        assert gemma3n.load(tmp_path).model.config.ffn_widths[0] == width
    merged = convert_model(result.path, tmp_path / "m.gguf")  # its shards are the source, so they stay
    assert set(tmp_path.iterdir()) == {*result.files, merged.path}


def test_no_command_writes_over_any_file_of_its_source(folders, tmp_path, capsys):
    first = convert_model(folders["llama"], tmp_path / "model/m.gguf", split_max_size="10K").path  # only metadata
    (tmp_path / "text").write_text("the king and the queen")
    before = contents(tmp_path)
    for command in (["convert", first, first], ["imatrix", "-m", first.parent, "-f", tmp_path / "text", "-o", first]):
        assert main([*map(str, command), "--force"]) == 1 and "being read" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("dest", "key", "value"),
    [
        ("hf", "eos_token_id", "99999"),
        ("hf", "bos_token_id", "abc"),
        ("m.gguf", "general.sampling.temp", "-1"),
        ("m.gguf", "general.sampling.top_p", "0,9"),
    ],
)
def test_an_override_that_would_not_load_is_refused(tmp_path, dest, key, value):
    with pytest.raises(gemma3n.InvalidArgument, match="overridden"):
        convert_model("demo", tmp_path / dest, override_kv={key: value})


def test_a_failure_among_the_last_renames_puts_the_old_files_back(folders, tmp_path, monkeypatch):
    convert_model("demo", tmp_path)
    before, rename = contents(tmp_path), Path.rename

    def failing(path, target):
        if path.parts[-2:] == ("new", "config.json"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(gemma3n.FileAccessError, match="No space"):
        convert_model(folders["llama"], tmp_path, force=True)
    assert contents(tmp_path) == before


def test_free_space_is_checked_first(folders, tmp_path, monkeypatch):
    size = convert_model(folders["llama"], tmp_path / "m.gguf", dry_run=True).size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size - 1))
    with pytest.raises(gemma3n.FileAccessError, match=f"needs {size:,} bytes"):
        convert_model(folders["llama"], tmp_path / "m.gguf")
    assert not contents(tmp_path)


@posix
@pytest.mark.parametrize(("dest", "kill"), [("m.gguf", "SIGKILL"), ("hf", "SIGKILL"), ("m.gguf", "SIGTERM")])
@pytest.mark.slow
def test_a_kill_while_writing(folders, tmp_path, dest, kill):
    if dest == "m.gguf":
        (tmp_path / dest).write_text("old")
    before = contents(tmp_path)
    command = [sys.executable, "-P", "-c", STALLING, "convert", folders["llama"], tmp_path / dest, "--force"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "stalled\n"
            assert any(data and len(data) > 100_000 for data in contents(tmp_path).values())
            with pytest.raises(gemma3n.FileAccessError, match="another process"):
                convert_model(folders["llama"], tmp_path / dest, force=True)
        finally:
            process.send_signal(signal.Signals[kill])
    after = contents(tmp_path)
    assert {path: data for path, data in after.items() if kill == "SIGTERM" or str(path)[0] != "."} == before
    convert_model(folders["llama"], tmp_path / dest, force=True)
    assert [path.name for path in tmp_path.iterdir()] == [dest]


def test_any_conversion_clears_the_dead_stages_beside_it_and_nothing_else(tmp_path):
    layouts = {"dead": ["lock", "new/m"], "live": ["lock", "new/m"], "moved": ["lock", "new/m", "old/m"]}
    layouts |= {"starting": ["lock"], "mine": ["lock", "new/m", "notes"]}
    for name, files in layouts.items():
        for file in files:
            (path := tmp_path / f".{name}.partial" / file).parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    (tmp_path / ".file.partial").touch()
    with FileLock(tmp_path / ".live.partial/lock"):
        kept = {path for path in contents(tmp_path) if path.parts[0] != ".dead.partial"}
        convert_model("demo", tmp_path / "other.gguf")
        assert contents(tmp_path).keys() == kept | {Path("other.gguf")}


@pytest.mark.parametrize("name", ["cache", "vector.gguf", "adapter.gguf", "adapter"])
def test_every_other_output_clears_dead_stages_too_but_not_a_live_one_of_its_own_thread(demo, tmp_path, name):
    vector = gemma3n.ControlVector({1: torch.ones(4)})
    save = {"cache": demo.context().save, "vector.gguf": vector.save}.get(name) or demo.new_lora().save
    with replacing(tmp_path / "outer") as partial:
        (tmp_path / ".dead.partial/new").mkdir(parents=True)
        (tmp_path / ".dead.partial/lock").touch()
        partial.write_text("kept")
        save(tmp_path / name)
    assert {path.name for path in tmp_path.iterdir()} == {"outer", name} and (tmp_path / "outer").read_text() == "kept"
    assert not list(tmp_path.rglob(".*"))


def test_an_untied_head_is_written_last(folders, tmp_path):
    """So that a folder's bytes stay those of earlier releases."""
    assert list(convert_model(folders["llama"], tmp_path, dry_run=True).tensors)[-1] == "lm_head.weight"


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        (float("nan"), None, "NaN"),
        (float("-inf"), "q4_0", "NaN or infinity"),
        (7e4, "f16", "overflows F16"),
        (3.4e38, "bf16", "overflows BF16"),
        (-1e6, "q4_0", "overflows Q4_0"),
        (1e7, "q8_0", "overflows Q8_0"),
        (1e30, "q8_0", "overflows Q8_0"),
    ],
)
def test_unsound_values_are_refused_by_name(tmp_path, value, kind, message):
    metadata, tensors = gguf_contents("llama")
    tensors["blk.1.ffn_up.weight"] = tensors["blk.1.ffn_up.weight"].copy()
    tensors["blk.1.ffn_up.weight"][-1, -1] = value
    source = write_gguf(tmp_path / "source.gguf", metadata, tensors)
    with pytest.raises(gemma3n.NumericalError, match=rf"blk\.1\.ffn_up\.weight .*{message}"):
        convert_model(source, tmp_path / "m.gguf", type=kind)
    assert list(tmp_path.iterdir()) == [source]
    if value == 7e4:
        convert_model(source, tmp_path / "m.gguf", type="q8_0")  # whose scale is 127 times smaller


@pytest.mark.parametrize(
    ("dest", "options", "message"),
    [
        ("m.gguf", {"type": "q3"}, "one of f32"),
        ("hf", {"type": "q8_0"}, "folder holds only"),
        ("m.safetensors", {}, "name a folder"),
        ("m.gguf", {"tensor_types": {"(": "f16"}}, "not a regular expression"),
        ("m.gguf", {"tensor_types": {"down_proj": "f16"}}, "matches no matrix"),
        ("m.gguf", {"tensor_types": {"ffn": "q4_k_m"}}, "one of"),
        ("m.gguf", {"tensor_types": ["ffn=f16"]}, "must be a dict"),
        ("m.gguf", {"split_max_size": "big"}, "shard size"),
        ("m.gguf", {"split_max_size": 2}, "shard size"),
        ("m.gguf", {"override_kv": {"llama.block_count": 1}}, "do not fit"),
        ("m.gguf", {"override_kv": {"llama.context_length": "long"}}, "holds uint32"),
        ("m.gguf", {"override_kv": {"llama.context_length": -1}}, "out of range"),
        ("m.gguf", {"override_kv": {"llama.context_length": 0}}, "impossible"),
        ("m.gguf", {"override_kv": {"tokenizer.ggml.eos_token_id": 9999}}, "496"),
        ("m.gguf", {"override_kv": {"tokenizer.ggml.tokens": ["a"]}}, "do not match"),
        ("m.gguf", {"override_kv": {"general.alignment": 64}}, "layout"),
        ("m.gguf", {"override_kv": {"new": {"a": 1}}}, "numbers or text"),
        ("hf", {"override_kv": {"hidden_size": 32}}, "do not fit"),
    ],
)
def test_bad_options_are_refused(folders, tmp_path, dest, options, message):
    with pytest.raises(gemma3n.InvalidArgument, match=message):
        convert_model(folders["llama"], tmp_path / dest, **options)
    assert not contents(tmp_path)


@posix
def test_the_last_row_of_a_table_beyond_32_bit_offsets(tmp_path):
    rows, width = 262_144, 35 * 256  # E4B's per-layer table, in a sparse file
    last = torch.randn(width).bfloat16()
    with (tmp_path / "table").open("wb") as file:
        file.seek((rows - 1) * width * 2)
        file.write(last.view(torch.uint8).numpy().data)
    table = Stored(MappedFile(tmp_path / "table").values(0, rows * width * 2, torch.bfloat16).view(rows, width))
    part = Selection("table", table, columns=(range(5120), range(6400, width)))
    *_, step = OutputTensor(part.shape, "F32", [part]).steps("table")
    assert torch.equal(step().data[-1], torch.cat([last[:5120], last[6400:]]).float())


def test_a_tower_that_is_not_supported_is_dropped_only_on_request(folders, tmp_path):
    folder = shutil.copytree(folders["gemma3"], tmp_path / "4b")
    text = json.loads((folder / "config.json").read_text())
    both = {"model_type": "gemma3", "text_config": text, "vision_config": {"model_type": "siglip_vision_model"}}
    (folder / "config.json").write_text(json.dumps(both))
    for write in (partial(gemma3n.convert_model, folder), gemma3n.load(folder).save):
        with pytest.raises(gemma3n.MissingTower, match="--no-media"):
            write(tmp_path / "out")
        write(tmp_path / "out", media=False, force=True)
