"""Fetches some tensors of a file on the hub, and keeps them as a smaller file of the same format."""

import json
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ...errors import BadCheckpoint, DownloadFailed
from ...kernels.devices import readable_size
from ...text.files import explaining_write
from ..gguf.file import GGUFFile
from ..gguf.write import ALIGNMENT, header
from ..output import OutputTensor
from .download import explained
from .names import HubName

_TIMEOUT_SECONDS = 30
_GGUF_HEADER_BYTES, _MAX_SAFETENSORS_HEADER = 1 << 18, 100_000_000  # a projector's header has no vocabulary


class RemoteFile(NamedTuple):
    name: HubName  # whose revision is a commit, so that all ranges are of one version
    file: str
    size: int

    def read(self, span: range) -> Iterator[bytes]:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        url = hf_hub_url(self.name.repo, self.name.folder + self.file, revision=self.name.revision)
        asked = {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
        request = get_session().stream("GET", url, headers=build_hf_headers() | asked, timeout=_TIMEOUT_SECONDS)
        with explained(self.name), request as response:
            if response.status_code != 206:
                hf_raise_for_status(response)
                raise DownloadFailed(f"the server of {self.name} does not give parts of {self.file}")
            left = len(span)
            for data in response.iter_bytes():
                if (left := left - len(data)) < 0:
                    break
                yield data
            if left:
                raise DownloadFailed(f"the server of {self.name} gave another part of {self.file} than was asked for")


class Excerpt(NamedTuple):
    source: RemoteFile
    header: bytes
    spans: list[range]  # of the source; they follow the header

    @property
    def size(self) -> int:
        return len(self.header) + sum(map(len, self.spans))

    def spans_after(self, done: int) -> Iterator[range]:
        """What is left of them once the excerpt has so many bytes."""
        done -= len(self.header)
        for span in self.spans:
            if done < len(span):
                yield span[max(done, 0) :]
            done -= len(span)


def safetensors_excerpt(source: RemoteFile, choose: Callable[[Iterable[str]], Iterable[str]]) -> Excerpt:
    length = int.from_bytes(b"".join(source.read(range(8))), "little")
    try:
        if not 0 < length <= min(_MAX_SAFETENSORS_HEADER, source.size - 8):
            raise ValueError("it has no header")
        entries = json.loads(b"".join(source.read(range(8, 8 + length))))
        chosen = sorted(choose(entries), key=lambda name: entries[name]["data_offsets"])
        spans, kept, end = [], {}, 0
        for name in chosen:
            spans.append(range(*(8 + length + offset for offset in entries[name]["data_offsets"])))
            kept[name] = entries[name] | {"data_offsets": [end, end := end + len(spans[-1])]}
    except (ValueError, TypeError, KeyError) as error:
        raise BadCheckpoint(f"{source.file} of {source.name} is not a safetensors file: {error}") from None
    text = json.dumps(kept).encode()
    text += b" " * (-len(text) % 8)
    return Excerpt(source, struct.pack("<Q", len(text)) + text, _joined(spans))


def gguf_excerpt(source: RemoteFile, choose: Callable[[GGUFFile], Iterable[str]]) -> Excerpt:
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with (path := Path(folder, Path(source.file).name)).open("wb") as hollow:
            hollow.writelines(source.read(range(min(source.size, _GGUF_HEADER_BYTES))))
            hollow.truncate(source.size)
        file = GGUFFile(path)
        infos = {name: file.infos[name] for name in choose(file)}
    spans = [
        range(file.data_start + info.offset, source.size)[: info.size + -info.size % ALIGNMENT]
        for info in infos.values()
    ]
    metadata = {key: value for key, value in file.encoded_values.items() if key != "general.alignment"}
    tensors = {name: OutputTensor(info.shape, info.type, []) for name, info in infos.items()}
    return Excerpt(source, header(metadata, tensors), _joined(spans))


def fetch_excerpts(what: str, excerpts: dict[Path, Excerpt]) -> None:
    """Each gets its path once it is whole. Until then it grows beside that, where a later call goes on."""
    from filelock import FileLock
    from tqdm import tqdm

    parts = {path: path.with_name(f"{path.name}.incomplete") for path in excerpts}
    missing = sum(excerpt.size - _size(parts[path]) for path, excerpt in excerpts.items())
    if excerpts:
        print(f"Downloading {what} ({readable_size(missing)}) from Hugging Face", file=sys.stderr)
    with tqdm(total=missing, unit="B", unit_scale=True, disable=None, delay=0.5) as bar:
        for path, excerpt in excerpts.items():
            with explaining_write(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(f"{path}.lock"):
                    if not path.exists():  # another process may have fetched it meanwhile
                        _complete(parts[path], excerpt, bar.update)
                        parts[path].replace(path)


def _complete(part: Path, excerpt: Excerpt, progress: Callable[[int], object]) -> None:
    done = _size(part)
    with part.open("ab") as file:
        file.write(excerpt.header[done:])
        for span in excerpt.spans_after(done):
            for data in excerpt.source.read(span):
                progress(file.write(data))


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _joined(spans: Sequence[range]) -> list[range]:
    """So that neighbours take one request."""
    joined: list[range] = []
    for span in filter(None, spans):
        joined.append(range(joined.pop().start, span.stop) if joined and joined[-1].stop == span.start else span)
    return joined
