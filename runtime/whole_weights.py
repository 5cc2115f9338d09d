"""Weights that an adapter holds whole, such as trained norms: choosing them, and swapping them in and out."""

from collections.abc import Mapping

from torch import Tensor, nn

from .. import kernels
from ..convert import Adapter, Stored, check_weights, replaceable, stored_weights
from ..errors import InvalidArgument
from ..model import Backbone, Config
from ..model.paths import select
from ..model.weights import Matrix

_Held = tuple[Tensor, str | None]  # a weight as a module has it, and its packing


def chosen_weights(config: Config, patterns: list[str]) -> list[str]:
    """The names of all weights within the modules that match. As with LoRA's targets, a path's end is enough."""
    names = list(replaceable(config))
    modules = dict.fromkeys(name.rsplit(".", up)[0] for name in names for up in range(name.count("."), 0, -1))
    chosen = tuple(f"{path}." for path in select(patterns, modules, "module that can be trained whole", anywhere=True))
    return [name for name in names if name.startswith(chosen)]


class WholeWeights:
    """Keeps the model's own weights for as long as an adapter's stand in their place."""

    def __init__(self) -> None:
        self._displaced: dict[str, _Held] = {}

    def original(self, model: Backbone, name: str) -> Tensor:
        """The model's own values, as float32."""
        return kernels.dequantize(*(self._displaced.get(name) or _held(model, name)))

    def own_weights(self, model: Backbone) -> dict[str, Stored]:
        """All of them, as the model holds them."""
        displaced = {name: Stored(weight.detach(), packing) for name, (weight, packing) in self._displaced.items()}
        return stored_weights(model) | displaced

    def wanted(self, model: Backbone, scales: Mapping[Adapter, float]) -> dict[str, Tensor]:
        """The whole weights of the adapters in use, by name. As in PEFT, they are not scaled."""
        weights: dict[str, Tensor] = {}
        for adapter, scale in scales.items():
            if not scale:
                continue
            check_weights("the adapter", model.config, adapter.weights)
            shared = sorted(weights.keys() & adapter.weights.keys())
            if shared:
                raise InvalidArgument(f"two of the adapters replace {shared[0]}. Use only one of them")
            weights |= adapter.weights
        for name in weights:
            _held(model, name)
        return weights

    def put(self, model: Backbone, weights: Mapping[str, Tensor]) -> None:
        for name, held in self._displaced.items():
            _set(model, name, *held)
        self._displaced = {name: _held(model, name) for name in weights}
        for name, weight in weights.items():
            _set(model, name, weight, None)


def _held(model: Backbone, name: str) -> _Held:
    owner, _, attribute = name.rpartition(".")
    try:
        module = model.get_submodule(owner)
        packing = getattr(module, "packing", None) if attribute == "weight" else None
        return getattr(module, attribute), packing
    except AttributeError:
        raise InvalidArgument(f"{owner} was replaced by another kind of module, and cannot be adapted") from None


def _set(model: Backbone, name: str, weight: Tensor, packing: str | None) -> None:
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    weight = weight.to(model.device)
    if isinstance(module, Matrix) and attribute == "weight":
        module.set_weight(weight, packing)
    else:
        setattr(module, attribute, weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight.detach()))
