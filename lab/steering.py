"""Control vectors: deriving one from contrasting prompts, and putting it into a model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..convert import ControlVector
from ..errors import InvalidArgument, NumericalError
from ..errors.checks import check_int
from ..model import Backbone
from ..runtime import Runtime
from ..text import Messages
from ..text.prompt import Prompt
from ..text.reader import PromptLike
from .recording import record

Group = PromptLike | Messages | Sequence[PromptLike | Messages]  # one prompt or conversation, or several


def derive(runtime: Runtime, positive: Group, negative: Group, pooling: str, special: bool | None) -> ControlVector:
    """The difference between the two groups' mean outputs, in every layer but the first, which GGUF cannot hold."""
    model = runtime.model
    if pooling not in ("last", "mean"):
        raise InvalidArgument(f'pooling must be "last" or "mean", not {pooling!r}')
    positives = [runtime.reader.read(each, special) for each in _members(positive)]
    negatives = [runtime.reader.read(each, special) for each in _members(negative)]
    if not positives or not negatives:
        raise InvalidArgument("a control vector needs at least one positive and one negative prompt")

    def mean_output(prompts: list[Prompt]) -> Tensor:
        return torch.stack([_pooled(model, prompt, pooling) for prompt in prompts]).mean(0)

    difference = (mean_output(positives) - mean_output(negatives)).cpu()
    if not difference.isfinite().all():
        raise NumericalError("the model produced NaN or infinity, so its weights may be damaged")
    return ControlVector({layer: difference[layer] for layer in range(1, len(difference))}, model.config.architecture)


def _members(group: Any) -> Sequence[Any]:
    if not isinstance(group, list | tuple):
        return [group]
    if group and isinstance(group[0], Mapping | int):  # one conversation, or the ids of one prompt
        return [group]
    return group


def _pooled(model: Backbone, prompt: Prompt, pooling: str) -> Tensor:
    """[layers, hidden]. One direction is added to all of AltUp's streams, so they are averaged."""
    outputs = torch.stack(list(record(model, prompt, ["layers.*"], logits=False).values()))
    # The first token's activations are huge in any prompt, and would outweigh the rest.
    tokens = outputs[..., -1:, :] if pooling == "last" or len(prompt) == 1 else outputs[..., 1:, :]
    return tokens.flatten(1, -2).mean(1)


def steer(model: Backbone, strengths: Mapping[ControlVector, float], layers: Iterable[int] | None) -> None:
    """Replaces the model's directions with the sum of these."""
    chosen = _chosen_layers(layers, model.config.layers)
    total: dict[int, Tensor] = {}
    for vector, strength in strengths.items():
        _check(vector, model)
        used = [layer for layer in vector.directions if layer in chosen]
        if not used:
            raise InvalidArgument(f"{vector!r} has no direction in the layers {chosen}")
        if strength == 0:
            continue
        for layer in used:
            direction = vector.directions[layer].detach().to(model.device, torch.float32)
            total[layer] = strength * direction + total.get(layer, 0)
    for index in total:
        if sum(layer is model.layers[index] for layer in model.layers) > 1:
            raise InvalidArgument(
                f"layer {index} stands at several places, so it cannot have a direction for one. Repeat a copy.deepcopy"
            )
    for index, module in enumerate(model.layers):
        module.get_submodule("steer").register_buffer("direction", total.get(index))


def _chosen_layers(layers: Iterable[int] | None, count: int) -> list[int]:
    if layers is None:
        return list(range(count))
    given = layers.tolist() if hasattr(layers, "tolist") else layers  # an array or a tensor
    if not isinstance(given, Iterable):
        given = [given]
    return [check_int("a layer", layer, 0, count - 1) for layer in given]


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
