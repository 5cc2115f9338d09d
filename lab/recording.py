"""Runs the model over one prompt, with hooks that keep the outputs of chosen modules."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from ..errors import InvalidArgument, PromptTooLong
from ..model import Decoder
from ..text.prompt import Prompt
from .freezing import frozen
from .paths import addressable, batch_axis, hook_output, select


def record(
    model: Decoder, prompt: Prompt, patterns: Iterable[str], logits: bool, grad: bool = False
) -> dict[str, Tensor]:
    """The outputs by path, without a batch axis. With `logits`, also "logits" [tokens, vocab].

    grad: the model goes on from the very tensors that are kept, so that a backward pass fills their `grad`.
    """
    _check_length(model, prompt)
    paths, thread = select(patterns, addressable(model)), threading.get_ident()
    calls: dict[str, list[Tensor]] = defaultdict(list)

    def keep(path: str, output: Tensor) -> Tensor | None:
        if threading.get_ident() != thread:  # another may be generating with the same modules
            return None
        axis = batch_axis(path, model)
        calls[path].append(kept := output.select(axis, 0).clone())
        if not grad:
            return None
        kept.requires_grad_().retain_grad()
        return kept.unsqueeze(axis)

    with ExitStack() as stack:
        if grad:  # or a backward pass would leave a gradient of its own size on every weight
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(frozen(model.parameters()))
            stack.enter_context(model.without_checkpointing())
        stack.enter_context(torch.set_grad_enabled(grad))
        for path in paths:
            stack.enter_context(hook_output(model, path, partial(keep, path)))
        batch = torch.tensor([prompt.ids], device=model.device)
        hidden = model.hidden_states(batch, model.embed(batch, [prompt.embedded()]))
        final = model.logits(hidden)[0] if logits or any(path.startswith("lm_head") for path in paths) else None
        outputs = {path: _joined(calls[path]) for path in paths if calls[path]}
    return outputs | {"logits": final} if logits and final is not None else outputs


def _check_length(model: Decoder, prompt: Prompt) -> None:
    if not prompt.ids:
        raise InvalidArgument("the prompt is empty")
    if len(prompt) > (limit := model.config.context_length):
        raise PromptTooLong(f"the prompt has {len(prompt)} tokens, but the context holds {limit}")


def _joined(calls: list[Tensor]) -> Tensor:
    """A module that ran several times gets an axis for its calls. The model never saw that tensor, only its parts."""
    if len(calls) == 1:
        return calls[0]
    joined = torch.stack(calls).detach()

    def pass_on(index: int, gradient: Tensor) -> None:
        joined.grad = torch.zeros_like(joined) if joined.grad is None else joined.grad
        joined.grad[index] += gradient

    for index, part in enumerate(calls):
        if part.requires_grad:
            part.register_hook(partial(pass_on, index))
    return joined
