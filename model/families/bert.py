"""BERT: learned positions, and a norm after each sum. With a rank head it scores a query and a document together."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from ...errors import InvalidArgument
from ..attention import LayerTokens
from ..base import Block
from ..blocks import LayerNorm, Steer, Tap
from ..config import Config
from ..dense_attend import DenseAttend
from ..specs import AttentionSpec, Purpose
from ..transforms import has_values
from ..weights import Embedding, Linear
from .encoder import Encoder
from .plain import PlainAttention, PlainMLP, follows, require_plain_attention


@dataclass(frozen=True, kw_only=True)
class BertConfig(Config):
    architecture = "bert"

    token_types: int = 2
    ranks: bool = False
    separator_id: int = 102  # in a reranker, the tokens after it are of the second type
    tied_head: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_plain_attention(self)
        self.require_sizes("token_types")

    @property
    def purpose(self) -> Purpose:  # type: ignore[override]
        return Purpose.RANK if self.ranks else Purpose.EMBED

    @property
    def vector_size(self) -> int:
        return 1 if self.ranks else self.hidden_size

    def attention_spec(self, layer: int) -> AttentionSpec:
        return replace(super().attention_spec(layer), direction="both ways", rotated=0)


class BertLayer(Block):
    def __init__(self, config: BertConfig, layer: int) -> None:
        super().__init__()
        self.self_attn = PlainAttention(config, layer, bias=True)
        self.post_attention_layernorm = LayerNorm(config.hidden_size, config.norm_eps)
        self.mlp = PlainMLP(config.hidden_size, config.ffn_widths[layer], nn.GELU(), bias=True)
        self.post_feedforward_layernorm = LayerNorm(config.hidden_size, config.norm_eps)
        self.steer = Steer()

    def forward(self, x: Tensor, tokens: LayerTokens) -> Tensor:
        """[batch, tokens, hidden] -> [batch, kept tokens, hidden]"""
        x = self.post_attention_layernorm(tokens.kept(x) + self.self_attn(x, tokens, x))
        return self.steer(self.post_feedforward_layernorm(x + self.mlp(x)))


class RankHead(Block):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.pooler = Linear(hidden, hidden, bias=True)
        self.classifier = Linear(hidden, 1, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        """[..., hidden] -> [..., 1]. The score of a text is that of its first token."""
        return self.classifier(self.pooler(x).tanh())


class Bert(Encoder):
    config: BertConfig

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, BertLayer, embedding_scale=1.0)
        self.embed_positions = Embedding(config.context_length, config.hidden_size)
        self.embed_types = Embedding(config.token_types, config.hidden_size)
        self.embed_norm = LayerNorm(config.hidden_size, config.norm_eps)
        self.norm = Tap()  # type: ignore[assignment]
        self.rank_head = RankHead(config.hidden_size) if config.ranks else None

    def transform(
        self, x: Tensor, ids: Tensor | None, by_layer: list[LayerTokens], table_rows: Tensor | None
    ) -> Tensor:
        config = self.config
        positions = by_layer[0].positions.long()
        if isinstance(by_layer[0].attend, DenseAttend) and has_values(x):  # with a cache, the engine has checked them
            last = int(positions.max())
            if last >= config.context_length:
                raise InvalidArgument(f"this model has learned {config.context_length} positions, and none for {last}")
        if config.ranks and config.token_types > 1 and ids is not None:
            types = follows(config.separator_id, ids, positions).long()
        else:
            types = positions * 0
        x = self.embed_norm(x + self.embed_types(types) + self.embed_positions(positions))
        return super().transform(x, ids, by_layer, table_rows)

    def vectors(self, hidden: Tensor) -> Tensor:
        return hidden if self.rank_head is None else self.rank_head(hidden)
