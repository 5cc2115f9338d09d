"""What all architectures share: ids or embeddings in, a stack of layers, and hidden states out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .. import kernels
from ..errors import InvalidArgument
from ..kernels.memory import require_intact
from .arguments import check_inputs, refuse_closed, refuse_unknown, visible_under
from .attend import Attend
from .attention import Angles, LayerTokens
from .base import Block, is_observed
from .blocks import RMSNorm
from .config import Config
from .dense_attend import DenseAttend, MaskedAttend, positions_under
from .rearranging import config_for
from .reconfigure import apply_config
from .running import RunningTokens, running
from .transforms import has_values, recomputed
from .weights import Embedding

_KEPT_PRODUCT_BYTES = 640 << 20  # under gradient checkpointing; most of E2B's for 256 tokens


class Backbone(Block):
    """A `Decoder` puts a head for logits on it, and an `Encoder` one for vectors."""

    dense_attend: Callable[..., DenseAttend] = DenseAttend  # the class for a call without a cache

    def __init__(self, config: Config, make_layer: Callable[[Any, int], nn.Module], embedding_scale: float) -> None:
        super().__init__()
        self._config = config
        self.gradient_checkpointing = False
        self.active_edits = 0  # open `lm.edit` blocks
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, embedding_scale)
        self.layers = nn.ModuleList(make_layer(config, layer) for layer in range(config.layers))
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        self._configured_layers = list(self.layers)  # those that the config describes
        self._layer_problem = ""  # why the present ones make no model, if they do not
        # Not buffers, which `.to(torch.bfloat16)` would round.
        self.frequencies = {kind: spec.frequencies() for kind, spec in config.attention_kinds.items()}

    @property
    def config(self) -> Config:
        """It follows the layers, when some are inserted, deleted, reordered or repeated."""
        if not torch.compiler.is_compiling() and list(self.layers) != self._configured_layers:
            self.follow_layers()
        return self._config

    @config.setter
    def config(self, config: Config) -> None:
        apply_config(self, self.config, config)
        self._take_config(config)

    def follow_layers(self) -> None:
        """Layers that make no model are refused only at the next use, because another change may still mend them."""
        layers = list(self.layers)
        try:
            self._take_config(config_for(layers, self._config))
        except InvalidArgument as error:
            self._layer_problem = f"the model's layers no longer fit together: {error}"
        self._configured_layers = layers

    def require_fitting_layers(self) -> None:
        config = self.config
        if self._layer_problem:
            raise InvalidArgument(self._layer_problem)
        if len(self.layers) != config.layers:
            raise InvalidArgument(f"the model has {len(self.layers)} layers, but its config has {config.layers}")

    def _take_config(self, config: Config) -> None:
        old_kinds = self._config.attention_kinds
        for kind, spec in config.attention_kinds.items():
            if kind not in old_kinds or spec.rope != old_kinds[kind].rope:
                self.frequencies[kind] = spec.frequencies().to(self.device)
        self._config = config
        self._layer_problem = ""

    def __repr__(self) -> str:
        """Layers differ in their weight types, so torch's own would spell out nearly every one."""
        lines = [f"{type(self).__name__}("]
        for name, child in self.named_children():
            if isinstance(child, nn.ModuleList) and child:
                lines.append(f"  ({name}): {len(child)} x {type(child[0]).__name__}")
            else:
                lines.append(f"  ({name}): {' '.join(repr(child).split())}")
        return "\n".join([*lines, ")"])

    @property
    def device(self) -> torch.device:
        return self._first_weight().device

    def forward(
        self,
        ids: Tensor | None = None,
        *unknown_by_position: object,
        attention_mask: Tensor | None = None,
        embeddings: Tensor | None = None,
        positions: Tensor | None = None,
        keep: Tensor | None = None,
        attend: Attend | None = None,
        table_rows: Tensor | None = None,
        **unknown_by_name: object,
    ) -> Tensor:
        """Returns float32 logits [batch, tokens, vocab]. An encoder returns vectors [batch, tokens, vector size].

        ids: [batch, tokens].
        attention_mask: [batch, tokens], with 0 for padding, which no token sees and which takes no position.
            Or [batch, heads, queries, keys], in place of the causal mask; its first two axes may be 1.
        embeddings: [batch, tokens, hidden], in place of `embed_tokens(ids)`.
        positions: [tokens] or [batch, tokens]; by default 0, 1, 2, ... One below its predecessor starts a document.
        keep: ascending indices of the tokens that need logits. The others stop after the last layer that owns KV.
        attend: attention over a cache, whose owner has checked the input; by default dense, over this call's tokens.
        table_rows: `host_rows(ids)`, already on the model's device, so that the call need not wait for the host.
        """
        refuse_unknown(unknown_by_position, unknown_by_name)
        return self.output(self.hidden_states(ids, embeddings, positions, keep, attend, table_rows, attention_mask))

    @property
    def has_plain_forward(self) -> bool:
        """Whether calling it is only `hidden_states` and then `output`, so that those may be called apart."""
        return type(self).forward is Backbone.forward and not is_observed(self)

    def output(self, hidden: Tensor) -> Tensor:
        """What `forward` returns for these hidden states."""
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        raise self._lacks_head()

    def loss(self, *args: Any, **options: Any) -> Tensor:
        raise self._lacks_head()

    def _lacks_head(self) -> InvalidArgument:
        return InvalidArgument(f"this model cannot predict tokens. It {self.config.purpose.value}")

    def hidden_states(
        self,
        ids: Tensor | None = None,
        embeddings: Tensor | None = None,
        positions: Tensor | None = None,
        keep: Tensor | None = None,
        attend: Attend | None = None,
        table_rows: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """`forward` up to the final norm: [batch, kept tokens, hidden]"""
        if attend is None:
            if table_rows is not None:
                raise InvalidArgument("table_rows goes only with attend; without a cache, the model looks them up")
            ids, embeddings, dense = self.checked_inputs(ids, embeddings, positions, keep, attention_mask)
            attend = dense
            positions = dense.positions
            keep = dense.keep
        elif attention_mask is not None:
            raise InvalidArgument("attention_mask cannot go with attend, which decides what each token sees")
        elif not callable(attend):
            raise InvalidArgument(f"attend must be a function of (layer, q, k, v), not {type(attend).__name__}")
        positions = _every_position(positions, embeddings if ids is None else ids)
        if self.active_edits:
            is_padding = attend.documents < 0 if isinstance(attend, DenseAttend) else positions < 0
            running.tokens = RunningTokens(positions.masked_fill(is_padding, -1), keep)
        x = self.embed_tokens(ids) if embeddings is None else kernels.dequantize(embeddings, None)
        if self._first_weight().dtype == torch.float64:  # a packed table knows nothing of `.double()`
            x = x.double()
        # An edit finds a token by its index, so under one, no token may stop early.
        by_layer = self._layer_tokens(positions, None if self.active_edits else keep, attend)
        hidden = self.norm(self.transform(x, ids, by_layer, table_rows))
        # The layer that drops the other tokens may also have been skipped by a patch.
        if keep is not None and hidden.shape[1] != len(keep):
            hidden = hidden.index_select(1, keep)
        if has_values(hidden):
            require_intact(chain(self.parameters(), self.buffers()))
        return hidden

    def embed(
        self, ids: Tensor, given: Sequence[Mapping[int, Tensor]], positions: Tensor | None = None
    ) -> Tensor | None:
        """`embeddings` for ids [batch, tokens], where each row of the batch has some [hidden] given, by their place.

        None if none is given, since `forward` then needs only the ids. positions: as for `forward`.
        """
        places = [(row, place) for row, each in enumerate(given) for place in each]
        if not places:
            return None
        if self.active_edits:
            running.tokens = RunningTokens(_every_position(positions, ids))
        own = self.embed_tokens(ids)
        rows = torch.stack([given[row][place] for row, place in places]).to(own)
        return own.index_put(tuple(torch.tensor(places, device=ids.device).T), rows)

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
        if not self.gradient_checkpointing:
            return layer(*args)
        budget = _KEPT_PRODUCT_BYTES // len(self.layers) if self.training else None
        return recomputed(layer, *args, budget=budget)

    @contextmanager
    def without_checkpointing(self) -> Iterator[None]:
        """For hooks that are gone by the backward pass, when a layer would run again without them."""
        earlier = self.gradient_checkpointing
        self.gradient_checkpointing = False
        try:
            yield
        finally:
            self.gradient_checkpointing = earlier or self.gradient_checkpointing

    def _first_weight(self) -> Tensor:
        weight = next(chain(self.norm.parameters(), self.layers.parameters()), None)
        return refuse_closed() if weight is None else weight

    def checked_inputs(
        self,
        ids: Tensor | None,
        embeddings: Tensor | None,
        positions: Tensor | None,
        keep: Tensor | None,
        mask: Tensor | None,
    ) -> tuple[Tensor | None, Tensor | None, DenseAttend]:
        """A user's input on the model's device, and the attention over it."""
        check_inputs(self.config, ids, embeddings, positions, keep, mask)
        given = (ids, embeddings, positions, keep, mask)
        ids, embeddings, positions, keep, mask = (x if x is None else x.to(self.device) for x in given)
        inputs = embeddings if ids is None else ids
        assert inputs is not None
        batch, tokens = inputs.shape[:2]
        if positions is not None and positions.is_floating_point():
            positions = positions.float()
        if mask is not None and mask.ndim == 4:
            if self.dense_attend is not DenseAttend:
                raise InvalidArgument("a 4-D attention_mask cannot go with a recurrent state or an encoder's source")
            return (
                ids,
                embeddings,
                MaskedAttend(self.config, _every_position(positions, inputs), keep, visible_under(mask)),
            )
        if mask is not None:
            mask = mask.bool()
            positions = positions_under(mask, positions)
        elif positions is None:
            positions = torch.arange(tokens, device=self.device)
        allows_ties = embeddings is not None
        attend = self.dense_attend(self.config, positions.expand(batch, tokens), keep, allows_ties, mask, ids)
        return ids, embeddings, attend

    def _layer_tokens(self, positions: Tensor, keep: Tensor | None, attend: Attend) -> list[LayerTokens]:
        """Tokens that need no logits stop in the last layer that owns keys and values."""
        self.require_fitting_layers()
        all_angles = self._angles(positions)
        kept_positions = positions
        kept_angles = all_angles
        if keep is not None:
            kept_positions = positions[:, keep]
            kept_angles = self._angles(kept_positions)

        last_owner = self.config.owning_layers - 1
        by_layer = []
        for layer, layer_spec in enumerate(self.config.layer_specs):
            spec = layer_spec.attention
            all_are_queries = layer < last_owner
            cos, sin = (all_angles if all_are_queries else kept_angles)[spec.kind]
            if spec.temperature:  # rotating a query is linear, so the rotation can scale it too
                factors = spec.temperature.factors(positions if all_are_queries else kept_positions)
                cos, sin = cos * factors, sin * factors
            own_keep = keep if layer == last_owner else None
            by_layer.append(LayerTokens(attend, layer, spec, all_angles[spec.kind], (cos, sin), own_keep, positions))
        return by_layer

    def _angles(self, positions: Tensor) -> dict[str, Angles]:
        radians = {kind: positions.unsqueeze(-1) * f.to(positions.device) for kind, f in self.frequencies.items()}
        return {kind: (r.cos(), r.sin()) for kind, r in radians.items()}


def _every_position(positions: Tensor | None, inputs: Tensor | None) -> Tensor:
    """[batch, tokens], for inputs [batch, tokens, ...]"""
    assert inputs is not None
    if positions is None:
        positions = torch.arange(inputs.shape[1], device=inputs.device)
    return positions.expand(inputs.shape[:2])
