"""Fetches byte ranges of a file on the hub, and keeps some of its tensors as a smaller file of the same format."""

import json
import logging
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ...errors import BadCheckpoint, DownloadFailed
from ...files.writing import explaining_write
from ...kernels.devices import readable_size
from ..gguf.file import GGUFFile
from ..gguf.write import ALIGNMENT, header
from ..output import OutputTensor
from .names import HubName
from .transport import Token, ask

_log = logging.getLogger("gemma3n.hub")
_GGUF_HEADER_BYTES = 1 << 18  # a projector's header has no vocabulary
_MAX_SAFETENSORS_HEADER = 100_000_000


class NoRanges(DownloadFailed):
    """The server does not give the part of a file that was asked for."""


class RemoteFile(NamedTuple):
    name: HubName
    commit: str  # so that all ranges are of one version
    file: str  # from the name's folder
    size: int

    @property
    def path(self) -> str:
        return self.name.folder + self.file

    @property
    def url(self) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.name.repo, self.path, revision=self.commit)

    def etag(self) -> str:
        from huggingface_hub import get_hf_file_metadata
        from huggingface_hub.utils import httpx

        metadata = ask(self.name, lambda token: get_hf_file_metadata(self.url, token=token), (httpx.TransportError,))
        return metadata.etag or ""

    def read(self, span: range) -> bytes:
        chunks: list[bytes] = []
        self.copy(span, chunks.append)
        return b"".join(chunks)

    def copy(self, span: range, write: Callable[[bytes], object]) -> None:
        """Writes those bytes of the file. After a dropped connection, it goes on from where that ended."""
        from huggingface_hub.utils import httpx

        rest = span

        def receive(token: Token) -> None:
            nonlocal rest
            asked = rest
            try:
                for data in self._stream(asked, token):
                    write(data)
                    rest = rest[len(data) :]
            except httpx.TransportError:
                if rest == asked:  # only an attempt that brought nothing counts as failed
                    raise

        while rest:
            ask(self.name, receive, (httpx.TransportError,))

    def _stream(self, span: range, token: Token) -> Iterator[bytes]:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        bounds = f"{span.start}-{span.stop - 1}"
        headers = build_hf_headers(token=token) | {"Range": f"bytes={bounds}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        wrong_part = NoRanges(f"the server of {self.name} gave another part of {self.file} than was asked for")
        with get_session().stream("GET", self.url, headers=headers, timeout=timeout) as response:
            if response.status_code != 206:
                hf_raise_for_status(response)
                raise NoRanges(f"the server of {self.name} does not give parts of {self.file}")
            given = response.headers.get("Content-Range")
            if given and not given.startswith(f"bytes {bounds}/"):
                raise wrong_part
            received = 0
            for data in response.iter_bytes():
                received += len(data)
                if received > len(span):
                    raise wrong_part
                yield data
            if not received:
                raise wrong_part


class Excerpt(NamedTuple):
    """A smaller file with some of a remote file's tensors: a new header, and then byte ranges of the source."""

    source: RemoteFile
    header: bytes
    spans: list[range]  # of the source; they follow the header

    @property
    def size(self) -> int:
        return len(self.header) + sum(map(len, self.spans))

    def spans_after(self, done: int) -> Iterator[range]:
        """The ranges that are still to fetch, once `done` bytes of the excerpt have been written."""
        done -= len(self.header)
        for span in self.spans:
            if done < len(span):
                yield span[max(done, 0) :]
            done -= len(span)


def safetensors_excerpt(source: RemoteFile, choose: Callable[[Iterable[str]], Iterable[str]]) -> Excerpt:
    length = int.from_bytes(source.read(range(8)), "little")
    try:
        if not 0 < length <= min(_MAX_SAFETENSORS_HEADER, source.size - 8):
            raise ValueError("it has no header")
        entries = json.loads(source.read(range(8, 8 + length)))
        chosen = sorted(choose(entries), key=lambda name: entries[name]["data_offsets"])
        spans = []
        kept = {}
        end = 0
        for name in chosen:
            start, stop = entries[name]["data_offsets"]
            span = range(8 + length + start, 8 + length + stop)
            spans.append(span)
            kept[name] = entries[name] | {"data_offsets": [end, end + len(span)]}
            end += len(span)
    except (ValueError, TypeError, KeyError) as error:
        raise BadCheckpoint(f"{source.file} of {source.name} is not a safetensors file: {error}") from None
    text = json.dumps(kept).encode()
    text += b" " * (-len(text) % 8)
    return Excerpt(source, struct.pack("<Q", len(text)) + text, _joined(spans))


def gguf_excerpt(source: RemoteFile, choose: Callable[[GGUFFile], Iterable[str]]) -> Excerpt:
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # A sparse file of the full size that holds only the header, which is all that is read.
        path = Path(folder, Path(source.file).name)
        with path.open("wb") as sparse:
            sparse.write(source.read(range(min(source.size, _GGUF_HEADER_BYTES))))
            sparse.truncate(source.size)
        file = GGUFFile(path)
        infos = {name: file.infos[name] for name in choose(file)}
    spans = []
    for info in infos.values():
        start = file.data_start + info.offset
        padding = -info.size % ALIGNMENT
        spans.append(range(start, min(start + info.size + padding, source.size)))
    metadata = {key: value for key, value in file.encoded_values.items() if key != "general.alignment"}
    tensors = {name: OutputTensor(info.shape, info.type, []) for name, info in infos.items()}
    return Excerpt(source, header(metadata, tensors), _joined(spans))


def fetch_excerpts(what: str, excerpts: dict[Path, Excerpt]) -> None:
    """Fetches each into PATH.incomplete, which a later call can resume, and renames it once it is whole."""
    from filelock import FileLock

    parts = {path: path.with_name(f"{path.name}.incomplete") for path in excerpts}
    missing = sum(excerpt.size - _size(parts[path]) for path, excerpt in excerpts.items())
    if excerpts:
        _log.warning("Downloading %s (%s) from Hugging Face", what, readable_size(missing))
    with progress_bar(missing) as advance:
        for path, excerpt in excerpts.items():
            with explaining_write(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(f"{path}.lock"):
                    if not path.exists():  # another process may have fetched it meanwhile
                        _complete(parts[path], excerpt, advance)
                        parts[path].replace(path)


@contextmanager
def progress_bar(size: int) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each number of bytes received. It shows where huggingface_hub's own bars do."""
    from huggingface_hub.utils import tqdm

    with tqdm(total=size, unit="B", unit_scale=True, disable=None, delay=0.5) as bar:
        yield bar.update


def _complete(part: Path, excerpt: Excerpt, progress: Callable[[int], object]) -> None:
    done = _size(part)
    with part.open("ab") as file:
        file.write(excerpt.header[done:])
        for span in excerpt.spans_after(done):
            excerpt.source.copy(span, lambda data: progress(file.write(data)))


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _joined(spans: Sequence[range]) -> list[range]:
    """Merges adjacent ranges, so that they take one request."""
    joined: list[range] = []
    for span in filter(None, spans):
        if joined and joined[-1].stop == span.start:
            joined[-1] = range(joined[-1].start, span.stop)
        else:
            joined.append(span)
    return joined
