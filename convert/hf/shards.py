"""Which safetensors files of a folder or a repository hold the text model."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from ...errors import BadCheckpoint, ModelNotFound
from ..fields import Fields
from .names import without_towers

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
_SHARD = re.compile(r"model-\d+-of-(\d+)\.safetensors")


def has_weights(files: Collection[str]) -> bool:
    return WEIGHTS in files or INDEX in files or any(map(_SHARD.fullmatch, files))


def read_index(path: Path, choose: Callable[[Iterable[str]], Iterable[str]] = without_towers) -> dict[str, str]:
    """The shard of each chosen tensor."""
    weight_map = Fields(Fields.from_json(path).get("weight_map", dict), path)
    index = {name: weight_map.get(name, str) for name in choose(weight_map.values)}
    for shard in index.values():
        if Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise BadCheckpoint(f"{path} names {shard!r}, which is not a safetensors file beside it")
    return index


def text_shards(origin: object, files: Collection[str], index: dict[str, str]) -> list[str]:
    """Those of `files` that the index names, which leaves out shards with only vision or audio tensors.

    Uploads often keep the index of another build. If none of its shards is there, a complete set is used instead.
    """
    indexed = sorted(set(index.values()))
    missing = [shard for shard in indexed if shard not in files]
    if indexed and not missing:
        return indexed
    if missing != indexed:
        raise ModelNotFound(f"in {origin}, the shard {missing[0]} is missing. Download every shard into one folder")
    complete = complete_sets(files)
    if len(complete) == 1:
        return complete[0]
    if complete:
        raise BadCheckpoint(f"{origin} has several sets of shards, and no {INDEX} that names one. Remove the others")
    if missing:
        raise ModelNotFound(
            f"in {origin}, the shard {missing[0]} is missing, like every other that {INDEX} names, "
            "and there is no other complete set. Download every shard into one folder"
        )
    raise ModelNotFound(f"{origin} has only some of the model's shards. Download every shard into one folder")


def complete_sets(files: Collection[str]) -> list[list[str]]:
    """Each set of shards, model-00001-of-N to model-N-of-N, of which none is missing."""
    by_count: dict[int, list[str]] = {}
    for name in sorted(files):
        shard = _SHARD.fullmatch(name)
        if shard:
            by_count.setdefault(int(shard[1]), []).append(name)
    return [shards for count, shards in by_count.items() if len(shards) == count]
