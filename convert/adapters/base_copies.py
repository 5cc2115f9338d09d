"""The base weights that PEFT saves beside an adapter, such as an adapted embedding table.

PEFT loads them in place of the base's own. Most are unchanged, but a trainer may have trained or resized them.
"""

from collections.abc import Mapping

from ...kernels.ops.products import row_tiles
from ...kernels.unpack import block_size
from ...model import Config
from ..architectures import architecture_of
from ..checkpoint import HEAD, TABLE, Stored

_BFLOAT16_ERROR = 2**-7  # the copy or the base may have been rounded to that type


def changed_copies(copies: Mapping[str, Stored], base: Mapping[str, Stored], config: Config) -> dict[str, Stored]:
    """The copies that differ from the `base` weights by more than rounding or quantizing explains."""
    changed: dict[str, Stored] = {}
    for name, copy in copies.items():
        is_tied = config.tied_head and name in (HEAD, TABLE)
        own = base.get(TABLE if is_tied else name)
        if name in (HEAD, TABLE) and architecture_of(config).is_longer_table(len(copy.data), config):
            copy = copy[: config.vocab_size]
        if own is not None and _equal_up_to_rounding(own, copy):
            continue
        if is_tied:
            changed |= {TABLE: copy, HEAD: copy}
        else:
            changed[name] = copy
    return changed


def _equal_up_to_rounding(own: Stored, copy: Stored) -> bool:
    """Compares row by row, since training new tokens changes only a few rows of a table."""
    if own.shape != copy.shape:
        return False
    if len(own.shape) == 1:
        own, copy = Stored(own.data[None]), Stored(copy.data[None])
    tolerance = _BFLOAT16_ERROR
    if own.packing:
        values, size = block_size(own.packing)
        bits = 8 * size / values
        tolerance += 8 * 2**-bits  # about four times the usual error of a type of so many bits
    for rows in row_tiles(own.data, own.packing):
        ours, theirs = own[rows].dequantize().cpu(), copy[rows].dequantize()
        if not ((ours - theirs).norm(dim=-1) <= tolerance * theirs.norm(dim=-1) + 1e-6).all():
            return False
    return True
