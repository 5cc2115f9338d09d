"""Showing results: token labels, HTML for notebooks, and printing a streamed reply."""

import html
import sys
from collections import Counter
from collections.abc import Iterable, Mapping

from ..convert import Adapter
from ..engine.results import Piece
from ..model import Backbone, Config
from ..model.weights import Matrix
from ..text import Tokenizer

_MAX_STRIP_TOKENS = 256
_MAX_LENS_TOKENS = 32
_CHIP = "background:rgba(42,120,214,.14);border-radius:3px;padding:0 2px;margin:1px;display:inline-block"
_LEFT = "text-align:left;vertical-align:top"


def token_label(tokenizer: Tokenizer | None, token: int) -> str:
    """A token's text. It also works for a marker, a part of a character, and an id that the tokenizer lacks."""
    if not tokenizer:
        return str(token)
    if token >= len(tokenizer):
        return f"<{token}>"
    return tokenizer.token_bytes(token, special=True).decode(errors="backslashreplace")


def visible(text: str) -> str:
    """With spaces and control characters made visible."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text.replace(" ", "·"))


def escape(text: str) -> str:
    """HTML for any text. Dollar signs and backslashes get spans of their own, or a notebook would render LaTeX."""
    return html.escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def token_strip(title: str, tokens: list[str]) -> str:
    shown = tokens[:_MAX_STRIP_TOKENS]
    chips = (f'<code title="{i}" style="{_CHIP}">{escape(visible(token))}</code>' for i, token in enumerate(shown))
    more = f" and {len(tokens) - len(shown)} more" if len(tokens) > len(shown) else ""
    return f"<div><b>{escape(title)}</b><br>{''.join(chips)}{more}</div>"


def lens_table(
    layers: list[int], tokens: list[str], texts: list[list[list[str]]], probabilities: list[list[list[float]]]
) -> str:
    def cell(choices: list[str], chances: list[float]) -> str:
        tip = html.escape(", ".join(f"{visible(c)} {p:.0%}" for c, p in zip(choices, chances, strict=True)))
        shade = f"background:rgba(42,120,214,{0.7 * chances[0]:.2f})"
        return f'<td title="{tip}" style="{shade}">{escape(visible(choices[0]))}</td>'

    shown = slice(-_MAX_LENS_TOKENS, None)
    header = "".join(f"<th>{escape(visible(token))}</th>" for token in tokens[shown])
    rows = (
        f"<tr><th>{layer}</th>{''.join(map(cell, row[shown], chances[shown]))}</tr>"
        for layer, row, chances in zip(layers, texts, probabilities, strict=True)
    )
    caption = ""
    if len(tokens) > _MAX_LENS_TOKENS:
        caption = f"<caption>The last {_MAX_LENS_TOKENS} of {len(tokens)} tokens</caption>"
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


def model_facts(model: Backbone, adapters: Mapping[Adapter, float]) -> list[tuple[str, str]]:
    config = model.config
    # By the weight's identity, so that tied weights count once.
    matrices = {id(module.weight): module for module in model.modules() if isinstance(module, Matrix)}
    sizes: Counter[str] = Counter()
    for matrix in matrices.values():
        kind = matrix.packing or str(matrix.weight.dtype).removeprefix("torch.")
        sizes[kind] += matrix.weight.nbytes
    facts = {"Layers": "; ".join([f"{config.layers} of width {config.hidden_size}", *sliding_facts(config)])}
    facts |= config.highlights()
    facts["Tokens"] = f"a vocabulary of {config.vocab_size:,}; a context of {config.context_length:,}"
    facts["Matrices"] = "; ".join(f"{size / 1e6:,.1f} MB of {kind}" for kind, size in sizes.most_common())
    rows = list(facts.items())
    rows += [("LoRA", f"{adapter} at scale {scale:g}") for adapter, scale in adapters.items()]
    if steered := model.steered_layers():
        rows.append(("Control vector", f"in layers {', '.join(map(str, steered))}"))
    return rows


class Printer:
    """Prints a reply as it comes. Its reasoning goes to stderr."""

    _is_thinking = False

    def show(self, piece: Piece) -> None:
        ends_reasoning = self._is_thinking and bool(piece.text or piece.result)
        if piece.reasoning or ends_reasoning:
            print(piece.reasoning, end="\n\n" if ends_reasoning else "", file=sys.stderr, flush=True)
            self._is_thinking = not ends_reasoning
        print(piece.text, end="\n" if piece.result else "", flush=True)
