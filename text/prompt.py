"""`Prompt`: token ids, and spans of them whose embeddings come from elsewhere, such as from an image."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
import xxhash
from torch import Tensor

from ..errors import InvalidArgument
from ..errors.checks import check_int, integers


class Span:
    """Embeddings [tokens, hidden] that take the place of a prompt's own, from the token `start` on."""

    def __init__(self, start: int, embeddings: Tensor) -> None:
        self.start = check_int("a span's start", start, 0)
        if not isinstance(embeddings, Tensor) or embeddings.ndim != 2 or not embeddings.numel():
            raise InvalidArgument(f"a span's embeddings are a tensor [tokens, hidden], not {embeddings!r:.60}")
        # Copied, so that a later edit of the caller's tensor cannot make the digest stale.
        self.embeddings = embeddings.detach().to("cpu", torch.float32, copy=True).contiguous()
        if not self.embeddings.isfinite().all():
            raise InvalidArgument("a span's embeddings contain NaN or infinity")
        self.digest = xxhash.xxh3_128_hexdigest(self.embeddings.numpy().data)

    @property
    def stop(self) -> int:
        return self.start + len(self.embeddings)

    def __repr__(self) -> str:
        return f"Span(tokens {self.start} to {self.stop - 1}, {self.digest[:8]})"


class Prompt:
    """Token ids and spans. A token in a span has an id too, which only selects Gemma 3n's per-layer embedding."""

    def __init__(self, ids: Sequence[int] | np.ndarray | Tensor, spans: Iterable[Span] = ()) -> None:
        self.ids: list[int] = integers("ids", ids).tolist()
        given = list(spans) if isinstance(spans, Iterable) else [None]
        if not all(isinstance(span, Span) for span in given):
            raise InvalidArgument(f"spans must be a list of gemma3n.Span, not {spans!r:.60}")
        self.spans: tuple[Span, ...] = tuple(sorted(given, key=lambda span: span.start))
        for first, second in pairwise(self.spans):
            if first.stop > second.start:
                raise InvalidArgument(f"{first} and {second} overlap")
        if self.spans and self.spans[-1].stop > len(self.ids):
            raise InvalidArgument(f"{self.spans[-1]} lies past the end of a prompt of {len(self.ids)} ids")

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        facts = [f"{len(self)} tokens", *map(repr, self.spans)]
        return f"Prompt({', '.join(facts)})"

    def __add__(self, other: "Prompt") -> "Prompt":
        if not isinstance(other, Prompt):
            return NotImplemented
        moved = (Span(len(self) + span.start, span.embeddings) for span in other.spans)
        return Prompt(self.ids + other.ids, [*self.spans, *moved])

    def cut(self, length: int) -> "Prompt":
        """The first `length` tokens, or fewer if that would split a span."""
        for span in self.spans:
            if span.start < length < span.stop:
                length = span.start
        return Prompt(self.ids[:length], [span for span in self.spans if span.stop <= length])

    def embedded(self) -> dict[int, Tensor]:
        """The embedding [hidden] of each token that lies in a span, by its place."""
        return {place: row for span in self.spans for place, row in enumerate(span.embeddings, span.start)}

    def identities(self) -> list[int]:
        """A number for each token, equal only where the model's input is: its id, or in a span a negative hash.

        Saved caches hold these, so the definition must not change.
        """
        numbers = list(self.ids)
        for span in self.spans:
            for place in range(span.start, span.stop):
                described = f"{span.digest} {place - span.start} {self.ids[place]}"
                numbers[place] = -1 - (xxhash.xxh3_64_intdigest(described.encode()) >> 1)
        return numbers
