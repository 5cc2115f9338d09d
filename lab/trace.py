"""One run of the model over a prompt, with the outputs of chosen modules."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..errors import InvalidArgument, NotTraced
from ..errors.checks import check_int
from ..kernels.devices import explaining_memory
from ..media import Towers
from ..model import Backbone
from ..model.paths import attention_weights_path, neighbours, select
from ..text.prompt import Prompt
from . import plots
from .display import token_strip
from .lens import Lens, layer_logits, top_predictions
from .recording import record
from .towers import by_tower, record_towers

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_ADVICE = "Use a shorter prompt, fewer patterns or logits=False"


def trace(
    model: Callable[[], Backbone],
    towers: Towers,
    read: Callable[[], Prompt],
    patterns: Iterable[str | Sequence[str]],
    logits: bool,
    grad: bool,
    spell: Callable[[int], str],
) -> "Trace":
    """model: gives the model as it is at that moment, since the lens may come after it was changed or closed."""
    flat: list[Any] = [each for given in patterns for each in (given if isinstance(given, list | tuple) else [given])]
    groups = by_tower(flat or ["layers.*"])
    prompt, outputs, embedded = record_towers(towers, read, {kind: groups[kind] for kind in groups if kind}, grad)
    with explaining_memory(model().device, f"tracing {len(prompt)} tokens", _ADVICE):
        outputs |= record(model(), prompt, groups.get(None, []), logits, grad, embedded)
    return Trace(outputs, prompt.ids, spell, model)


class Trace(Mapping[str, Tensor]):
    """Tensors by module path. `tokens` labels their token axis, and `logits` is [tokens, vocab]."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # a Mapping's would compare tensors

    def __init__(
        self, outputs: dict[str, Tensor], ids: list[int], spell: Callable[[int], str], model: Callable[[], Backbone]
    ) -> None:
        self.ids, self.tokens = ids, list(map(spell, ids))
        self.logits = outputs.get("logits")
        self._outputs = {path: tensor for path, tensor in outputs.items() if path != "logits"}
        self._spell, self._model, self._config = spell, model, model().config

    def __getitem__(self, path: str) -> Tensor:
        if path not in self._outputs:
            if "*" in str(path):
                raise NotTraced(f"{path!r} is a pattern: name one path, or use stack({path!r})")
            raise NotTraced(f"{path!r} was not traced. Nearby: {', '.join(neighbours(str(path), self._outputs))}")
        return self._outputs[path]

    def __contains__(self, path: object) -> bool:
        return path in self._outputs

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        megabytes = sum(tensor.nbytes for tensor in self.values()) / 1e6
        return f"Trace({len(self.tokens)} tokens, {len(self)} tensors, {megabytes:.1f} MB)"

    def _repr_html_(self) -> str:
        return token_strip(repr(self), self.tokens)

    def stack(self, pattern: str) -> Tensor:
        """The tensors that match, along a new first axis."""
        tensors = [self[path] for path in select([pattern], self._outputs, "traced path")]
        if len(shapes := {tuple(tensor.shape) for tensor in tensors}) > 1:
            raise InvalidArgument(f"{pattern!r} matches tensors of different shapes: {sorted(shapes)}")
        return torch.stack(tensors)

    def lens(self, top: int = 5) -> Lens:
        """What the model would predict if it ended after each traced layer."""
        top = check_int("top", top, 1, self._config.vocab_size)
        outputs = self._by_layer("layers.*")
        ids, probabilities = top_predictions(self._model(), list(outputs.values()), top)
        texts = [[list(map(self._spell, choices)) for choices in layer] for layer in ids.tolist()]
        return Lens(list(outputs), self.tokens, ids, probabilities, texts)

    def layer_logits(self, layer: int) -> Tensor:
        """All of the lens at one layer: [tokens, vocab]"""
        return layer_logits(self._model(), self[f"layers.{layer}"])

    def plot_attention(self, layer: int, head: int | None = None) -> "Figure":
        """Every head of a layer, or one."""
        weights = self[attention_weights_path(check_int("layer", layer, 0, self._config.layers - 1))]
        heads = range(len(weights)) if head is None else [check_int("head", head, 0, len(weights) - 1)]
        kind = self._config.layer_specs[layer].attention.kind
        return plots.attention(
            {head: weights[head].detach() for head in heads}, self.tokens, f"Layer {layer}, {kind} attention"
        )

    def plot_stream_norms(self) -> "Figure":
        """The norm of each residual stream after each layer, as the median over the tokens: the first's can be huge."""
        outputs = self._by_layer("layers.*")
        norms = torch.stack([x.detach().norm(dim=-1).cpu().median(-1).values.reshape(-1) for x in outputs.values()])
        return plots.stream_norms(list(outputs), norms, self._config.active_stream)

    def plot_sparsity(self) -> "Figure":
        """The share of each layer's FFN units whose gate is not zero."""
        gates = self._by_layer("layers.*.mlp.act_fn")
        return plots.sparsity(list(gates), torch.stack([(gate != 0).float().mean(-1) for gate in gates.values()]))

    def _by_layer(self, pattern: str) -> dict[int, Tensor]:
        paths = {layer: pattern.replace("*", str(layer)) for layer in range(self._config.layers)}
        if not (found := {layer: self[path] for layer, path in paths.items() if path in self}):
            raise NotTraced(f'this needs the pattern "{pattern}" in the trace')
        return found
