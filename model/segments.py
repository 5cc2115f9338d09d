"""How a model's input divides into segments. The tokens of a segment see each other, so they must share a pass."""

from dataclasses import dataclass

import numpy as np

from ..errors import InvalidBatch, PromptTooLong

LONGEST_IMAGE = 4096  # tokens


@dataclass(frozen=True)
class Segments:
    """Those of a causal model: each token is a segment of its own."""

    is_causal = True

    def ends(self, ids: np.ndarray, is_start: bool = True) -> np.ndarray:
        """For each of a sequence's next tokens, the index of the last token in its segment.

        is_start: whether the sequence has no earlier tokens.
        """
        is_last = np.append(~self._joins_next(ids, is_start), True)
        ends = np.flatnonzero(is_last)
        return ends[ends.searchsorted(np.arange(len(ids)))]

    def around(self, ids: np.ndarray, cut: int) -> range:
        """The segment that a cut before that token would split, or else an empty range at the cut."""
        ends = self.ends(ids)
        if not 0 < cut < len(ids) or ends[cut - 1] < cut:
            return range(cut, cut)
        last = int(ends[cut])
        return range(int(ends.searchsorted(last)), last + 1)

    def source_length(self, ids: np.ndarray, is_start: bool = True) -> int:
        """How many of the first tokens an encoder reads, in a pass of their own."""
        return 0

    def stands_alone(self, token: int) -> bool:
        """Whether a generated token with this id is sure to be a segment of its own."""
        return True

    def check(self, ids: np.ndarray) -> None:
        """Refuses a prompt with a segment that is too long for a pass."""

    def _joins_next(self, ids: np.ndarray, is_start: bool) -> np.ndarray:
        """bool [tokens - 1]: whether each token is in one segment with the next."""
        return np.zeros(len(ids) - 1, bool)


@dataclass(frozen=True)
class ImageSegments(Segments):
    """A run of one id is an image."""

    is_causal = False
    image_id: int

    def stands_alone(self, token: int) -> bool:
        return token != self.image_id

    def check(self, ids: np.ndarray) -> None:
        longest = np.bincount(self.ends(ids)).max()
        if longest > LONGEST_IMAGE:
            raise PromptTooLong(f"an image has {longest} tokens, and the most is {LONGEST_IMAGE}")

    def _joins_next(self, ids: np.ndarray, is_start: bool) -> np.ndarray:
        is_image = ids == self.image_id
        return is_image[:-1] & is_image[1:]


@dataclass(frozen=True)
class SourceSegments(Segments):
    """A sequence begins with a source for an encoder, which ends with one id. The rest is causal."""

    is_causal = False
    end_id: int

    def source_length(self, ids: np.ndarray, is_start: bool = True) -> int:
        if not is_start:
            return 0
        ends = np.flatnonzero(ids == self.end_id)
        if not len(ends):
            raise InvalidBatch(
                f"a sequence of this model begins with its whole source, which ends with the id {self.end_id}"
            )
        return int(ends[0]) + 1

    def _joins_next(self, ids: np.ndarray, is_start: bool) -> np.ndarray:
        return np.arange(1, len(ids)) < self.source_length(ids, is_start)


@dataclass(frozen=True)
class WholeText(Segments):
    """An encoder's: all tokens see each other."""

    is_causal = False

    def _joins_next(self, ids: np.ndarray, is_start: bool) -> np.ndarray:
        return np.ones(len(ids) - 1, bool)
