"""Checks what a user passes to a model. With a cache, the engine has checked its own input instead."""

from collections.abc import Collection
from typing import NoReturn

import torch
from torch import Tensor

from ..errors import InvalidArgument
from .config import Config
from .loss import IGNORED
from .transforms import has_values

_INDEX_TYPES = (torch.int32, torch.int64)
_HIDING_SCORE = -9_000  # in a mask that is added to the scores. Programs use -1e4, a type's least number, or -inf
_ARGUMENTS = "ids, and by name attention_mask, embeddings, positions and keep"


def refuse_closed(*_: object) -> NoReturn:
    raise InvalidArgument("the model was closed. Load it again with gemma3n.load")


def refuse_unknown(positional: Collection[object], named: Collection[str]) -> None:
    if named:
        raise InvalidArgument(f"the model has no argument {next(iter(named))!r}; it takes {_ARGUMENTS}")
    if positional:
        raise InvalidArgument(f"the model was given {1 + len(positional)} arguments by position; it takes {_ARGUMENTS}")


def check_inputs(
    config: Config, ids: object, embeddings: object, positions: object, keep: object, mask: object = None
) -> None:
    shapes = [] if embeddings is None else [_embeddings_shape(embeddings, config.hidden_size)]
    if ids is not None or embeddings is None:
        shapes.append(_ids_shape(ids, config.vocab_size))
    if shapes[0] != shapes[-1]:
        raise InvalidArgument(f"ids are {shapes[-1]} but embeddings are {[*shapes[0], config.hidden_size]}")
    batch, tokens = shapes[0]
    if not batch or not tokens:
        raise InvalidArgument(f"the input is empty: [batch, tokens] is {shapes[0]}")
    if isinstance(mask, Tensor) and mask.ndim == 4:
        _check_full_mask(mask, batch, config.heads, tokens)
        mask = None  # it marks no padding
    elif mask is not None:
        check_mask(mask, batch, tokens)
    if positions is not None:
        _check_positions(positions, batch, tokens, mask if isinstance(mask, Tensor) else None)
    if keep is not None:
        _check_keep(keep, tokens)


def check_mask(mask: object, batch: int, tokens: int) -> None:
    if not isinstance(mask, Tensor) or mask.shape != (batch, tokens):
        raise InvalidArgument(f"attention_mask must be a tensor of shape [{batch}, {tokens}], not {_described(mask)}")
    if has_values(mask):
        wrong = mask[(mask != 0) & (mask != 1)]
        if len(wrong):
            raise InvalidArgument(f"attention_mask must hold 1 for a token and 0 for padding, not {wrong[0].item()}")


def visible_under(mask: Tensor) -> Tensor:
    """A checked 4-D mask as booleans."""
    return mask == 0 if mask.is_floating_point() else mask.bool()


def _check_full_mask(mask: Tensor, batch: int, heads: int, tokens: int) -> None:
    if mask.shape[0] not in (1, batch) or mask.shape[1] not in (1, heads) or mask.shape[2:] != (tokens, tokens):
        raise InvalidArgument(
            f"attention_mask must be [{batch} or 1, {heads} or 1, {tokens}, {tokens}] if 4-D, not {list(mask.shape)}"
        )
    if not has_values(mask):
        return
    is_hidden = mask <= _HIDING_SCORE if mask.is_floating_point() else mask == 0
    is_visible = mask == 0 if mask.is_floating_point() else mask == 1
    wrong = mask[~(is_hidden | is_visible)]
    if len(wrong):
        raise InvalidArgument(
            "attention_mask must mark a visible key with True, or in floats with 0 and a hidden one with -inf, "
            f"not with {wrong[0].item()}. To add other numbers, edit self_attn.scores"
        )


def check_labels(labels: object, batch: int, tokens: int, vocab: int) -> None:
    if not isinstance(labels, Tensor) or labels.shape != (batch, tokens) or labels.dtype not in _INDEX_TYPES:
        raise InvalidArgument(f"labels must be an integer tensor [{batch}, {tokens}], not {_described(labels)}")
    if has_values(labels):
        wrong = labels[((labels < 0) & (labels != IGNORED)) | (labels >= vocab)]
        if len(wrong):
            raise InvalidArgument(f"labels must be {IGNORED} or from 0 to {vocab - 1}, not {int(wrong[0])}")


def _ids_shape(ids: object, vocab: int) -> list[int]:
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.dtype not in _INDEX_TYPES:
        raise InvalidArgument(f"ids must be an integer tensor of shape [batch, tokens], not {_described(ids)}")
    if has_values(ids):
        outside = ids[(ids < 0) | (ids >= vocab)]
        if len(outside):
            raise InvalidArgument(f"token id {int(outside[0])} is outside the vocabulary, 0 to {vocab - 1}")
    return list(ids.shape)


def _embeddings_shape(x: object, hidden: int) -> list[int]:
    if not isinstance(x, Tensor) or x.ndim != 3 or x.shape[2] != hidden or not x.is_floating_point():
        raise InvalidArgument(f"embeddings must be a float tensor [batch, tokens, {hidden}], not {_described(x)}")
    if has_values(x) and not x.isfinite().all():
        raise InvalidArgument("the embeddings contain NaN or infinity")
    return list(x.shape[:2])


def _check_positions(positions: object, batch: int, tokens: int, mask: Tensor | None) -> None:
    if (
        not isinstance(positions, Tensor)
        or positions.shape not in ((tokens,), (1, tokens), (batch, tokens))
        or not (positions.dtype in _INDEX_TYPES or positions.is_floating_point())
    ):
        raise InvalidArgument(
            f"positions must be a tensor of numbers, [{tokens}] or [{batch}, {tokens}], not {_described(positions)}"
        )
    counted = positions if mask is None else positions * mask.to(positions.device)  # padding often has -1
    if has_values(counted):
        wrong = counted[(counted < 0) | ~counted.isfinite()]
        if len(wrong):
            raise InvalidArgument(f"positions must be finite and count from 0, unlike {wrong[0].item()}")


def _check_keep(keep: object, tokens: int) -> None:
    if not isinstance(keep, Tensor) or keep.ndim != 1 or keep.dtype not in _INDEX_TYPES:
        raise InvalidArgument(f"keep must be a flat integer tensor, not {_described(keep)}")
    if has_values(keep) and ((keep < 0).any() or (keep >= tokens).any() or (keep.diff() <= 0).any()):
        raise InvalidArgument(f"keep must hold ascending indices from 0 to {tokens - 1}, not {keep.tolist()!s:.80}")


def _described(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
