"""Fetches a model from the Hugging Face hub: only the files that loading it needs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ...errors import BadCheckpoint, DownloadFailed, Error, ModelNotFound
from ..architectures import hf_architecture
from ..fields import Fields
from ..hf.config import check_plain_weights, claims_quantization
from ..hf.read import CONFIG
from ..hf.shards import INDEX, WEIGHTS, read_index, text_shards
from ..hf.tokenizer import TOKENIZER_FILES
from ..recipes import RECIPE_FILES
from .cache import cached_model, remember
from .choice import choose_gguf, is_folder_model
from .names import HubName

_TIMEOUT_SECONDS = 10
_SETTINGS = (
    "generation_config.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    *RECIPE_FILES,
)


class Listing(NamedTuple):
    """Files go by their paths from the name's folder."""

    commit: str
    sizes: dict[str, int]
    versions: dict[str, str]  # which change when a file does


def fetch(name: HubName) -> Path:
    """The local GGUF file or folder. If the hub fails to give the model, an earlier download serves."""
    try:
        latest = _fetch_latest(name)
    except (DownloadFailed, ModelNotFound, BadCheckpoint) as error:
        if (earlier := cached_model(name)) is None:
            raise
        print(f"Using the earlier download {earlier} ({error})", file=sys.stderr)
        return earlier
    remember(name, latest)
    return latest


def _fetch_latest(name: HubName) -> Path:
    sizes = remote_files(name).sizes
    if not is_folder_model(name, sizes):
        return download(name, choose_gguf(name, sizes), sizes)
    config_path = download(name, [CONFIG], sizes)
    config = Fields.from_json(config_path)
    hf_architecture(config)  # refuses an unsupported model before its weights are fetched
    if WEIGHTS in sizes:
        weights = [WEIGHTS]
    else:
        weights = text_shards(name, sizes, read_index(download(name, [INDEX], sizes)) if INDEX in sizes else {})
    if claims_quantization(config):
        check_plain_weights(config, _remote_types(name, weights))
    tokenizer = [file for file in TOKENIZER_FILES if file in sizes][:1]
    download(name, [*(file for file in _SETTINGS if file in sizes), *tokenizer, *weights], sizes)
    return config_path.parent


def remote_files(name: HubName) -> Listing:
    from huggingface_hub import HfApi

    with explained(name):
        info = HfApi().model_info(name.repo, revision=name.revision, files_metadata=True, timeout=_TIMEOUT_SECONDS)
    files = {
        each.rfilename.removeprefix(name.folder): each
        for each in info.siblings or []
        if each.rfilename.startswith(name.folder)
    }
    commit, sizes = info.sha or "", {path: file.size or 0 for path, file in files.items()}
    return Listing(commit, sizes, {path: file.blob_id or commit for path, file in files.items()})


def _remote_types(name: HubName, files: list[str]) -> dict[str, str]:
    """The type of each tensor, from the headers alone."""
    from huggingface_hub import HfApi

    read_header = HfApi().parse_safetensors_file_metadata
    with explained(name):
        headers = [read_header(name.repo, name.folder + file, revision=name.revision) for file in files]
    return {tensor: info.dtype for header in headers for tensor, info in header.tensors.items()}


def download(name: HubName, files: list[str], sizes: dict[str, int]) -> Path:
    """Returns the path of the first file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def is_cached(file: str) -> bool:
        return isinstance(try_to_load_from_cache(name.repo, name.folder + file, revision=name.revision), str)

    with explained(name):
        if (missing := sum(sizes[file] for file in files if not is_cached(file))) > 1e6:
            what = f"{files[0]} of {name}" if files[0].endswith(".gguf") else name
            size = f"{missing / 1e9:.1f} GB" if missing > 1e9 else f"{missing / 1e6:.0f} MB"
            print(f"Downloading {what} ({size}) from Hugging Face", file=sys.stderr)
        paths = [hf_hub_download(name.repo, name.folder + file, revision=name.revision) for file in files]
    return Path(paths[0])


@contextmanager
def explained(name: HubName) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

    try:
        yield
    except Error:
        raise
    except GatedRepoError:
        raise DownloadFailed(
            f"{name.repo} is gated. Accept its terms at https://huggingface.co/{name.repo}, then run `hf auth login`"
        ) from None
    except RevisionNotFoundError:
        raise ModelNotFound(f"{name.repo} has no branch, tag or commit named {name.revision or 'main'}") from None
    except (RepositoryNotFoundError, HFValidationError):
        raise ModelNotFound(
            f"{name.repo} is neither a local path nor a model on Hugging Face. If it is private, run `hf auth login`"
        ) from None
    except Exception as error:  # the HTTP library's errors share no base class with the hub's
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise DownloadFailed(f"cannot download {name} from Hugging Face: {reason}") from error
