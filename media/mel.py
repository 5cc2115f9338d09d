"""The log-mel spectrogram that Gemma 3n's audio tower was trained on."""

import numpy as np

from .sound import RATE

CLIP_SAMPLES = 30 * RATE
FRAME, _HOP, _FFT = 512, 160, 1024
_LOWEST_HZ, _HIGHEST_HZ, _PRE_EMPHASIS, _FLOOR = 125, 7600, 0.97, 1e-5


def log_mel(samples: np.ndarray, bins: int) -> np.ndarray:
    """float32 [samples] -> [frames, bins], with a frame every 10 ms. It needs more than FRAME samples."""
    padded = np.pad(samples, (0, -len(samples) % 128))
    frames = np.lib.stride_tricks.sliding_window_view(padded[:-1], FRAME)[::_HOP]
    emphasised = np.hstack([frames[:, :1] * (1 - _PRE_EMPHASIS), frames[:, 1:] - _PRE_EMPHASIS * frames[:, :-1]])
    magnitudes = np.abs(np.fft.rfft(emphasised * np.hanning(FRAME + 1)[:-1], _FFT))
    return np.log(np.maximum(magnitudes @ _triangles(bins), _FLOOR)).astype(np.float32)


def _triangles(bins: int) -> np.ndarray:
    """[frequencies, bins]. Their corners are evenly spaced in mel, and each peaks at 1."""
    corners = np.geomspace(700 + _LOWEST_HZ, 700 + _HIGHEST_HZ, bins + 2) - 700
    hertz = np.fft.rfftfreq(_FFT, 1 / RATE)
    return np.stack([np.interp(hertz, corners[i : i + 3], [0, 1, 0]) for i in range(bins)], 1)
