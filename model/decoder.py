"""What all architectures share: ids or embeddings in, a stack of layers, logits out."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .. import kernels
from ..errors import InvalidArgument
from .arguments import check_inputs, refuse_unknown
from .attention import Angles, Attend, DenseAttend, LayerTokens
from .base import Block
from .blocks import RMSNorm
from .config import Config
from .weights import Embedding, Linear


class Decoder(Block):
    active_edits = 0  # open `lm.edit` blocks; meanwhile, a step over a cache holds one sequence's tokens

    def __init__(self, config: Config, make_layer: Callable[[Any, int], nn.Module], embedding_scale: float) -> None:
        super().__init__()
        self.config = config
        self.gradient_checkpointing = False
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, embedding_scale)
        self.layers = nn.ModuleList(make_layer(config, layer) for layer in range(config.layers))
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)
        if config.tied_head:
            self.lm_head.set_weight(self.embed_tokens.weight)
        # Not buffers, which `.to(torch.bfloat16)` would round.
        self.frequencies = {kind: spec.rope.frequencies(spec.key_size) for kind, spec in config.attention_kinds.items()}

    def __repr__(self) -> str:
        """Layers differ in their weight types, so torch's own would spell out nearly every one."""
        lines = [
            f"  ({name}): {len(child)} x {type(child[0]).__name__}"
            if isinstance(child, nn.ModuleList) and child
            else f"  ({name}): {' '.join(repr(child).split())}"
            for name, child in self.named_children()
        ]
        return "\n".join([f"{type(self).__name__}(", *lines, ")"])

    @property
    def device(self) -> torch.device:
        return next(chain(self.norm.parameters(), self.layers.parameters())).device

    def forward(
        self,
        ids: Tensor | None = None,
        *unknown_by_position: object,
        embeddings: Tensor | None = None,
        positions: Tensor | None = None,
        keep: Tensor | None = None,
        attend: Attend | None = None,
        table_rows: Tensor | None = None,
        **unknown_by_name: object,
    ) -> Tensor:
        """Returns float32 logits [batch, tokens, vocab].

        ids: [batch, tokens].
        embeddings: [batch, tokens, hidden], in place of `embed_tokens(ids)`.
        positions: [tokens] or [batch, tokens]; by default 0, 1, 2, ... One below its predecessor starts a document.
        keep: ascending indices of the tokens that need logits. The others stop after the last layer that owns KV.
        attend: attention over a cache, whose owner has checked the input; by default dense, over this call's tokens.
        table_rows: `host_rows(ids)`, already on the model's device, so that the call need not wait for the host.
        """
        refuse_unknown(unknown_by_position, unknown_by_name)
        return self.logits(self.hidden_states(ids, embeddings, positions, keep, attend, table_rows))

    def hidden_states(
        self,
        ids: Tensor | None = None,
        embeddings: Tensor | None = None,
        positions: Tensor | None = None,
        keep: Tensor | None = None,
        attend: Attend | None = None,
        table_rows: Tensor | None = None,
    ) -> Tensor:
        """`forward` up to the final norm: [batch, kept tokens, hidden]"""
        if attend is None:
            if table_rows is not None:
                raise InvalidArgument("table_rows goes only with attend; without a cache, the model looks them up")
            check_inputs(self.config, ids, embeddings, positions, keep)
            given = (ids, embeddings, positions, keep)  # which may be on the host, whichever device was chosen
            ids, embeddings, positions, keep = (x.to(self.device) if isinstance(x, Tensor) else x for x in given)
            if positions is not None and positions.is_floating_point():
                positions = positions.float()
        elif not callable(attend):
            raise InvalidArgument(f"attend must be a function of (layer, q, k, v), not {type(attend).__name__}")
        x = self.embed_tokens(ids) if embeddings is None else kernels.dequantize(embeddings, None)
        if positions is None:
            positions = torch.arange(x.shape[1], device=x.device)
        positions = positions.expand(x.shape[:2])
        attend = attend or DenseAttend(self.config, positions, keep, both_ways=embeddings is not None)
        by_layer = self._layer_tokens(positions, keep, attend)
        return self.norm(self.transform(x, ids, by_layer, table_rows))

    def embed(self, ids: Tensor, given: Sequence[Mapping[int, Tensor]]) -> Tensor | None:
        """`embeddings` for ids [batch, tokens], where each row of the batch has some [hidden] given, by their place.

        None if none is given, since `forward` then needs only the ids.
        """
        if not (places := [(row, place) for row, each in enumerate(given) for place in each]):
            return None
        rows = torch.stack([given[row][place] for row, place in places]).to(ids.device)
        return self.embed_tokens(ids).index_put(tuple(torch.tensor(places, device=ids.device).T), rows)

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., hidden] -> [..., vocab]"""
        logits = self.lm_head(hidden)
        return logits if self.config.logit_cap is None else kernels.tanh(logits, self.config.logit_cap)

    def host_rows(self, ids: Tensor) -> Tensor | None:
        """What ids [...] on the host need from a table that stays there, as it is stored: [..., stored width]"""
        return None

    def transform(
        self, x: Tensor, ids: Tensor | None, by_layer: list[LayerTokens], table_rows: Tensor | None
    ) -> Tensor:
        """[batch, tokens, hidden] -> [batch, kept tokens, hidden]"""
        for layer, tokens in zip(self.layers, by_layer, strict=True):
            x = self.run_layer(layer, x, tokens)
        return x

    def steered_layers(self) -> list[int]:
        return [i for i, layer in enumerate(self.layers) if getattr(layer.steer, "direction", None) is not None]

    def has_streams(self, path: str) -> bool:
        """Whether that module's output has an axis of residual streams before the batch's."""
        return False

    def from_streams(self, streams: Tensor) -> Tensor:
        """A layer's output -> [..., hidden], for the final norm."""
        return streams

    def run_layer(self, layer: nn.Module, *args: Any) -> Tensor:
        if self.gradient_checkpointing and torch.is_grad_enabled():
            from torch.utils.checkpoint import checkpoint

            # The reentrant kind would cut the gradient that flows from sharing layers to their donors.
            return checkpoint(layer, *args, use_reentrant=False)
        return layer(*args)

    def _layer_tokens(self, positions: Tensor, keep: Tensor | None, attend: Attend) -> list[LayerTokens]:
        every = self._angles(positions)
        kept = every if keep is None else self._angles(positions[:, keep])
        last_owner, by_layer = self.config.owning_layers - 1, []
        for layer, spec in enumerate(self.config.layer_specs):
            kind, queries = spec.attention.kind, every if layer < last_owner else kept
            by_layer.append(LayerTokens(attend, every[kind], queries[kind], keep if layer == last_owner else None))
        return by_layer

    def _angles(self, positions: Tensor) -> dict[str, Angles]:
        radians = {kind: positions.unsqueeze(-1) * f.to(positions.device) for kind, f in self.frequencies.items()}
        return {kind: (r.cos(), r.sin()) for kind, r in radians.items()}
