"""Control vectors: deriving one from contrasting prompts, and putting it into a model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..convert import ControlVector
from ..errors import InvalidArgument, NumericalError
from ..errors.checks import check_int
from ..model import Backbone
from ..text import Messages
from ..text.prompt import Prompt
from ..text.reader import PromptLike
from .recording import record

Group = PromptLike | Messages | Sequence[PromptLike | Messages]  # one prompt or conversation, or several


def derive(
    model: Backbone, read: Callable[[Any], Prompt], positive: Group, negative: Group, pooling: str
) -> ControlVector:
    """The difference between the two groups' mean outputs, in every layer but the first, which GGUF cannot hold."""
    if pooling not in ("last", "mean"):
        raise InvalidArgument(f'pooling must be "last" or "mean", not {pooling!r}')
    groups = [list(map(read, _members(group))) for group in (positive, negative)]
    if not all(groups):
        raise InvalidArgument("a control vector needs at least one positive and one negative prompt")
    means = [torch.stack([_pooled(model, prompt, pooling) for prompt in group]).mean(0) for group in groups]
    difference = (means[0] - means[1]).cpu()
    if not difference.isfinite().all():
        raise NumericalError("the model produced NaN or infinity, so its weights may be damaged")
    return ControlVector({layer: difference[layer] for layer in range(1, len(difference))}, model.config.architecture)


def _members(group: Any) -> Sequence[Any]:
    several = isinstance(group, list | tuple) and not (group and isinstance(group[0], Mapping | int))
    return group if several else [group]


def _pooled(model: Backbone, prompt: Prompt, pooling: str) -> Tensor:
    """[layers, hidden]. One direction is added to all of AltUp's streams, so they are averaged."""
    outputs = torch.stack(list(record(model, prompt, ["layers.*"], logits=False).values()))
    # The first token draws attention by its size alone, and would outweigh the rest.
    tokens = outputs[..., -1:, :] if pooling == "last" or len(prompt) == 1 else outputs[..., 1:, :]
    return tokens.flatten(1, -2).mean(1)


def steer(model: Backbone, strengths: Mapping[ControlVector, float], layers: Iterable[int] | None) -> None:
    """Replaces the model's directions with the sum of these."""
    config, total = model.config, dict[int, Tensor]()
    if layers is not None and hasattr(layers, "tolist"):
        layers = layers.tolist()
    if layers is not None and not isinstance(layers, Iterable):
        layers = [layers]
    chosen = range(config.layers) if layers is None else [check_int("a layer", n, 0, config.layers - 1) for n in layers]
    for vector, strength in strengths.items():
        _check(vector, model)
        if not (used := [layer for layer in vector.directions if layer in chosen]):
            raise InvalidArgument(f"{vector!r} has no direction in the layers {list(chosen)}")
        for layer in used if strength else ():
            direction = vector.directions[layer].detach().to(model.device, torch.float32)
            total[layer] = strength * direction + total.get(layer, 0)
    for index, module in enumerate(model.layers):
        module.get_submodule("steer").register_buffer("direction", total.get(index))


def _check(vector: object, model: Backbone) -> None:
    config = model.config
    if not isinstance(vector, ControlVector):
        raise InvalidArgument(f"{vector!r:.80} is not a ControlVector; load_control_vector reads one from a file")
    for layer, direction in vector.directions.items():
        if not 0 <= layer < config.layers or direction.shape != (config.hidden_size,):
            raise InvalidArgument(
                f"the control vector is another model's: it has {list(direction.shape)} for layer {layer}, "
                f"and this model has {config.layers} layers of width {config.hidden_size}"
            )
        if not direction.isfinite().all():
            raise InvalidArgument(f"the control vector holds NaN or infinity for layer {layer}")
