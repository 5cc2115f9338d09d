"""A recording, at any rate and with any channels, to mono samples at 16 kHz."""

import io
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import InvalidArgument
from ..errors.checks import real

RATE = 16_000
MAX_SECONDS = 2 * 3600
_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000
_BLOCK_VALUES = 1 << 20
_UNKNOWN_LENGTH = 2**63 - 1  # what libsndfile says of a file that was written as a stream


class Samples(NamedTuple):
    values: np.ndarray  # float32 [frames, channels], in [-1, 1]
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
        _check_length(len(array), real(f"the rate of {name}", rate), name)
        peak = 1 if array.dtype.kind == "f" else 2 ** (8 * array.itemsize - 1)
        return cls(array.astype(np.float32, order="C") / peak - np.float32(array.dtype == np.uint8), rate)


def read_sound(source: bytes | Samples, name: str) -> np.ndarray:
    """float32 [samples]"""
    import soundfile

    if isinstance(source, Samples):
        return _resampled([source.values], source.rate, name)
    try:
        with soundfile.SoundFile(io.BytesIO(source)) as file:
            _check_length(0 if file.frames == _UNKNOWN_LENGTH else file.frames, file.samplerate, name)
            return _resampled(_blocks(file), file.samplerate, name)
    except soundfile.LibsndfileError as error:
        raise InvalidArgument(f"{name} is damaged, or is not WAV, FLAC, MP3 or Ogg: {error.error_string}") from None


def as_wav(samples: Samples) -> bytes:
    import soundfile

    soundfile.write(file := io.BytesIO(), samples.values, round(samples.rate), "FLOAT", format="WAV")
    return file.getvalue()


def _blocks(file: Any) -> Iterable[np.ndarray]:
    file.seekable = lambda: False  # or soundfile seeks after each block, which fails where the length is unknown
    while len(block := file.read(_BLOCK_VALUES // file.channels, "float32", always_2d=True)):
        yield block


def _check_length(frames: int, rate: float, name: str) -> None:
    if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        raise InvalidArgument(f"{name} has a rate of {rate} Hz, outside {_LOWEST_RATE:,} to {_HIGHEST_RATE:,}")
    if frames > MAX_SECONDS * rate:
        raise InvalidArgument(f"{name} is longer than the limit of {MAX_SECONDS // 3600} hours")


def _resampled(blocks: Iterable[np.ndarray], rate: float, name: str) -> np.ndarray:
    import soxr

    resampler, parts, frames = soxr.ResampleStream(rate, RATE, 1), [], 0
    for block in blocks:
        _check_length(frames := frames + len(block), rate, name)
        if not np.isfinite(block).all():
            raise InvalidArgument(f"{name} contains NaN or infinity")
        if block.size:
            parts.append(block.mean(1) if rate == RATE else resampler.resample_chunk(block.mean(1)))
    return np.concatenate([*parts, resampler.resample_chunk(np.zeros(0, np.float32), last=True)])
