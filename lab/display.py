"""Labels and HTML for notebooks. Every text passes through `escape`."""

import html
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from ..engine.results import Piece
from ..model import Backbone, Config
from ..model.weights import Matrix
from ..text import Tokenizer

_MOST_TOKENS, _LENS_TOKENS = 256, 32
_CHIP = "background:rgba(42,120,214,.14);border-radius:3px;padding:0 2px;margin:1px;display:inline-block"
_LEFT = "text-align:left;vertical-align:top"


def spell(tokenizer: Tokenizer, token: int) -> str:
    """A token's text, also for a marker, a part of a character and an id without a piece."""
    if token >= len(tokenizer):
        return f"<{token}>"
    return tokenizer.token_bytes(token, special=True).decode(errors="backslashreplace")


def visible(text: str) -> str:
    """With spaces and control characters made visible."""
    return "".join("·" if c == " " else c if c.isprintable() else repr(c)[1:-1] for c in text)


def escape(text: str) -> str:
    """Notebooks look for mathematics within each run of text, so a dollar sign or a backslash gets its own."""
    return html.escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def token_strip(title: str, tokens: list[str]) -> str:
    chips = (
        f'<code title="{i}" style="{_CHIP}">{escape(visible(t))}</code>' for i, t in enumerate(tokens[:_MOST_TOKENS])
    )
    more = f" and {len(tokens) - _MOST_TOKENS} more" if len(tokens) > _MOST_TOKENS else ""
    return f"<div><b>{escape(title)}</b><br>{''.join(chips)}{more}</div>"


def lens_table(
    layers: list[int], tokens: list[str], texts: list[list[list[str]]], probabilities: list[list[list[float]]]
) -> str:
    def cell(choices: list[str], chances: list[float]) -> str:
        tip = html.escape(", ".join(f"{visible(c)} {p:.0%}" for c, p in zip(choices, chances, strict=True)))
        shade = f"background:rgba(42,120,214,{0.7 * chances[0]:.2f})"
        return f'<td title="{tip}" style="{shade}">{escape(visible(choices[0]))}</td>'

    shown = slice(-_LENS_TOKENS, None)
    header = "".join(f"<th>{escape(visible(token))}</th>" for token in tokens[shown])
    rows = (
        f"<tr><th>{layer}</th>{''.join(map(cell, row[shown], chances[shown]))}</tr>"
        for layer, row, chances in zip(layers, texts, probabilities, strict=True)
    )
    caption = f"<caption>The last {_LENS_TOKENS} of {len(tokens)} tokens</caption>" * (len(tokens) > _LENS_TOKENS)
    return f"<table>{caption}<tr><th>layer</th>{header}</tr>{''.join(rows)}</table>"


def labelled_rows(title: str, rows: Iterable[tuple[str, str]]) -> str:
    cells = (
        f'<tr><th style="{_LEFT}">{escape(label)}</th><td style="{_LEFT};white-space:pre-wrap">{escape(text)}</td></tr>'
        for label, text in rows
    )
    return f"<div><b>{escape(title)}</b><table>{''.join(cells)}</table></div>"


def sliding_facts(config: Config) -> list[str]:
    windows = Counter(spec.attention.window for spec in config.layer_specs if spec.attention.window)
    return [f"{count} slide over {window} tokens" for window, count in windows.items()]


def model_facts(model: Backbone, adapters: Mapping[Any, float]) -> list[tuple[str, str]]:
    config, sizes = model.config, Counter[str]()
    for module in {id(m.weight): m for m in model.modules() if isinstance(m, Matrix)}.values():
        sizes[module.packing or str(module.weight.dtype).removeprefix("torch.")] += module.weight.nbytes
    facts = {"Layers": "; ".join([f"{config.layers} of width {config.hidden_size}", *sliding_facts(config)])}
    facts |= config.highlights()
    facts["Tokens"] = f"a vocabulary of {config.vocab_size:,}; a context of {config.context_length:,}"
    facts["Matrices"] = "; ".join(f"{size / 1e6:,.1f} MB of {kind}" for kind, size in sizes.most_common())
    rows = [*facts.items(), *(("LoRA", f"{adapter} at scale {scale:g}") for adapter, scale in adapters.items())]
    if steered := model.steered_layers():
        rows.append(("Control vector", f"in layers {', '.join(map(str, steered))}"))
    return rows


class Printer:
    """Prints a reply as it comes. Its reasoning goes to stderr."""

    _is_thinking = False

    def show(self, piece: Piece) -> None:
        has_ended = self._is_thinking and bool(piece.text or piece.result)
        if piece.reasoning or has_ended:
            print(piece.reasoning, end="\n\n" * has_ended, file=sys.stderr, flush=True)
            self._is_thinking = not has_ended
        print(piece.text, end="\n" if piece.result else "", flush=True)
