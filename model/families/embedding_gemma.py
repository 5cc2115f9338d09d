"""EmbeddingGemma 2: Gemma 4's layers, attending both ways, with per-layer inputs that need no table."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from ..attention import LayerTokens
from ..blocks import RMSNorm
from ..gemma4 import Gemma4Config, Gemma4Layer
from ..rearranging import per_layer_indices
from ..specs import AttentionSpec, Purpose
from ..weights import Linear
from .encoder import Encoder


@dataclass(frozen=True, kw_only=True)
class EmbeddingGemmaConfig(Gemma4Config):
    architecture = "gemma-embedding2"
    purpose = Purpose.EMBED

    embedding_size: int = 768
    tied_head: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_sizes("embedding_size", "per_layer_size")

    @property
    def vector_size(self) -> int:
        return self.embedding_size

    def attention_spec(self, layer: int) -> AttentionSpec:
        return replace(super().attention_spec(layer), direction="both ways")


class EmbeddingGemma(Encoder):
    def __init__(self, config: EmbeddingGemmaConfig) -> None:
        hidden = config.hidden_size
        size = config.per_layer_size
        super().__init__(config, Gemma4Layer, embedding_scale=math.sqrt(hidden))
        self.per_layer_model_projection = Linear(hidden, config.layers * size)
        self.per_layer_projection_norm = RMSNorm(size, config.norm_eps)
        self.embedding_projection = Linear(hidden, config.embedding_size)

    def transform(
        self, x: Tensor, ids: Tensor | None, by_layer: list[LayerTokens], table_rows: Tensor | None
    ) -> Tensor:
        projected = self.per_layer_model_projection(x) * self.config.hidden_size**-0.5
        per_layer = self.per_layer_projection_norm(projected.unflatten(-1, (-1, self.config.per_layer_size)))
        for layer, tokens, index in zip(self.layers, by_layer, per_layer_indices(self), strict=True):
            x = self.run_layer(layer, x, tokens, tokens.kept(per_layer[..., index, :]))
        return x

    def vectors(self, hidden: Tensor) -> Tensor:
        return self.embedding_projection(hidden)
