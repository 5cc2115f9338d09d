"""Fetches a model from the Hugging Face hub: only the files that loading it needs."""

import logging
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...errors import BadCheckpoint, DownloadFailed, ModelNotFound
from ...files.writing import explaining_write
from ..architectures import hf_architecture
from ..fields import Fields
from ..hf.card import CARD
from ..hf.config import check_weight_types, claims_quantization
from ..hf.read import CONFIG
from ..hf.sentence_transformers import MODULES, SETTINGS_FILES, module_files
from ..hf.shards import INDEX, WEIGHTS, read_index, text_shards
from ..hf.tokenizer import TOKENIZER_FILES
from ..provenance import NOTICE_NAME
from .cache import cached_model, remember
from .choice import choose_gguf, is_folder_model
from .layout import parts, repo_folder
from .names import HubName
from .ranges import RemoteFile
from .receipts import Receipt
from .resume import drop_superseded, resume
from .transport import Token, ask

_log = logging.getLogger("gemma3n.hub")
_LISTING_TIMEOUT_SECONDS = 10
_SETTINGS = (
    "generation_config.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    *SETTINGS_FILES,
)


class Listing(NamedTuple):
    """The files under a name's folder, by their paths in it. All are of one commit, even if the branch moves."""

    name: HubName
    commit: str
    sizes: dict[str, int]
    versions: dict[str, str]  # which change when a file does

    def remote(self, file: str) -> RemoteFile:
        return RemoteFile(self.name, self.commit, file, self.sizes[file])

    def local(self, file: str) -> Path:
        """Where the file is once it has been downloaded."""
        return repo_folder(self.name.repo) / "snapshots" / self.commit / self.name.folder / file


def fetch(name: HubName) -> Path:
    """The local GGUF file or folder. If the hub fails to give the model, an earlier download serves."""
    earlier = cached_model(name)
    try:
        listing = remote_files(name, patient=earlier is None)
        latest = _fetch_model(listing)
    except (DownloadFailed, ModelNotFound, BadCheckpoint) as error:
        if earlier is None:
            raise
        _log.warning("Using the earlier download %s (%s)", earlier, error)
        return earlier
    remember(name, latest)
    return latest


def remote_files(name: HubName, patient: bool = True) -> Listing:
    """patient: whether to wait for a hub that is busy."""
    from huggingface_hub import HfApi
    from huggingface_hub.utils import httpx

    request = partial(
        HfApi().model_info, name.repo, revision=name.revision, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS
    )
    dropped = (httpx.RemoteProtocolError, httpx.ReadError)
    info = ask(name, lambda token: request(token=token), dropped, patient)
    if not info.sha:
        raise DownloadFailed(f"the server of {name} does not say which commit it is at")
    sizes = {}
    versions = {}
    for file in info.siblings or []:
        if file.rfilename.startswith(name.folder):
            path = file.rfilename.removeprefix(name.folder)
            sizes[path] = file.size or 0
            versions[path] = file.blob_id or info.sha
    return Listing(name, info.sha, sizes, versions)


def download(listing: Listing, files: list[str]) -> Path:
    """Returns the path of the first file."""
    missing = [file for file in files if not listing.local(file).exists()]
    size = sum(listing.sizes[file] for file in missing)
    if size > 1e6:
        what = f"{files[0]} of {listing.name}" if files[0].endswith(".gguf") else listing.name
        amount = f"{size / 1e9:.1f} GB" if size > 1e9 else f"{size / 1e6:.0f} MB"
        _log.warning("Downloading %s (%s) from Hugging Face", what, amount)
    for file in missing:
        with explaining_write(listing.local(file)):
            _download_file(listing.remote(file))
    return listing.local(files[0])


def _fetch_model(listing: Listing) -> Path:
    name = listing.name
    files = listing.sizes
    terms = [file for file in files if file == CARD or NOTICE_NAME.fullmatch(file)]
    if not is_folder_model(name, files):
        return download(listing, [*choose_gguf(name, files), *terms])
    config_path = download(listing, [CONFIG])
    config = Fields.from_json(config_path)
    hf_architecture(config)  # refuses an unsupported model before its weights are fetched
    if WEIGHTS in files:
        weights = [WEIGHTS]
    else:
        index = read_index(download(listing, [INDEX])) if INDEX in files else {}
        weights = text_shards(name, files, index)
    if claims_quantization(config):
        check_weight_types(config, _remote_types(listing, weights))
    module_settings = module_files(download(listing, [MODULES])) if MODULES in files else []
    settings = [file for file in (*_SETTINGS, *module_settings) if file in files]
    tokenizer = [file for file in TOKENIZER_FILES if file in files][:1]
    download(listing, [*settings, *terms, *tokenizer, *weights])
    return config_path.parent


def _remote_types(listing: Listing, files: list[str]) -> dict[str, str]:
    """The type of each tensor, from the headers alone."""
    from huggingface_hub import HfApi

    name = listing.name

    def read_types(token: Token) -> dict[str, str]:
        read_header = HfApi(token=token).parse_safetensors_file_metadata
        headers = [read_header(name.repo, name.folder + file, revision=listing.commit) for file in files]
        return {tensor: info.dtype for header in headers for tensor, info in header.tensors.items()}

    return ask(name, read_types)


def _download_file(source: RemoteFile) -> None:
    from huggingface_hub import hf_hub_download

    name = source.name
    receipt = Receipt(name.repo, source.commit, source.path, source.etag())
    drop_superseded(receipt)
    receipt.write()
    try:
        resume(source, receipt.etag)
        ask(name, lambda token: hf_hub_download(name.repo, source.path, revision=source.commit, token=token))
    except BaseException:
        if receipt.etag not in parts(name.repo):
            receipt.discard()
        raise
    receipt.complete()
