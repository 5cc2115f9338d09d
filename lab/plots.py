"""Plots of traces and of training. They use no pyplot, so they open no window and leave no global state."""

import io
import math
from functools import cache
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..errors import MissingExtra
from ..errors.checks import check_int
from .display import visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import PowerNorm
    from matplotlib.figure import Figure

_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_LABELS = 40  # on a token axis. A longer prompt gets numbers
_LONGEST_LABEL = 12  # characters
_BLUE = "#2a78d6"
_ORANGE = "#e8702a"


def attention(weights: dict[int, Tensor], tokens: list[str], title: str) -> "Figure":
    """weights: [queries, keys] by head."""
    columns = min(len(weights), 4)
    rows = math.ceil(len(weights) / columns)
    side = min(6.0, max(3.0, 0.15 * len(tokens) + 0.6)) if len(tokens) <= _MOST_LABELS else 3.5
    figure = _figure(columns * side + 1.4, rows * side + 1.2)
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, (head, values) in zip(panels, weights.items(), strict=False):
        image = axes.imshow(values.cpu().numpy(), cmap="Blues", norm=_root_scale())
        axes.set_title(f"head {head}", fontsize=10)
        if len(tokens) <= _MOST_LABELS:
            axes.set_xticks(range(len(tokens)), _labels(tokens), rotation=90, fontsize=8, **_AS_TEXT)
            axes.set_yticks(range(len(tokens)), _labels(tokens), fontsize=8, **_AS_TEXT)
    _hide_unused(panels, len(weights), columns)
    figure.colorbar(image, ax=panels, shrink=0.8, label="weight, on a square-root scale")
    figure.suptitle(title)
    figure.supxlabel("key", fontsize=10)
    figure.supylabel("query", fontsize=10)
    return figure


def stream_norms(layers: list[int], norms: Tensor, active: int) -> "Figure":
    """norms: [layers, streams]"""
    figure, axes = _chart("Residual streams", "after layer", "norm, median over tokens")
    for stream, values in enumerate(norms.T.tolist()):
        label = f"stream {stream} (active)" if stream == active else f"stream {stream}"
        axes.plot(layers, values, marker="o", markersize=4, linewidth=2.5 if stream == active else 1.2, label=label)
    axes.set_ylim(bottom=0)
    if norms.shape[1] > 1:
        axes.legend(frameon=False)
    return figure


def sparsity(layers: list[int], shares: Tensor) -> "Figure":
    """shares: [layers, tokens]"""
    figure, axes = _chart("FFN units that fire: mean and range over tokens", "layer", "% of units")
    percent = 100 * shares.cpu()
    mean = percent.mean(1)
    spread = [(mean - percent.amin(1)).clamp_min(0).tolist(), (percent.amax(1) - mean).clamp_min(0).tolist()]
    bars = axes.bar(layers, mean.tolist(), yerr=spread, color=_BLUE)
    axes.bar_label(bars, [f"{share:.0f}" if share < 99.5 else "" for share in mean.tolist()], fontsize=8, padding=2)
    axes.set_ylim(0, 110)
    return figure


def lens(layers: list[int], tokens: list[str], best: list[list[str]], probabilities: Tensor, last: int) -> "Figure":
    """best and probabilities: [layers, tokens]"""
    shown = slice(-check_int("last", last, 1), None)
    tokens = tokens[shown]
    values = probabilities[:, shown].numpy()
    figure = _figure(max(5.0, 0.72 * len(tokens) + 1.6), 0.32 * len(layers) + 1.4)
    axes = figure.subplots()
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    for y, row in enumerate(best):
        for x, label in enumerate(_labels(row[shown])):
            colour = "white" if values[y, x] > 0.6 else "black"
            axes.text(x, y, label, ha="center", va="center", fontsize=9 if len(label) < 9 else 7, c=colour, **_AS_TEXT)
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if max(map(len, _labels(tokens))) > 8 else {}
    axes.set_xticks(range(len(tokens)), _labels(tokens), fontsize=9, fontweight="bold", **slant, **_AS_TEXT)
    axes.set_yticks(range(len(layers)), list(map(str, layers)))
    axes.set(title="Logit lens: the likeliest next token", xlabel="prompt", ylabel="after layer")
    figure.colorbar(image, label="probability", pad=0.01)
    return figure


def patching(paths: list[str], tokens: list[str], effects: Tensor, part: str) -> "Figure":
    """effects: [paths, parts, tokens]"""
    parts = effects.shape[1]
    limit = max(effects.abs().max().item(), 1e-6)
    columns = min(parts, 4)
    rows = math.ceil(parts / 4)
    width = min(6.0, max(2.0, 0.22 * len(tokens)))
    height = max(1.6, 0.2 * len(paths))
    figure = _figure(columns * width + 1.8 + 0.07 * max(map(len, paths)), rows * (height + 0.4) + 1.1)
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for index, axes in enumerate(panels[:parts]):
        values = effects[:, index].numpy()
        image = axes.imshow(values, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", origin="lower")
        axes.set_title(f"{part} {index}" if parts > 1 else "", fontsize=10)
        axes.set_yticks(range(len(paths)), paths, fontsize=8)
        if len(tokens) <= _MOST_LABELS:
            axes.set_xticks(range(len(tokens)), _labels(tokens), rotation=90, fontsize=8, **_AS_TEXT)
    _hide_unused(panels, parts, columns)
    figure.colorbar(image, ax=panels, label="effect: 1 is the source's score")
    figure.suptitle("Patching one activation from the source into the target")
    return figure


def losses(training: list[float], held_out: dict[int, float]) -> "Figure":
    figure, axes = _chart("Fine-tuning", "step", "loss per token")
    axes.plot(range(1, len(training) + 1), training, color=_BLUE, label="training")
    if held_out:
        axes.plot(list(held_out), list(held_out.values()), "o", color=_ORANGE, label="held out")
    axes.legend(frameon=False)
    return figure


def _hide_unused(panels: Any, used: int, columns: int) -> None:
    """Only the bottom row has labels on its shared axis, so the panel above each hidden one gets them."""
    for place in range(used, len(panels)):
        panels[place].set_visible(False)
        panels[place - columns].tick_params(labelbottom=True)


def _labels(tokens: list[str]) -> list[str]:
    """Characters that the chosen font lacks are given by their code, and not drawn as boxes."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    labels = []
    for token in tokens:
        label = "".join(char if font.get_char_index(ord(char)) else ascii(char)[1:-1] for char in visible(token))
        if len(label) > _LONGEST_LABEL:
            label = label[: _LONGEST_LABEL - 1] + "…"
        labels.append(label)
    return labels


def _root_scale() -> "PowerNorm":
    from matplotlib.colors import PowerNorm

    return PowerNorm(0.5, 0, 1)  # on a linear scale, the weights of a long prompt would all look like zero


def _chart(title: str, x: str, y: str) -> tuple["Figure", "Axes"]:
    figure = _figure(7, 3.4)
    axes = figure.subplots()
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params("x", integer=True)
    return figure, axes


def _figure(width: float, height: float) -> "Figure":
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise MissingExtra('plots need matplotlib, which is the extra "plot": pip install matplotlib') from None
    return _notebook_figure_class()(figsize=(width, height), layout="constrained")


@cache
def _notebook_figure_class() -> type["Figure"]:
    from matplotlib.figure import Figure

    class ShownFigure(Figure):
        """A notebook shows a plain `Figure` only once pyplot has been used."""

        def _repr_png_(self) -> bytes:
            png = io.BytesIO()
            self.savefig(png, format="png")
            return png.getvalue()

    return ShownFigure
