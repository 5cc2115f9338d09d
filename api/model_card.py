"""Measures the models of a release, and writes its model card with a plot of quality against size."""

import io
import re
from dataclasses import dataclass
from typing import Any

from ..convert import CARD, HUB_URL, PLOT, Placement, Release, card_header, card_text
from ..errors import MissingExtra
from ..kernels import devices
from ..runtime import Runtime
from .comparison import Comparison, compare
from .lm import LM
from .loading import load


@dataclass(frozen=True)
class CardWriter:
    texts: list[list[int]]  # to measure on; none for a model that predicts no plain text
    is_held_out: bool  # whether those are a part of the calibration's text

    def __post_init__(self) -> None:
        if self.texts:
            _figure()  # so that a missing package shows before the work

    def files(self, release: Release) -> dict[str, bytes]:
        results = self._measured(release) if self.texts else []
        sections = [f"# {release.name} in GGUF", _origin(release), _table(release, results)]
        if results:
            sections += [f"![KL divergence against size]({PLOT})", self._method(results)]
        sections += ["## Use", _usage(release)]
        card = card_text(_header(release), "\n" + "\n\n".join(sections) + "\n")
        return {CARD: card.encode()} | ({PLOT: _plot(release, results)} if results else {})

    def _measured(self, release: Release) -> list[Comparison]:
        """One at a time, since a GPU may not hold them all."""
        from tqdm import tqdm

        placement = Placement(devices.choose(None), automatic=True).settled(release.reference)
        results = []
        with LM(Runtime(release.reference, placement, None)) as reference:
            for model in tqdm(release.models, "Comparing", unit="model", leave=False, disable=None):
                with load(model.path, media=False) as lm:
                    results += compare(reference, [lm], self.texts)
        return results

    def _method(self, results: list[Comparison]) -> str:
        text = "text that was held out of the calibration" if self.is_held_out else "a text that was chosen for this"
        return (
            f"The figures compare each file's predictions with the source's, whose perplexity is "
            f"{results[0].perplexity_a:.2f}. They are from {results[0].tokens:,} tokens of {text}. "
            "The KL divergence is the mean in nats, with its standard error, and lower is better."
        )


def _header(release: Release) -> dict[str, Any]:
    """The hub lists a quantization under the model that it was made from, and not under that one's base."""
    provenance = release.reference.provenance
    header = card_header(provenance)
    if provenance.source_url.startswith(HUB_URL):
        header["base_model"] = [provenance.source_url.removeprefix(HUB_URL)]
    if _is_plain_copy(release):
        header["base_model_relation"] = "quantized"
    return header | {"tags": ["gguf"]}


def _is_plain_copy(release: Release) -> bool:
    """Whether its weights are those of a model on the hub. A local source may have been trained since."""
    return bool(release.reference.repository) and not release.is_changed


def _origin(release: Release) -> str:
    provenance = release.reference.provenance
    facts = []
    if provenance.source_url:
        facts.append(f"{'Converted' if _is_plain_copy(release) else 'Derived'} from {_code(provenance.source_url)}")
    if release.is_changed:
        facts.append("Sliced, or merged with an adapter. Below, the source is the model after that change")
    if provenance.base_models:
        facts.append(f"Trained from {', '.join(map(_code, provenance.base_models))}")
    terms = [_code(each) for each in (provenance.license_name or provenance.license, provenance.license_link) if each]
    terms += [f"[{name}]({name})" for name in provenance.notices]
    facts.append(f"Licence: {', '.join(terms) or 'the source states none'}")
    facts.append("Written by gemma3n" + (", with GPTQ on a calibration text" if release.is_calibrated else ""))
    return "\n".join(f"- {fact}" for fact in facts)


def _code(text: str) -> str:
    """Text from a model's files, which must stay text in Markdown."""
    return "`" + re.sub(r"[`\s]+", " ", text) + "`"


def _table(release: Release, results: list[Comparison]) -> str:
    heads = ["File", "Size", "Bits a weight"]
    rows = [
        [f"[{model.label}]({model.path.name})", devices.readable_size(model.size), f"{model.bits:.2f}"]
        for model in release.models
    ]
    if results:
        heads += ["KL divergence", "Top-token agreement", "Perplexity"]
    for row, result in zip(rows, results, strict=False):
        divergence = f"{result.kl_divergence:.4f} ± {result.kl_divergence_error:.4f}"
        row += [divergence, f"{result.top_token_agreement:.1%}", f"{result.perplexity_b:.2f}"]
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])


def _usage(release: Release) -> str:
    file = release.default.path.name
    lines = [f"gemma3n serve -m {file}"]
    if release.runs_in_llama_cpp:
        lines.append(f"llama-cli -m {file}")
    if release.runs_in_llama_cpp and not release.is_split:
        lines.append("ollama create my-model -f Modelfile")
    commands = "\n".join(["```sh", *lines, "```"])
    if not release.runs_in_llama_cpp:
        commands += "\n\nllama.cpp and Ollama do not run this model's architecture."
    if release.projector is None:
        return commands
    return f"{commands}\n\n`{release.projector}` has the towers for images and sound. Keep it beside any of the files."


def _figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise MissingExtra('a model card\'s plot needs matplotlib. In the clone, run: pip install ".[plot]"') from None
    return Figure(figsize=(6, 4), layout="constrained")


def _plot(release: Release, results: list[Comparison]) -> bytes:
    figure = _figure()
    axes = figure.subplots()
    for model, result in zip(release.models, results, strict=True):
        point = model.size / 1e6, max(result.kl_divergence, 1e-6)  # a logarithmic axis has no 0
        axes.errorbar(*point, result.kl_divergence_error, fmt="o", color="C0", capsize=3)
        axes.annotate(model.label, point, xytext=(6, 4), textcoords="offset points")
    axes.set(xlabel="Size (MB)", ylabel="KL divergence from the source (nats)", yscale="log")
    axes.margins(0.15)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
