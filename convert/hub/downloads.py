"""Listing the downloaded models, in huggingface_hub's cache and in Ollama's store."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...errors import BadCheckpoint
from ..architectures import hf_architecture
from ..fields import Fields
from ..hf.read import CONFIG
from ..hf.shards import has_weights
from ..ollama.store import manifests
from .choice import gguf_models, matching, quant_of
from .layout import cached_repos, entries, parts, tower_files
from .receipts import receipts


class Download(NamedTuple):
    name: str  # as `load` takes it
    kind: str
    size: int


def downloads() -> list[Download]:
    """huggingface_hub's cache also holds other programs' models. Folders that cannot be loaded here are left out."""
    found = [download for repo in cached_repos() for download in _of_repo(repo)]
    for manifest in manifests("gemma"):
        blobs = [blob for blobs in manifest.layers.values() for blob in blobs]
        found.append(Download(manifest.name, "Ollama", size_on_disk(blobs)))
    return found


def unfinished(repo: str) -> dict[str, list[Path]]:
    """The parts of our own unfinished downloads, by the file's path in the repository."""
    by_etag = parts(repo)
    pending = [receipt for receipt in receipts(repo) if receipt.is_pending and receipt.etag in by_etag]
    found: dict[str, list[Path]] = {}
    for receipt in pending:
        found.setdefault(receipt.file, []).extend(by_etag[receipt.etag])
    return found


def size_on_disk(paths: Iterable[Path]) -> int:
    """A file with several links to it counts once."""
    return sum(path.stat().st_size for path in {each.resolve() for each in paths if each.is_file()})


def _of_repo(repo: str) -> list[Download]:
    files = entries(repo)
    begun = unfinished(repo)
    unlisted_parts = {part for paths in parts(repo).values() for part in paths}
    models = gguf_models({*files, *begun})
    found = []
    for stem, names in models.items():
        whole = [path for name in names for path in files.get(name, [])]
        own_parts = [path for name in names for path in begun.get(name, [])]
        unlisted_parts -= set(own_parts)
        kind = "partial" if own_parts else "GGUF"
        found.append(Download(f"{repo}:{_label(stem, models)}", kind, size_on_disk(whole + own_parts)))
    if has_weights(files) and CONFIG in files:
        with suppress(BadCheckpoint):
            hf_architecture(Fields.from_json(files[CONFIG][0]))
            plain = (path for name, paths in files.items() if not name.endswith(".gguf") for path in paths)
            found.append(Download(repo, "folder", size_on_disk(plain)))
    for kind, paths in (("towers", tower_files(repo)), ("partial", list(unlisted_parts))):
        if size := size_on_disk(paths):
            found.append(Download(repo, kind, size))
    return found


def _label(stem: str, stems: Collection[str]) -> str:
    """The model's type, if that tells it from the others."""
    quant = quant_of(stem)
    return quant if quant and matching(quant, stems) == [stem] else stem
