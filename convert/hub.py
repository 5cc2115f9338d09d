"""Fetches a model from the Hugging Face hub: only the files that loading it needs."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import DownloadFailed, Error, ModelNotFound, UnsupportedModel
from .diagnose import PICKLE_ADVICE
from .fields import Fields
from .gguf_read import SHARD_NAME
from .hf_config import read_architecture
from .hf_read import CONFIG, INDEX, WEIGHTS, text_shards
from .hf_tokenizer import TOKENIZER_FILES

HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?")
DEFAULT_QUANT = "Q4_K_M"
_TIMEOUT_SECONDS = 10
_SIDE_FILE = re.compile(r"mmproj|(?:^|/)(?:imatrix|adapter)[^/]*$|imatrix\.gguf$", re.I)
_SETTINGS = (
    "generation_config.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def fetch(repo: str, quant: str | None) -> Path:
    """The local GGUF file or folder. When the hub cannot be reached, an earlier download serves."""
    try:
        with _explained(repo):
            sizes = _remote_files(repo)
    except DownloadFailed:
        snapshot = _cached_snapshot(repo)
        if snapshot is None:
            raise
        names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        with suppress(ModelNotFound):
            return snapshot if _is_folder_model(names, quant) else snapshot / _choose_gguf(repo, names, quant)[0]
        raise

    if not _is_folder_model(list(sizes), quant):
        return _download(repo, _choose_gguf(repo, list(sizes), quant), sizes)
    config = _download(repo, [CONFIG], sizes)
    read_architecture(Fields.from_json(config))  # refuses an unsupported model before its weights are fetched
    weights = [WEIGHTS] if WEIGHTS in sizes else text_shards(_download(repo, [INDEX], sizes))
    tokenizer = [name for name in TOKENIZER_FILES if name in sizes][:1]
    _download(repo, [*(name for name in _SETTINGS if name in sizes), *tokenizer, *weights], sizes)
    return config.parent


def _is_folder_model(names: list[str], quant: str | None) -> bool:
    return quant is None and CONFIG in names and (WEIGHTS in names or INDEX in names)


def _choose_gguf(repo: str, names: list[str], quant: str | None) -> list[str]:
    """The files of one model: several when it is split."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.endswith(".gguf") and not _SIDE_FILE.search(name):
            shard = SHARD_NAME.fullmatch(name)
            models.setdefault(shard[1] if shard else name.removesuffix(".gguf"), []).append(name)
    if not models:
        if any(name.startswith("pytorch_model") for name in names) and quant is None:
            raise UnsupportedModel(f"{repo} has only a pickled PyTorch checkpoint, {PICKLE_ADVICE}")
        raise ModelNotFound(f"{repo} has no GGUF file" + ("" if quant else " and no safetensors model"))
    wanted = re.compile(rf"(?:^|[-./]|(?<!\d)_){re.escape((quant or DEFAULT_QUANT).removesuffix('.gguf'))}$", re.I)
    matches = list(models) if quant is None and len(models) == 1 else [stem for stem in models if wanted.search(stem)]
    if len(matches) != 1:
        problem = f"{'several models match' if matches else 'no model matches'} {quant or DEFAULT_QUANT}"
        raise ModelNotFound(f"in {repo}, {problem}. Name one as {repo}:NAME, from: {', '.join(matches or models)}")
    return models[matches[0]]


def _remote_files(repo: str) -> dict[str, int]:
    from huggingface_hub import HfApi

    files = HfApi().model_info(repo, files_metadata=True, timeout=_TIMEOUT_SECONDS).siblings or []
    return {file.rfilename: file.size or 0 for file in files}


def _cached_snapshot(repo: str) -> Path | None:
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    if not (root / "refs/main").is_file():
        return None
    snapshot = root / "snapshots" / (root / "refs/main").read_text().strip()
    return snapshot if snapshot.is_dir() else None


def _download(repo: str, names: list[str], sizes: dict[str, int]) -> Path:
    """Returns the path of the first file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    missing = sum(sizes.get(name, 0) for name in names if not isinstance(try_to_load_from_cache(repo, name), str))
    if missing > 1e6:
        size = f"{missing / 1e9:.1f} GB" if missing > 1e9 else f"{missing / 1e6:.0f} MB"
        print(f"Downloading {repo} ({size}) from Hugging Face", file=sys.stderr)
    with _explained(repo):
        paths = [hf_hub_download(repo, name) for name in names]
    return Path(paths[0])


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

    try:
        yield
    except Error:
        raise
    except GatedRepoError:
        raise DownloadFailed(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`"
        ) from None
    except (RepositoryNotFoundError, HFValidationError):
        raise ModelNotFound(
            f"{repo} is neither a local path nor a model on Hugging Face. If it is private, run `hf auth login`"
        ) from None
    except Exception as error:  # the HTTP library's errors share no base class with the hub's
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise DownloadFailed(f"cannot download {repo} from Hugging Face: {reason}") from error
