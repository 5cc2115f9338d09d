"""Audio features for a tower: log-mel spectrograms, or frames of raw samples."""

from collections.abc import Callable

import numpy as np

from .sound import RATE

CLIP_SAMPLES = 30 * RATE
FRAME = 512  # samples
_HOP = 160  # samples between the starts of two frames: 10 ms
_PRE_EMPHASIS = 0.97


def emphasised_log_mel(samples: np.ndarray, bins: int) -> np.ndarray:
    """Gemma 3n's features. float32 [samples] -> [frames, bins]. It needs more than FRAME samples."""
    padded = np.pad(samples, (0, -len(samples) % 128))
    frames = _frames(padded, FRAME)
    emphasised = np.hstack([frames[:, :1] * (1 - _PRE_EMPHASIS), frames[:, 1:] - _PRE_EMPHASIS * frames[:, :-1]])
    mel = _mel(emphasised, fft_size=1024, bins=bins, lowest_hz=125, highest_hz=7600)
    return np.log(np.maximum(mel, 1e-5)).astype(np.float32)


def log_mel(samples: np.ndarray, bins: int) -> np.ndarray:
    """Gemma 4's features. float32 [samples] -> [frames, bins]"""
    padded = np.pad(samples, (_HOP, 0))
    mel = _mel(_frames(padded, 2 * _HOP), fft_size=512, bins=bins, lowest_hz=0, highest_hz=8000)
    return np.log(mel + 1e-3).astype(np.float32)


def plain_frames(samples: np.ndarray, width: int) -> np.ndarray:
    """[samples] -> [frames, width]. The last frame is padded with silence."""
    return np.pad(samples, (0, -len(samples) % width)).reshape(-1, width)


FEATURES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "emphasised mel": emphasised_log_mel,
    "mel": log_mel,
    "samples": plain_frames,
}


def _frames(samples: np.ndarray, length: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(samples[:-1], length)[::_HOP]


def _mel(frames: np.ndarray, fft_size: int, bins: int, lowest_hz: float, highest_hz: float) -> np.ndarray:
    """A mel spectrogram of magnitudes. [frames, length] -> [frames, bins]

    The filters are triangles that peak at 1, with their corners evenly spaced in mel.
    """
    window = np.hanning(frames.shape[1] + 1)[:-1]  # periodic
    magnitudes = np.abs(np.fft.rfft(frames * window, fft_size))
    corners = np.geomspace(700 + lowest_hz, 700 + highest_hz, bins + 2) - 700
    hertz = np.fft.rfftfreq(fft_size, 1 / RATE)
    filters = [np.interp(hertz, corners[i : i + 3], [0, 1, 0]) for i in range(bins)]
    return magnitudes @ np.stack(filters, 1)
