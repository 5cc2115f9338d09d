"""Chooses one model among the files of a repository."""

import re
from collections.abc import Collection

from ...errors import ModelNotFound, UnsupportedModel
from ..diagnose import PICKLE_ADVICE
from ..gguf.read import SHARD_NAME
from ..hf.read import CONFIG
from ..hf.shards import has_weights
from .names import HubName

# Q4_K_M, then the nearest size above it, and only then those that lose more.
_PREFERRED_QUANTS = (
    *("Q4_K_M", "Q4_K_L", "Q4_K_XL", "Q4_K", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1"),
    *("Q5_K_M", "Q5_K_L", "Q5_K_XL", "Q5_K", "Q5_K_S", "Q5_0", "Q5_1", "Q6_K", "Q6_K_L", "Q6_K_XL", "Q8_0", "Q8_K_XL"),
    *("BF16", "F16", "F32"),
    *("Q3_K_XL", "Q3_K_L", "Q3_K_M", "IQ3_M", "Q3_K_S", "IQ3_S", "IQ3_XS", "IQ3_XXS"),
    *("Q2_K_XL", "Q2_K_L", "Q2_K", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS"),
)
_WORD = "(?<![a-z0-9])(?:{})(?![a-z0-9])"
# A whole type, so that Q6_K_L is not taken for Q6_K, nor Q4_0_4_8 for Q4_0.
_TYPE = re.compile(_WORD.format(r"[it]?q\d(?:_(?:\d+|[ksmlp]|x+[sl]|nl|r\d))*|(?:bf|fp?)(?:16|32)|(?:mx|nv)fp4"), re.I)
_SIDE_FILE = re.compile(r"mmproj|(?:^|/)(?:imatrix|adapter)[^/]*$", re.I)
_DRAFTER = re.compile(_WORD.format("mtp|dflash|eagle3|draft|drafter|assistant"), re.I)


def is_folder_model(name: HubName, files: Collection[str]) -> bool:
    return name.quant is None and CONFIG in files and has_weights(files)


def gguf_models(files: Collection[str]) -> dict[str, list[str]]:
    """The files of each GGUF model, by its stem: the name without a shard number or extension."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and not _is_side_file(file):
            models.setdefault(_stem(file), []).append(file)
    return models


def choose_gguf(name: HubName, files: Collection[str]) -> list[str]:
    """The files of one model: several when it is split."""
    models = gguf_models(files)
    if not models:
        if any(file.startswith("pytorch_model") for file in files) and name.quant is None:
            raise UnsupportedModel(f"{name} has only a pickled PyTorch checkpoint, {PICKLE_ADVICE}")
        raise ModelNotFound(f"{name} has no GGUF file" + ("" if name.quant else " and no safetensors model"))
    if name.quant is None:
        mains = _without_drafters(models)
        best = min(map(quant_rank, mains))
        matches = [stem for stem in mains if quant_rank(stem) == best]
    else:
        matches = matching(name.quant, models)
    if len(matches) != 1:
        problem = f"{'several models match' if matches else 'no model matches'} {name.quant or 'equally well'}"
        choices = ", ".join(name.folder + stem for stem in matches or models)
        raise ModelNotFound(f"in {name}, {problem}. Name one as {name}:NAME, from: {choices}")
    chosen = models[matches[0]]
    shard = SHARD_NAME.fullmatch(chosen[0])
    if shard and len(chosen) < int(shard[3]):
        raise ModelNotFound(f"{name} has only {len(chosen)} of the {int(shard[3])} shards of {matches[0]}")
    return chosen


def matching(wanted: str, stems: Collection[str]) -> list[str]:
    """The models that `wanted` names: by a whole name, or else by how it ends, or else by the type anywhere in it."""
    wanted = _stem(wanted)
    if wanted in stems:
        return [wanted]
    if not _DRAFTER.search(wanted):
        stems = _without_drafters(stems)
    quant = quant_of(wanted)
    candidates = [stem for stem in stems if quant in (None, quant_of(stem))]
    words = _WORD.format(re.escape(wanted))
    for pattern in (f"{words}$", words):
        matches = [stem for stem in candidates if re.search(pattern, stem, re.I)]
        if matches:
            return matches
    return candidates if _TYPE.fullmatch(wanted) else []  # the type may be spelled otherwise, as FP16 for F16


def quant_rank(file: str) -> int:
    """The place of the file's type among the preferred ones. The lowest makes the best default."""
    quant = quant_of(file)
    return _PREFERRED_QUANTS.index(quant) if quant in _PREFERRED_QUANTS else len(_PREFERRED_QUANTS)


def quant_of(file: str) -> str | None:
    """The last type in the name. An earlier one is that of its source, as in qat-q4_0-unquantized.Q8_0.gguf."""
    types = _TYPE.findall(_stem(file))
    return re.sub("^FP", "F", types[-1].upper()) if types else None


def _without_drafters(stems: Collection[str]) -> list[str]:
    """A drafter is a small model that lies beside the main one. Alone in a repository, it is the model."""
    return [stem for stem in stems if not _DRAFTER.search(stem)] or list(stems)


def _is_side_file(file: str) -> bool:
    if file.endswith("imatrix.gguf"):  # an importance matrix, or a model that was quantized with one
        return "Q" not in (quant_of(file) or "")
    return bool(_SIDE_FILE.search(file))


def _stem(file: str) -> str:
    shard = SHARD_NAME.fullmatch(file)
    return shard[1] if shard else file.removesuffix(".gguf")
