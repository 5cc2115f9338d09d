"""A digest of tensors' values, to notice the edits that torch does not count, such as those through `.data`."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
import xxhash
from torch import Tensor

from .mapped import Mapping, mapping_of, span_of
from .pages import PAGE_SIZE

_PIECE_BYTES = 1 << 24  # that one thread, or one launch on a GPU, takes at a time
_ROW_WORDS = 1024  # that a GPU sums into one


def values_digest(tensors: Iterable[Tensor]) -> bytes:
    """It changes whenever one of their values does. It can be compared only for the same tensors, in one process.

    Of a mapped file, only the pages that were edited are read. Other tensors are read in full.
    """
    spans: list[range] = []  # of addresses to hash
    mapped: dict[Mapping, list[range]] = defaultdict(list)
    device_sums = []
    tensors = [tensor for tensor in tensors if tensor.numel() and not tensor.is_meta]
    for tensor in tensors:
        mapping = mapping_of(tensor)
        if not tensor.is_cpu:
            device_sums.append(row_sums(tensor))
        elif mapping:
            mapped[mapping].append(span_of(tensor))
        else:
            spans.append(span_of(tensor))
    for mapping, own_spans in mapped.items():
        spans += _edited_spans(mapping, own_spans)

    digest = xxhash.xxh3_128()
    for piece_digest in _hash_spans(spans):
        digest.update(piece_digest)
    if device_sums:
        device = device_sums[0].device
        digest.update(torch.cat([sums.to(device) for sums in device_sums]).cpu().numpy().data)
    return digest.digest()


def row_sums(tensor: Tensor) -> Tensor:
    """A checksum that a GPU computes where the tensor is: int64 [rows], a weighted sum of each row of 32-bit words."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    sums = []
    for piece in data.split(_PIECE_BYTES):
        missing = -len(piece) % (4 * _ROW_WORDS)
        if missing or piece.storage_offset() % 4:
            piece = torch.cat([piece, piece.new_zeros(missing)])
        words = piece.view(torch.int32).view(-1, _ROW_WORDS)
        sums.append((words * _word_weights(tensor.device)).sum(1))
    return torch.cat(sums)


@cache
def _word_weights(device: torch.device) -> Tensor:
    """int64 [words]. They are distinct, so that moving a value shows, and small enough for no sum to overflow."""
    weights = 1 + np.random.default_rng(0).choice(1 << 21, _ROW_WORDS, replace=False)
    return torch.from_numpy(weights).to(device)


def _edited_spans(mapping: Mapping, spans: list[range]) -> list[range]:
    """The runs of edited pages among those that the spans cover. If the system does not tell, the spans themselves."""
    pages = mapping.written_pages(min(span.start for span in spans), max(span.stop for span in spans))
    if pages is None:
        return spans
    if not len(pages):
        return []
    runs = np.split(pages, 1 + np.flatnonzero(np.diff(pages) != PAGE_SIZE))
    return [range(run[0], min(run[-1] + PAGE_SIZE, mapping.stop)) for run in runs]


def _hash_spans(spans: list[range]) -> list[bytes]:
    pieces = [span[start : start + _PIECE_BYTES] for span in spans for start in range(0, len(span), _PIECE_BYTES)]
    if sum(map(len, pieces)) <= _PIECE_BYTES:
        return list(map(_hash_memory, pieces))
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:  # xxhash releases the GIL
        shares = pool.map(lambda first: b"".join(map(_hash_memory, pieces[first::threads])), range(threads))
        return list(shares)


def _hash_memory(addresses: range) -> bytes:
    return xxhash.xxh3_128_digest((ctypes.c_char * len(addresses)).from_address(addresses.start))
