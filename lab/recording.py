"""Runs the model over one prompt, with hooks that keep the outputs of chosen modules."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import InvalidArgument, PromptTooLong
from ..model import Backbone
from ..model.paths import addressable, batch_axis, hook_output, select
from ..text.prompt import Prompt
from .freezing import frozen


class Keeper:
    """Keeps the outputs of the modules that match, without a batch axis.

    grad: the model goes on from the very tensors that are kept, so that a backward pass fills their `grad`.
    """

    def __init__(self, model: nn.Module, patterns: Iterable[str], grad: bool) -> None:
        self.model, self.paths, self._grad = model, select(patterns, addressable(model)), grad
        self._thread = threading.get_ident()
        self._calls: dict[str, list[Tensor]] = defaultdict(list)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._grad:  # or a backward pass would leave a gradient of its own size on every weight
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(frozen(self.model.parameters()))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for path in self.paths:
                stack.enter_context(hook_output(self.model, path, partial(self._keep, path)))
            yield

    def outputs(self) -> dict[str, Tensor]:
        return {path: _joined(path, self._calls[path]) for path in self.paths if self._calls[path]}

    def _keep(self, path: str, output: Tensor) -> Tensor | None:
        if threading.get_ident() != self._thread:  # another may be generating with the same modules
            return None
        axis = batch_axis(path, self.model)
        self._calls[path].append(kept := output.select(axis, 0).clone())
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
    """The outputs by path. With `logits`, also "logits" [tokens, vocab]. embedded: in place of the prompt's own."""
    _check_length(model, prompt)
    keeper, logits = Keeper(model, patterns, grad), logits and hasattr(model, "lm_head")
    with keeper.hooked(), model.without_checkpointing() if grad else nullcontext():
        batch = torch.tensor([prompt.ids], device=model.device)
        hidden = model.hidden_states(batch, model.embed(batch, [embedded or prompt.embedded()]))
        final = model.logits(hidden)[0] if logits or any(path.startswith("lm_head") for path in keeper.paths) else None
        outputs = keeper.outputs()
    return outputs | {"logits": final} if logits and final is not None else outputs


def _check_length(model: Backbone, prompt: Prompt) -> None:
    if not prompt.ids:
        raise InvalidArgument("the prompt is empty")
    if len(prompt) > (limit := model.config.context_length):
        raise PromptTooLong(f"the prompt has {len(prompt)} tokens, but the context holds {limit}")


def _joined(path: str, calls: list[Tensor]) -> Tensor:
    """A module that ran several times gets an axis for its calls. The model never saw that tensor, only its parts."""
    if len(calls) == 1:
        return calls[0]
    if len({call.shape for call in calls}) > 1:
        raise InvalidArgument(f"{path} ran on inputs of different lengths. Trace one clip at a time")
    joined = torch.stack(calls).detach()

    def pass_on(index: int, gradient: Tensor) -> None:
        joined.grad = torch.zeros_like(joined) if joined.grad is None else joined.grad
        joined.grad[index] += gradient

    for index, part in enumerate(calls):
        if part.requires_grad:
            part.register_hook(partial(pass_on, index))
    return joined
