"""What a model is handed in place of a cache. Its layers compute queries, keys and values, and `attend` does the rest.

There are three kinds. Each has a dense implementation here in model/, and a paged one in cache/.
"""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

# From scores [batch, heads, queries, keys], which are -inf for hidden keys, to weights. None stands for their softmax.
WeightsEdit = Callable[[Tensor], Tensor | None]


class Attend(Protocol):
    """For a transformer."""

    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, edit_weights: WeightsEdit | None = None
    ) -> Tensor:
        """Keeps k and v for that layer, and returns attention's output [batch, queries, heads, value size].

        q: [batch, queries, heads, key size], rotated and scaled. With fewer queries than tokens, they are those that
            the model's `keep` names.
        k, v: [batch, tokens, kv heads, size], or None in a layer that reads another's.
        edit_weights: given only while the layer's attention scores or weights are traced or edited.
        """


class Seq2SeqAttend(Attend, Protocol):
    """For an encoder and a decoder. Calling it is cross-attention, whose layer numbers follow the decoder's own."""

    @property
    def documents(self) -> Tensor:
        """[batch, tokens]: tokens with one number belong to one text."""

    @property
    def is_source(self) -> Tensor:
        """bool [batch, tokens]: whether the encoder reads each token."""

    @property
    def has_source(self) -> bool:
        """Whether the encoder has to run. Over a cache, a step has only sources or only targets."""

    @property
    def has_target(self) -> bool:
        """Whether the decoder has to run."""

    def write(self, layer: int, k: Tensor, v: Tensor) -> None:
        """In a step without targets: keeps a source's keys and values [batch, tokens, kv heads, size]."""

    def with_earlier(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Keeps the targets' k and v. Returns them with those of earlier steps: [batch, keys, kv heads, size]."""

    def target_layout(self) -> tuple[Tensor, Tensor]:
        """Which of those keys each token sees, as bool [batch, tokens, keys], and their positions [batch, keys]."""


class RecurrentAttend(Protocol):
    """For layers that carry a state from each token to the next."""

    @property
    def documents(self) -> Tensor:
        """[batch, tokens]: tokens with one number belong to one sequence. The states are in the order of these."""

    def read_state(self, layer: int) -> Tensor | None:
        """[sequences, size], from before this call. None stands for zeros."""

    def write_state(self, layer: int, state: Tensor) -> None:
        """[sequences, size], after this call."""
