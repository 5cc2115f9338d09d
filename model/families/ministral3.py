"""Ministral 3's text model. Its modules are Llama's; YaRN and the attention temperature are in its layers' specs."""

import math
from dataclasses import dataclass, replace

from ..config import Config, require
from ..specs import AttentionSpec, Temperature
from .yarn import Yarn


@dataclass(frozen=True, kw_only=True)
class Ministral3Config(Config):
    architecture = "mistral3"

    yarn: Yarn | None = None
    temperature: Temperature | None = None

    def __post_init__(self) -> None:
        temperature = self.temperature
        if temperature:
            is_possible = math.isfinite(temperature.strength) and temperature.interval > 0 and temperature.offset >= 0
            require(is_possible, f"{temperature} is impossible")
        super().__post_init__()

    def attention_spec(self, layer: int) -> AttentionSpec:
        spec = replace(super().attention_spec(layer), temperature=self.temperature)
        if self.yarn is None:
            return spec
        return replace(
            spec, rope=self.yarn.rope(self.rope_base, self.head_dim), scale=spec.scale * self.yarn.rotated_sharpening
        )
