"""Recording activations: one run of the model over a prompt, with hooks that keep the outputs of chosen modules."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import InvalidArgument, PromptTooLong
from ..model import Backbone
from ..model.paths import addressed, batch_axis, hooked
from ..text.prompt import Prompt
from .freezing import frozen


class Recorder:
    """Keeps the outputs of the modules that match, without a batch axis.

    grad: the forward pass continues from the kept tensors themselves, so that a backward pass fills their `grad`.
    """

    def __init__(self, model: nn.Module, patterns: Iterable[str], grad: bool) -> None:
        self.model = model
        self.paths = addressed(model, patterns, wildcards_match_weights=True)
        self._grad = grad
        self._thread = threading.get_ident()
        self._calls: dict[str, list[Tensor]] = defaultdict(list)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._grad:
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(frozen(self.model.parameters()))  # or backward would give every weight a gradient
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for path in self.paths:
                stack.enter_context(hooked(self.model, path, partial(self._keep, path)))
            yield

    def outputs(self) -> dict[str, Tensor]:
        return {path: _joined(path, self._calls[path]) for path in self.paths if self._calls[path]}

    def _keep(self, path: str, output: Tensor) -> Tensor | None:
        if threading.get_ident() != self._thread:  # another thread may be generating with the same modules
            return None
        axis = batch_axis(path, self.model)
        kept = output.select(axis, 0).clone()
        self._calls[path].append(kept)
        if not (self._grad and kept.is_floating_point()):
            return None
        kept.requires_grad_().retain_grad()
        return kept.unsqueeze(axis)


def record(
    model: Backbone,
    prompt: Prompt,
    patterns: Iterable[str],
    logits: bool,
    grad: bool = False,
    embedded: Mapping[int, Tensor] | None = None,
) -> dict[str, Tensor]:
    """The outputs by path. With `logits`, also "logits" [tokens, vocab].

    embedded: rows to use in place of `prompt.embedded()`.
    """
    check_length(model, prompt)
    recorder = Recorder(model, patterns, grad)
    keeps_logits = logits and hasattr(model, "lm_head")
    checkpointing_off = model.without_checkpointing() if grad else nullcontext()
    with recorder.hooked(), checkpointing_off:
        batch = torch.tensor([prompt.ids], device=model.device)
        hidden = model.hidden_states(batch, model.embed(batch, [embedded or prompt.embedded()]))
        if keeps_logits:
            final = model.logits(hidden)[0]
            return recorder.outputs() | {"logits": final}
        if any(path.startswith("lm_head") for path in recorder.paths):
            model.logits(hidden)  # only so that the head's hooks run
        return recorder.outputs()


def check_length(model: Backbone, prompt: Prompt) -> None:
    if not prompt.ids:
        raise InvalidArgument("the prompt is empty")
    limit = model.config.context_length
    if len(prompt) > limit:
        raise PromptTooLong(f"the prompt has {len(prompt)} tokens, but the context holds {limit}")


def _joined(path: str, calls: list[Tensor]) -> Tensor:
    """Stacks the outputs of a module that ran several times. The stack is outside the graph, so hooks fill its grad."""
    if len(calls) == 1:
        return calls[0]
    if len({call.shape for call in calls}) > 1:
        raise InvalidArgument(f"{path} ran on inputs of different lengths. Trace one clip at a time")
    joined = torch.stack(calls).detach()

    def pass_on(index: int, gradient: Tensor) -> None:
        if joined.grad is None:
            joined.grad = torch.zeros_like(joined)
        joined.grad[index] += gradient

    for index, part in enumerate(calls):
        if part.requires_grad:
            part.register_hook(partial(pass_on, index))
    return joined
