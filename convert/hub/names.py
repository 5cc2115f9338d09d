"""Parsing the name or the pasted URL of a model on the Hugging Face hub."""

import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote

from ...errors import InvalidArgument

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_SITE = re.compile(r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)", re.I)
_REVISION = re.compile(r"\w[\w.+-]*(?:/\w[\w.+-]*)*")
# Before a path, a slash ends the revision, except in the hub's own refs/pr/ and refs/convert/.
_REVISION_THEN_PATH = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/:]+)(?:/(?P<path>.*))?"
_NAMES = (
    re.compile(rf"{_REPO}(?:@(?P<revision>[^:@]+))?(?::(?P<quant>[\w./-]+))?"),
    re.compile(rf"{_REPO}:(?P<quant>[\w./-]+)@(?P<revision>[^:@]+)"),
)
_ADDRESSES = (
    re.compile(rf"{_REPO}/(?P<view>tree|blob|resolve|raw|commit)/{_REVISION_THEN_PATH}"),
    re.compile(rf"{_REPO}@{_REVISION_THEN_PATH}"),
    *_NAMES,
    re.compile(rf"{_REPO}/(?P<path>.+\.(?:gguf|safetensors|json))"),
)
_NOT_MODELS = ("datasets/", "spaces/", "collections/", "papers/", "docs/", "blog/")


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None = None  # a branch, a tag or a commit
    quant: str | None = None  # a GGUF file's type, or its name
    folder: str = ""  # where to look in the repository: nothing, or a path that ends in a slash

    def __str__(self) -> str:
        return self.repo + (f"@{self.revision}" if self.revision else "")

    def at(self, revision: str | None) -> "HubName":
        if revision is None:
            return self
        if not isinstance(revision, str) or not _REVISION.fullmatch(revision):
            raise InvalidArgument(f"a revision is the name of a branch, a tag or a commit, not {revision!r:.80}")
        if self.revision not in (None, revision):
            raise InvalidArgument(f"the name {self} has a revision, and {revision} is another. Leave one out")
        return replace(self, revision=revision)


def parse_hub_name(source: str) -> HubName | None:
    """None if it looks like a local path instead."""
    source = source.strip()
    if site := _SITE.match(source):
        return _parse_address(source, source[site.end() :])
    parts = _first_match(_NAMES, source)
    if not parts or parts["repo"].endswith((".gguf", ".safetensors", ".json")):
        return None
    return _hub_name(parts)


def _parse_address(source: str, after_site: str) -> HubName:
    path, _, query = after_site.partition("#")[0].partition("?")
    parts = _first_match(_ADDRESSES, path.rstrip("/"))
    if not parts or path.startswith(_NOT_MODELS):
        raise InvalidArgument(f"{source} is not the address of a model's page, or of one of its folders or files")
    parts = {key: unquote(value) for key, value in parts.items()}
    if shown := parse_qs(query).get("show_file_info"):  # a click on a quantization, on the model's page
        parts |= {"view": "blob", "path": shown[0]}
    return _hub_name(parts)


def _first_match(patterns: tuple[re.Pattern[str], ...], text: str) -> dict[str, str] | None:
    matches = (pattern.fullmatch(text) for pattern in patterns)
    return next((match.groupdict("") for match in matches if match), None)


def _hub_name(parts: dict[str, str]) -> HubName:
    quant = parts.get("quant")
    path = PurePosixPath(parts.get("path", ""))
    if path.suffix == ".gguf":
        quant = path.name
    if quant in ("", "latest"):  # "latest" is Ollama's word for the default
        quant = None
    is_file = path.suffix and parts.get("view") != "tree"
    folder = path.parent if is_file else path
    name = HubName(parts["repo"], quant=quant, folder=f"{folder}/" if folder.name else "")
    return name.at(parts.get("revision") or None)
