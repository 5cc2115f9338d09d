"""A recording, at any rate and with any channels, to mono samples at 16 kHz."""

import io
import re
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import InvalidArgument, PromptTooLong
from ..errors.checks import check_float

RATE = 16_000
MAX_SECONDS = 2 * 3600
_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000
_BLOCK_VALUES, _LOUDEST = 1 << 20, 100
_UNKNOWN_LENGTH = 2**63 - 1  # what libsndfile says of a file that was written as a stream
_STREAMED_WAV_BYTES = 0x7FFF0000  # the least that such a WAV claims


class Samples(NamedTuple):
    values: np.ndarray  # [frames, channels]: floats in [-1, 1], or PCM integers
    rate: float

    @classmethod
    def of(cls, values: Any, rate: Any, name: str) -> "Samples":
        """values: floats or PCM integers, as [frames], [frames, channels] or [channels, frames]."""
        if isinstance(values, torch.Tensor):
            values = (values.float() if values.is_floating_point() else values).numpy(force=True)
        try:
            array = np.asarray(values)
        except ValueError:  # rows of different lengths
            array = np.asarray(None)
        if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype in (np.uint8, np.int16, np.int32)):
            found = f"{array.dtype} {list(array.shape)}"
            raise InvalidArgument(f"{name} must be floats, uint8, int16 or int32 on one or two axes, not {found}")
        array = array[:, None] if array.ndim == 1 else array.T if len(array) < array.shape[1] else array
        _check_length(len(array), check_float(f"the rate of {name}", rate), name)
        return cls(array, rate)

    def as_floats(self) -> np.ndarray:
        """float32 [frames, channels], in [-1, 1]"""
        floats = self.values.astype(np.float32, order="C")
        if self.values.dtype.kind != "f":
            floats /= 2 ** (8 * self.values.itemsize - 1)
        if self.values.dtype == np.uint8:
            floats -= 1
        return floats


class Room(NamedTuple):
    """How much sound can fit in a context."""

    seconds: int
    tokens: int

    def require(self, seconds: float, name: str) -> None:
        if seconds > self.seconds:
            raise PromptTooLong(
                f"{name} lasts over {int(seconds)} s, but the context holds {self.tokens} more tokens, "
                f"which is under {self.seconds} s of sound. Cut the recording, or load the model with more capacity"
            )


def stated_seconds(source: Path | bytes | Samples) -> float:
    """From a file's header alone. 0 if that does not tell, or cannot be read, which `read_sound` reports."""
    import soundfile

    if isinstance(source, Samples):
        return len(source.values) / source.rate
    try:
        with _holding_interrupts():
            header = soundfile.info(io.BytesIO(source) if isinstance(source, bytes) else source)
    except soundfile.LibsndfileError:
        return 0
    # An MP3's length may be an estimate.
    return 0 if header.frames == _UNKNOWN_LENGTH or header.format == "MP3" else header.duration


def read_sound(source: bytes | Samples, name: str, room: Room | None = None) -> np.ndarray:
    """float32 [samples]. Decoding stops with an error as soon as it has passed the room."""
    import soundfile

    if isinstance(source, Samples):
        return _resampled([source.as_floats()], source.rate, name, room)
    try:
        stream = io.BytesIO(source)
        with _holding_interrupts():
            file = soundfile.SoundFile(stream)
        with file:
            _check_length(0 if file.frames == _UNKNOWN_LENGTH else file.frames, file.samplerate, name)
            samples = _resampled(_blocks(file), file.samplerate, name, room)
            _require_whole(file, len(samples) / RATE, source, stream.tell(), name)
            return samples
    except soundfile.LibsndfileError as error:
        raise InvalidArgument(f"{name} is damaged, or is not WAV, FLAC, MP3 or Ogg: {error.error_string}") from None


def as_wav(samples: np.ndarray) -> bytes:
    import soundfile

    file = io.BytesIO()
    with _holding_interrupts():
        soundfile.write(file, samples, RATE, "FLOAT", format="WAV")
    return file.getvalue()


def _blocks(file: Any) -> Iterable[np.ndarray]:
    file.seekable = lambda: False  # or soundfile seeks after each block, which fails where the length is unknown
    while True:
        with _holding_interrupts():
            block = file.read(_BLOCK_VALUES // file.channels, "float32", always_2d=True)
        if not len(block):
            return
        yield block


@contextmanager
def _holding_interrupts() -> Iterator[None]:
    """Delivers a Ctrl-C after the block. libsndfile's callbacks would swallow it, and take it for the file's end."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def _require_whole(file: Any, seconds: float, data: bytes, bytes_read: int, name: str) -> None:
    """libsndfile stops without a word where a file is cut, and where its header promises less than it has."""
    if _is_cut(file, seconds, data):
        raise InvalidArgument(f"{name} is damaged or cut short: only {seconds:.1f} s of it can be read")
    is_followed = file.format in ("MP3", "OGG") or not seconds  # in other formats, much may follow that is not sound
    if is_followed and len(data) - bytes_read > max(len(data) // 20, 1 << 14):
        problem = f"only the first {seconds:.1f} s of {name} can be read: it is joined from several or lacks its length"
        raise InvalidArgument(f"{problem}. Save it anew, as WAV or FLAC")


def _is_cut(file: Any, seconds: float, data: bytes) -> bool:
    if sizes := re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.M):  # as it logs of a WAV
        return int(sizes[2]) < int(sizes[1]) < _STREAMED_WAV_BYTES
    if re.search("Junk after the last page.*ended unexpectedly", file.extra_info, re.S):  # and of an Ogg
        return True
    is_estimated = file.frames == _UNKNOWN_LENGTH or (file.format == "MP3" and not re.search(b"Xing|Info", data))
    return not is_estimated and seconds < file.frames / file.samplerate - 0.1


def _check_length(frames: int, rate: float, name: str) -> None:
    if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        raise InvalidArgument(f"{name} has a rate of {rate} Hz, outside {_LOWEST_RATE:,} to {_HIGHEST_RATE:,}")
    if frames > MAX_SECONDS * rate:
        raise InvalidArgument(f"{name} is longer than the limit of {MAX_SECONDS // 3600} hours")


def _resampled(blocks: Iterable[np.ndarray], rate: float, name: str, room: Room | None) -> np.ndarray:
    import soxr

    resampler, parts, frames = soxr.ResampleStream(rate, RATE, 1), [], 0
    for block in blocks:
        frames += len(block)
        _check_length(frames, rate, name)
        if room:
            room.require(frames / rate, name)
        if not (np.abs(block) < _LOUDEST).all():
            raise InvalidArgument(f"{name} contains NaN or infinity, or values far outside [-1, 1]")
        if block.size:
            parts.append(block.mean(1) if rate == RATE else resampler.resample_chunk(block.mean(1)))
    return np.concatenate([*parts, resampler.resample_chunk(np.zeros(0, np.float32), last=True)])
