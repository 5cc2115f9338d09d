"""A recording as the clips that a tower takes: log-mel spectrograms, or frames of plain samples."""

from collections.abc import Callable

import numpy as np

from .sound import RATE

CLIP_SAMPLES = 30 * RATE
FRAME, _HOP = 512, 160
_PRE_EMPHASIS = 0.97


def emphasised_log_mel(samples: np.ndarray, bins: int) -> np.ndarray:
    """Gemma 3n's. float32 [samples] -> [frames, bins], with a frame every 10 ms. It needs more than FRAME samples."""
    frames = _frames(np.pad(samples, (0, -len(samples) % 128)), FRAME)
    emphasised = np.hstack([frames[:, :1] * (1 - _PRE_EMPHASIS), frames[:, 1:] - _PRE_EMPHASIS * frames[:, :-1]])
    return np.log(np.maximum(_mel(emphasised, 1024, bins, 125, 7600), 1e-5)).astype(np.float32)


def log_mel(samples: np.ndarray, bins: int) -> np.ndarray:
    """Gemma 4's, likewise."""
    return np.log(_mel(_frames(np.pad(samples, (_HOP, 0)), 2 * _HOP), 512, bins, 0, 8000) + 1e-3).astype(np.float32)


def plain_frames(samples: np.ndarray, width: int) -> np.ndarray:
    """[samples] -> [frames, width]. Silence fills the last."""
    return np.pad(samples, (0, -len(samples) % width)).reshape(-1, width)


FEATURES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "emphasised mel": emphasised_log_mel,
    "mel": log_mel,
    "samples": plain_frames,
}


def _frames(samples: np.ndarray, length: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(samples[:-1], length)[::_HOP]


def _mel(frames: np.ndarray, points: int, bins: int, lowest_hz: float, highest_hz: float) -> np.ndarray:
    """Magnitudes under triangles whose corners are evenly spaced in mel, and which each peak at 1."""
    magnitudes = np.abs(np.fft.rfft(frames * np.hanning(frames.shape[1] + 1)[:-1], points))
    corners = np.geomspace(700 + lowest_hz, 700 + highest_hz, bins + 2) - 700
    hertz = np.fft.rfftfreq(points, 1 / RATE)
    return magnitudes @ np.stack([np.interp(hertz, corners[i : i + 3], [0, 1, 0]) for i in range(bins)], 1)
