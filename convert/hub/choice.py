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
    *("BF16", "F16", "FP16", "F32", "FP32"),
    *("Q3_K_XL", "Q3_K_L", "Q3_K_M", "IQ3_M", "Q3_K_S", "IQ3_S", "IQ3_XS", "IQ3_XXS"),
    *("Q2_K_XL", "Q2_K_L", "Q2_K", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS"),
)
_SIDE_FILE = re.compile(r"mmproj|(?:^|/)(?:imatrix|adapter)[^/]*$|imatrix\.gguf$", re.I)
_DRAFTER = re.compile(r"(?:^|/)(?:mtp|dflash|eagle3)-", re.I)  # beside a model, it is taken only by its full name


def is_folder_model(name: HubName, files: Collection[str]) -> bool:
    return name.quant is None and CONFIG in files and has_weights(files)


def gguf_models(files: Collection[str]) -> dict[str, list[str]]:
    """The files of each, by what their names have in common."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and not _SIDE_FILE.search(file):
            models.setdefault(_stem(file), []).append(file)
    return models


def choose_gguf(name: HubName, files: Collection[str]) -> list[str]:
    """The files of one model: several when it is split."""
    if not (models := gguf_models(files)):
        if any(file.startswith("pytorch_model") for file in files) and name.quant is None:
            raise UnsupportedModel(f"{name} has only a pickled PyTorch checkpoint, {PICKLE_ADVICE}")
        raise ModelNotFound(f"{name} has no GGUF file" + ("" if name.quant else " and no safetensors model"))
    mains = [stem for stem in models if not _DRAFTER.search(stem)] or list(models)
    if name.quant is None:
        best = min(map(quant_rank, mains))
        matches = [stem for stem in mains if quant_rank(stem) == best]
    else:
        wanted = _stem(name.quant)
        searched = models if _DRAFTER.search(wanted) else mains
        matches = [wanted] if wanted in models else [stem for stem in searched if ends_in(stem, wanted)]
    if len(matches) != 1:
        problem = f"{'several models match' if matches else 'no model matches'} {name.quant or 'equally well'}"
        choices = ", ".join(name.folder + stem for stem in matches or models)
        raise ModelNotFound(f"in {name}, {problem}. Name one as {name}:NAME, from: {choices}")
    chosen = models[matches[0]]
    if (shard := SHARD_NAME.fullmatch(chosen[0])) and len(chosen) < int(shard[3]):
        raise ModelNotFound(f"{name} has only {len(chosen)} of the {int(shard[3])} shards of {matches[0]}")
    return chosen


def quant_rank(file: str) -> int:
    """The lower, the better a default."""
    ranks = (rank for rank, quant in enumerate(_PREFERRED_QUANTS) if ends_in(_stem(file), quant))
    return next(ranks, len(_PREFERRED_QUANTS))


def quant_of(file: str) -> str | None:
    return (*_PREFERRED_QUANTS, None)[quant_rank(file)]


def _stem(file: str) -> str:
    shard = SHARD_NAME.fullmatch(file)
    return shard[1] if shard else file.removesuffix(".gguf")


def ends_in(stem: str, quant: str) -> bool:
    return bool(re.search(rf"(?:^|[-./]|(?<!\d)_){re.escape(quant)}$", stem, re.I))
