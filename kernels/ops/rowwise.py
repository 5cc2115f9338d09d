"""The small operations, which treat each token by itself: norms, activations, RoPE and AltUp."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..operation import operation, same_shape


@operation(lambda s: (s.x(), s.x()), shape=same_shape)
def add(x: Tensor, other: Tensor) -> Tensor:
    """x + other, of one shape."""
    return x + other


@operation(lambda s: (s.x(), s.x()), shape=same_shape)
def multiply(x: Tensor, other: Tensor | float) -> Tensor:
    """x [..., width] times a number, a tensor of its shape, one row [width] or one value [1]."""
    return x * other


@operation(lambda s: (s.x(),))
def log_sum_exp(x: Tensor) -> Tensor:
    """[..., width] -> [...]"""
    return x.logsumexp(-1)


@operation(lambda s: (s.x(), s.normal(s.width), 1e-6), shape=same_shape)
def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """x [..., width] over its root mean square, times weight [width]."""
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return y if weight is None else y * weight


@operation(lambda s: (s.x(), s.x() * 3), shape=same_shape)
def match_magnitude(x: Tensor, target: Tensor) -> Tensor:
    """x [..., width], rescaled to the root mean square of target [..., width]."""
    wanted = target.square().mean(-1, keepdim=True).sqrt()
    present = x.square().mean(-1, keepdim=True).clamp_min(1e-5).sqrt()
    return x * wanted / present


@operation(lambda s: (s.x(),), shape=same_shape)
def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


@operation(lambda s: (s.x(),), shape=same_shape)
def silu(x: Tensor) -> Tensor:
    return F.silu(x)


@operation(lambda s: (s.x(),), shape=same_shape)
def tanh(x: Tensor, limit: float = 1.0) -> Tensor:
    """Squashes x into (-limit, limit), with slope 1 at zero."""
    return torch.tanh(x) if limit == 1 else torch.tanh(x / limit) * limit


@operation(lambda s: (s.normal(s.tokens, 4 * s.width) + 1, 1.645), shape=same_shape)
def gaussian_top_k(x: Tensor, quantile: float) -> Tensor:
    """How far each of x [..., width] lies above `quantile` standard deviations from its row's mean, or zero."""
    if not x.numel():  # for which `std_mean` would warn
        return F.relu(x)
    std, mean = torch.std_mean(x, -1, correction=0, keepdim=True)
    return F.relu(x - (mean + std * quantile))


@operation(
    lambda s: (s.normal(s.tokens, 8, 256), s.normal(s.tokens, 128).cos(), s.normal(s.tokens, 128).sin()),
    shape=same_shape,
)
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Half-split RoPE of x [..., tokens, heads, dim] by angles [..., tokens, dim / 2]."""
    first, second = x.chunk(2, -1)
    cos = cos.unsqueeze(-2)
    sin = sin.unsqueeze(-2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


@operation(lambda s: (s.streams(), s.normal(s.tokens, 4, 4)), shape=same_shape)
def altup_predict(streams: Tensor, mixing: Tensor) -> Tensor:
    """streams[i] + sum over j of mixing[i, j] * streams[j], for streams [n, ..., width] and mixing [..., n, n]."""
    return streams + torch.einsum("...ij,j...d->i...d", mixing, streams)


@operation(lambda s: (s.streams(), s.x(), s.normal(s.tokens, 4), 0), shape=same_shape)
def altup_correct(predictions: Tensor, computed: Tensor, gains: Tensor, active: int) -> Tensor:
    """predictions[i] + (1 + gains[i]) * (computed - predictions[active]).

    predictions [n, ..., width], computed [..., width], gains [..., n].
    """
    return predictions + (1 + gains.movedim(-1, 0).unsqueeze(-1)) * (computed - predictions[active])


@operation(lambda s: (s.streams(), s.x()), shape=same_shape)
def altup_inject(streams: Tensor, update: Tensor) -> Tensor:
    """Adds update [..., width] to all of streams [n, ..., width] but the first."""
    return torch.cat([streams[:1], streams[1:] + update])
