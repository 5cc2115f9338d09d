"""One run of the model over a prompt, with the outputs of chosen modules."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..errors import InvalidArgument, NotTraced, PromptTooLong
from ..errors.checks import whole
from ..kernels.devices import explaining_memory
from ..model import Config, Decoder
from ..model.attention import DenseAttend
from ..text import Tokenizer
from ..text.prompt import Prompt
from . import plots
from .display import spell, token_strip
from .lens import Lens, layer_logits, top_predictions
from .paths import addressable, attention_weights_path, batch_axis, neighbours, select

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_ADVICE = "Use a shorter prompt, fewer patterns or logits=False"


def trace(
    model: Callable[[], Decoder],
    prompt: Prompt,
    patterns: Iterable[str | Sequence[str]],
    logits: bool,
    tokenizer: Tokenizer | None,
) -> "Trace":
    """model: gives the model as it is at that moment, since the lens may come after it was changed or closed."""
    flat: list[Any] = [each for given in patterns for each in (given if isinstance(given, list | tuple) else [given])]
    with explaining_memory(model().device, f"tracing {len(prompt)} tokens", _ADVICE):
        outputs = record(model(), prompt, flat or ["layers.*"], logits)
    return Trace(outputs, prompt.ids, partial(spell, tokenizer) if tokenizer else str, model)


def record(model: Decoder, prompt: Prompt, patterns: Iterable[str], logits: bool) -> dict[str, Tensor]:
    """The outputs by path, without a batch axis. With `logits`, also "logits" [tokens, vocab]."""
    config, modules, ids = model.config, addressable(model), prompt.ids
    if not ids:
        raise InvalidArgument("the prompt is empty")
    if len(ids) > config.context_length:
        raise PromptTooLong(f"the prompt has {len(ids)} tokens, but the context holds {config.context_length}")
    paths = select(patterns, [*modules, *map(attention_weights_path, range(config.layers))])
    calls: dict[str, list[Tensor]] = defaultdict(list)
    thread = threading.get_ident()

    def keep(path: str, module: nn.Module, args: Any, output: Tensor) -> None:
        if threading.get_ident() == thread:  # another may be generating with the same modules
            calls[path].append(output.select(batch_axis(path, model), 0).clone())

    batch = torch.tensor([ids], device=model.device)
    with ExitStack() as hooks, torch.no_grad():
        for path in filter(modules.__contains__, paths):
            hooks.enter_context(modules[path].register_forward_hook(partial(keep, path)))
        attend = _WeighingAttend(config, torch.arange(len(ids), device=batch.device)[None], paths, calls)
        hidden = model.hidden_states(batch, model.embed(batch, [prompt.embedded()]), attend=attend)
        final = model.logits(hidden)[0] if logits or any(path.startswith("lm_head") for path in paths) else None
    outputs = {p: calls[p][0] if len(calls[p]) == 1 else torch.stack(calls[p]) for p in paths if calls[p]}
    return outputs | {"logits": final} if logits and final is not None else outputs


class _WeighingAttend(DenseAttend):
    """The fused attention kernels never hold their weights, so those that are wanted are computed beside them."""

    def __init__(self, config: Config, positions: Tensor, wanted: list[str], calls: dict[str, list[Tensor]]) -> None:
        super().__init__(config, positions, None)
        self._wanted, self._calls = wanted, calls

    def __call__(self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None) -> Tensor:
        if (path := attention_weights_path(layer)) in self._wanted:
            keys = self.donated[self.config.kv_source(layer)][0] if k is None else k
            scores = torch.einsum("qhd,khd->hqk", q[0], keys[0].repeat_interleave(q.shape[2] // keys.shape[2], 1))
            visible = self.visible[self.config.layer_specs[layer].attention.kind]
            self._calls[path].append(scores.where(visible, -torch.inf).softmax(-1))
        return super().__call__(layer, q, k, v)


class Trace(Mapping[str, Tensor]):
    """Tensors by module path. `tokens` labels their token axis, and `logits` is [tokens, vocab]."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # a Mapping's would compare tensors

    def __init__(
        self, outputs: dict[str, Tensor], ids: list[int], spell: Callable[[int], str], model: Callable[[], Decoder]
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
        top = whole("top", top, 1, self._config.vocab_size)
        outputs = self._by_layer("layers.*")
        ids, probabilities = top_predictions(self._model(), list(outputs.values()), top)
        texts = [[list(map(self._spell, choices)) for choices in layer] for layer in ids.tolist()]
        return Lens(list(outputs), self.tokens, ids, probabilities, texts)

    def layer_logits(self, layer: int) -> Tensor:
        """All of the lens at one layer: [tokens, vocab]"""
        return layer_logits(self._model(), self[f"layers.{layer}"])

    def plot_attention(self, layer: int, head: int | None = None) -> "Figure":
        """Every head of a layer, or one."""
        weights = self[attention_weights_path(whole("layer", layer, 0, self._config.layers - 1))]
        heads = range(len(weights)) if head is None else [whole("head", head, 0, len(weights) - 1)]
        kind = self._config.layer_specs[layer].attention.kind
        return plots.attention({head: weights[head] for head in heads}, self.tokens, f"Layer {layer}, {kind} attention")

    def plot_stream_norms(self) -> "Figure":
        """The norm of each residual stream after each layer, as the median over the tokens: the first's can be huge."""
        outputs = self._by_layer("layers.*")
        norms = torch.stack([x.norm(dim=-1).cpu().median(-1).values.reshape(-1) for x in outputs.values()])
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
