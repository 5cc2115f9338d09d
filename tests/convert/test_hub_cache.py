"""What stays on the disk: killed downloads, `list` and `rm`, in a cache that other programs use too."""

import hashlib
import io
import sys
from importlib.resources import files
from pathlib import Path

import huggingface_hub
import pytest
from hub_server import serving
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from huggingface_hub.utils import WeakFileLock
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

import gemma3n
from gemma3n.api.cli import main
from gemma3n.convert import downloads, open_checkpoint, remove_download

DEMO = (files("gemma3n") / "demo.gguf").read_bytes()
Q4, Q8 = "m-Q4_K_M.gguf", "m-Q8_0.gguf"
MODELS = {Q4: DEMO, Q8: DEMO + b"\0"}
SMALL = 2000  # bytes of notes, receipts and tags


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.commit(MODELS)
        yield hub


def on_disk():
    paths = Path(constants.HF_HUB_CACHE).rglob("*")
    return sum(path.stat().st_size for path in paths if path.is_file() and not path.is_symlink())


def etag(data):
    return hashlib.sha256(data).hexdigest()


def kill_download(written):
    """Leaves what a kill leaves of the download of Q4: its part, as huggingface_hub names that."""
    part = Path(constants.HF_HUB_CACHE, "models--owner--repo", "blobs", f"{etag(DEMO)}.1a2b3c4d.incomplete")

    def killed(*_, **__):
        part.parent.mkdir(parents=True, exist_ok=True)
        part.write_bytes(written)
        raise SystemExit

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(huggingface_hub, "hf_hub_download", killed)
        open_checkpoint("owner/repo")
    return part


def never(_):
    return False


def test_rm_leaves_a_users_file_in_the_repositorys_folder(hub):
    open_checkpoint("owner/repo")
    folder = Path(constants.HF_HUB_CACHE, "models--owner--repo")
    (folder / "notes.txt").write_text("mine")
    remove_download("owner/repo", never)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_after_rm_another_program_finds_its_older_download_offline(hub):
    theirs = hf_hub_download("owner/repo", Q4)
    hub.commit({Q4: DEMO + bytes(2)})
    open_checkpoint("owner/repo")
    remove_download("owner/repo", never)
    assert hf_hub_download("owner/repo", Q4, local_files_only=True) == theirs


def test_a_killed_download_is_listed_and_resumed(hub):
    kill_download(DEMO[:1_000_000])
    assert downloads() == [("owner/repo:Q4_K_M", "partial", 1_000_000)]
    assert open_checkpoint("owner/repo").path.read_bytes() == DEMO
    assert hub.ranged_bytes == len(DEMO) - 1_000_000 and not hub.fetched
    assert downloads() == [("owner/repo:Q4_K_M", "GGUF", len(DEMO))] and on_disk() < len(DEMO) + SMALL


@pytest.mark.parametrize("obstacle", ["holes", "no ranges", "a new version"])
def test_a_part_that_cannot_be_resumed_is_deleted(hub, obstacle):
    kill_download(bytes(1_000_000) if obstacle == "holes" else DEMO[:1_000_000])
    hub.ignores_ranges = obstacle == "no ranges"
    expected = DEMO + bytes(2) if obstacle == "a new version" else DEMO
    hub.commit({Q4: expected})
    assert open_checkpoint("owner/repo").path.read_bytes() == expected
    assert on_disk() < len(DEMO) + SMALL


def test_rm_takes_a_part_by_its_listed_name_but_not_while_it_is_being_written(hub):
    part = kill_download(DEMO[:1_000_000])
    lock = Path(constants.HF_HUB_CACHE, ".locks", "models--owner--repo", f"{etag(DEMO)}.lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock), pytest.raises(gemma3n.FileAccessError, match="is being downloaded"):
        remove_download("owner/repo:Q4_K_M", never)
    assert part.exists()
    assert main(["rm", "owner/repo:Q4_K_M"]) == 0 and on_disk() < SMALL and downloads() == []


@pytest.mark.parametrize("has_links", [True, False])
def test_rm_leaves_what_another_program_fetched_unless_told(hub, capsys, monkeypatch, has_links):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not has_links)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS_WARNING", True)
    theirs = Path(hf_hub_download("owner/repo", Q8))
    ours = open_checkpoint("owner/repo").path
    open_checkpoint("owner/repo:Q8_0")  # loading their file does not make it ours
    assert main(["rm", "owner/repo"]) == 0 and Q8 in capsys.readouterr().err
    assert (
        not ours.exists() and theirs.read_bytes() == MODELS[Q8] and not scan_cache_dir(constants.HF_HUB_CACHE).warnings
    )
    assert main(["rm", "owner/repo:Q8_0"]) == 1 and "--yes" in capsys.readouterr().err
    assert (
        main(["rm", "owner/repo", "--yes"]) == 0
        and on_disk() < SMALL
        and not scan_cache_dir(constants.HF_HUB_CACHE).repos
    )


@pytest.mark.parametrize(("typed", "stays"), [("y\n", False), ("\n", True), ("", True)])
def test_rm_asks_at_a_terminal(hub, monkeypatch, typed, stays):
    theirs = Path(hf_hub_download("owner/repo", Q8))
    keyboard = io.StringIO(typed)
    keyboard.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", keyboard)
    main(["rm", "owner/repo"])
    assert theirs.exists() == stays


def test_a_blob_stays_while_another_programs_entry_links_to_it(hub):
    open_checkpoint("owner/repo")
    hub.commit(MODELS | {"README.md": b"New"})
    theirs = Path(hf_hub_download("owner/repo", Q4))
    removal = remove_download("owner/repo", never)
    assert removal.kept == [theirs] and removal.freed < SMALL and theirs.read_bytes() == DEMO


def test_a_file_that_another_program_fetched_again_is_no_longer_ours(hub):
    open_checkpoint("owner/repo").path.unlink()
    theirs = Path(hf_hub_download("owner/repo", Q4))
    assert remove_download("owner/repo", never) == (None, [theirs])


@pytest.mark.parametrize("quant", ["", ":Q4_K_M"])
def test_rm_frees_the_shared_store_once_no_repository_links_there_and_reports_that(hub, quant):
    hub.other_commits["owner/copy"] = hub.refs["main"]
    for repo in ("owner/repo", "owner/copy"):
        blob = open_checkpoint(repo).path.resolve()
        shared = {"xet_hash": "ab" * 32, "cache_dir": constants.HF_HUB_CACHE, "expected_size": len(DEMO)}
        assert publish_blob_to_shared_store(blob_path=str(blob), **shared)
    for repo, expected in (("owner/repo", 0), ("owner/copy", len(DEMO))):
        assert open_checkpoint(repo).path.read_bytes() == DEMO
        before = on_disk()
        freed = remove_download(repo + quant, never).freed
        assert freed == pytest.approx(expected, abs=SMALL) and freed == pytest.approx(before - on_disk(), abs=SMALL)
