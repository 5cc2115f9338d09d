"""Decoding and resampling audio, into mono samples at 16 kHz."""

import io
import re
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ..errors import InvalidArgument, PromptTooLong
from ..errors.checks import check_float

if TYPE_CHECKING:
    from soundfile import SoundFile

RATE = 16_000
MAX_SECONDS = 2 * 3600
_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000
_BLOCK_VALUES = 1 << 20  # decoded at a time
_MAX_AMPLITUDE = 100
_UNKNOWN_LENGTH = 2**63 - 1  # the frame count that libsndfile reports for a file that was written as a stream
_STREAMED_WAV_BYTES = 0x7FFF0000  # a WAV that was written as a stream claims at least this size


class Samples(NamedTuple):
    values: np.ndarray  # [frames, channels]: floats in [-1, 1], or PCM integers
    rate: float

    @classmethod
    def of(cls, values: Any, rate: Any, name: str) -> "Samples":
        """values: floats or PCM integers, as [frames], [frames, channels] or [channels, frames]."""
        if isinstance(values, torch.Tensor):
            if values.is_floating_point():
                values = values.float()  # NumPy has no bfloat16
            values = values.numpy(force=True)
        try:
            array = np.asarray(values)
        except ValueError:  # rows of different lengths
            array = np.asarray(None)
        is_audio_type = array.dtype.kind == "f" or array.dtype in (np.uint8, np.int16, np.int32)
        if array.ndim not in (1, 2) or not is_audio_type:
            found = f"{array.dtype} {list(array.shape)}"
            raise InvalidArgument(f"{name} must be floats, uint8, int16 or int32 on one or two axes, not {found}")
        if array.ndim == 1:
            array = array[:, None]
        elif len(array) < array.shape[1]:  # [channels, frames]
            array = array.T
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
    """The duration in a file's header. 0 if it has none, or if it is unreadable, which `read_sound` reports."""
    import soundfile

    if isinstance(source, Samples):
        return len(source.values) / source.rate
    try:
        with _deferring_interrupts():
            header = soundfile.info(io.BytesIO(source) if isinstance(source, bytes) else source)
    except soundfile.LibsndfileError:
        return 0
    if header.frames == _UNKNOWN_LENGTH or header.format == "MP3":  # an MP3's length may be an estimate
        return 0
    return header.duration


def read_sound(source: bytes | Samples, name: str, room: Room | None = None) -> np.ndarray:
    """float32 [samples]. Decoding stops with an error as soon as the sound is too long for `room`."""
    import soundfile

    if isinstance(source, Samples):
        return _resampled([source.as_floats()], source.rate, name, room)
    try:
        stream = io.BytesIO(source)
        with _deferring_interrupts():
            file = soundfile.SoundFile(stream)
        with file:
            stated_frames = 0 if file.frames == _UNKNOWN_LENGTH else file.frames
            _check_length(stated_frames, file.samplerate, name)
            samples = _resampled(_blocks(file), file.samplerate, name, room)
            _require_whole(file, len(samples) / RATE, source, stream.tell(), name)
            return samples
    except soundfile.LibsndfileError as error:
        raise InvalidArgument(f"{name} is damaged, or is not WAV, FLAC, MP3 or Ogg: {error.error_string}") from None


def as_wav(samples: np.ndarray) -> bytes:
    import soundfile

    file = io.BytesIO()
    with _deferring_interrupts():
        soundfile.write(file, samples, RATE, "FLOAT", format="WAV")
    return file.getvalue()


def _blocks(file: "SoundFile") -> Iterable[np.ndarray]:
    file.seekable = lambda: False  # or soundfile seeks after each block, which fails where the length is unknown
    while True:
        with _deferring_interrupts():
            block = file.read(_BLOCK_VALUES // file.channels, "float32", always_2d=True)
        if not len(block):
            return
        yield block


@contextmanager
def _deferring_interrupts() -> Iterator[None]:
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


def _require_whole(file: "SoundFile", seconds: float, data: bytes, bytes_read: int, name: str) -> None:
    """Raises if only a part was decoded. libsndfile stops silently at a cut, and at the length that a header states."""
    if _is_cut(file, seconds, data):
        raise InvalidArgument(f"{name} is damaged or cut short: only {seconds:.1f} s of it can be read")
    # In other formats, a long tail may be metadata.
    tail_may_be_sound = file.format in ("MP3", "OGG") or not seconds
    unread_bytes = len(data) - bytes_read
    if tail_may_be_sound and unread_bytes > max(len(data) // 20, 1 << 14):
        problem = f"only the first {seconds:.1f} s of {name} can be read: it is joined from several or lacks its length"
        raise InvalidArgument(f"{problem}. Save it anew, as WAV or FLAC")


def _is_cut(file: "SoundFile", seconds: float, data: bytes) -> bool:
    log = file.extra_info
    wav_sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", log, re.M)
    if wav_sizes:
        stated, actual = map(int, wav_sizes.groups())
        return actual < stated < _STREAMED_WAV_BYTES
    if re.search("Junk after the last page.*ended unexpectedly", log, re.S):  # a cut Ogg
        return True
    if file.frames == _UNKNOWN_LENGTH:
        return False
    if file.format == "MP3" and not re.search(b"Xing|Info", data):  # without that tag, its length is an estimate
        return False
    return seconds < file.frames / file.samplerate - 0.1


def _check_length(frames: int, rate: float, name: str) -> None:
    if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        raise InvalidArgument(f"{name} has a rate of {rate} Hz, outside {_LOWEST_RATE:,} to {_HIGHEST_RATE:,}")
    if frames > MAX_SECONDS * rate:
        raise InvalidArgument(f"{name} is longer than the limit of {MAX_SECONDS // 3600} hours")


def _resampled(blocks: Iterable[np.ndarray], rate: float, name: str, room: Room | None) -> np.ndarray:
    import soxr

    resampler = soxr.ResampleStream(rate, RATE, 1)
    parts = []
    frames = 0
    for block in blocks:
        frames += len(block)
        _check_length(frames, rate, name)
        if room:
            room.require(frames / rate, name)
        if not (np.abs(block) < _MAX_AMPLITUDE).all():
            raise InvalidArgument(f"{name} contains NaN or infinity, or values far outside [-1, 1]")
        if block.size:
            mono = block.mean(1)
            parts.append(mono if rate == RATE else resampler.resample_chunk(mono))
    parts.append(resampler.resample_chunk(np.zeros(0, np.float32), last=True))
    return np.concatenate(parts)
