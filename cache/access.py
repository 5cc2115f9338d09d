"""Reading and writing one layer's keys and values."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..errors import InvalidArgument
from ..errors.checks import check_int
from ..kernels.ops.attention import cell_values, encode_cells
from .pool import Pool, to_completion
from .rotation import settle_one
from .rows import Rows
from .store import Store


@dataclass(frozen=True, repr=False)
class KeysAndValues:
    """Copies, on the cache's device. They have the rows that hold a cell in that layer, in order."""

    keys: Tensor  # float32 [rows, kv heads, key size], with RoPE at their present positions
    values: Tensor  # float32 [rows, kv heads, value size]
    positions: Tensor  # int64 [rows]
    head_positions: Tensor  # int64 [rows, kv heads]. They differ from the rows' only after a policy; -1 is no token
    rows: Tensor  # int64 [rows]: their indices among all the rows of the sequence, as `seq_select` counts them

    def __repr__(self) -> str:
        return f"KeysAndValues(keys {list(self.keys.shape)}, values {list(self.values.shape)})"


def read(store: Store, seq: int, layer: int) -> KeysAndValues:
    pool, source = _locate(store, layer)
    places = store.get(seq).with_cell(pool)
    rows = store.get(seq).select(places)
    cells = rows.cells(pool)
    return KeysAndValues(
        keys=cell_values(pool.keys_at(source, cells, rows.positions)),
        values=pool.layers[source].values(pool.index(cells)),
        positions=pool.index(rows.positions),
        head_positions=head_positions(store, rows, pool, source).to(pool.device),
        rows=pool.index(places),
    )


def write(store: Store, seq: int, layer: int, keys: Tensor | None, values: Tensor | None) -> None:
    pool, source = _locate(store, layer)
    stored = pool.layers[source].tensors
    given = {name: each for name, each in (("keys", keys), ("values", values)) if each is not None}
    if not given:
        raise InvalidArgument("write needs keys, values or both")
    present = read(store, seq, layer)
    new = {name: _checked(name, tensor, getattr(present, name), stored["keys"].dtype) for name, tensor in given.items()}
    if "values" in new and "values" not in stored:
        _require_latent_values(new.pop("values"), present.values, new.get("keys", present.keys))

    # A row that stays as it was is not rounded again, and goes on sharing its cell.
    differs = {name: (tensor != getattr(present, name)).flatten(1).any(1).cpu().numpy() for name, tensor in new.items()}
    if not any(each.any() for each in differs.values()):
        return
    places = present.rows.cpu().numpy()
    settle_one(store, seq)
    _unshare(store, seq, pool, places[np.any(list(differs.values()), 0)])

    cells = store.get(seq).cells(pool)[places]
    encoded = {name: encode_cells(new[name][pool.index(differs[name])], stored[name].dtype) for name in new}

    def overwrite() -> None:
        for name, contents in encoded.items():
            changed = cells[differs[name]]
            stored[name][pool.index(changed)] = contents
            if name == "keys":  # later moves start from these
                pool.set_positions(changed, pool.rotated_to[changed])

    to_completion(overwrite)


def _locate(store: Store, layer: int) -> tuple[Pool, int]:
    """The pool and the layer that hold what this layer reads."""
    source = store.sources[check_int("layer", layer, 0, len(store.sources) - 1)]
    pool = store.pool_of[source]
    if pool.spec.memory == "state":
        raise InvalidArgument(f"layer {layer} has a recurrent state, and no keys or values")
    return pool, source


def head_positions(store: Store, rows: Rows, pool: Pool, layer: int) -> Tensor:
    """int64 [rows, kv heads] on the CPU, for a layer that writes to that pool. -1 marks an empty slot."""
    positions = torch.from_numpy(rows.positions)[:, None].repeat(1, pool.spec.kv_heads)
    if store.policy_pools is None or pool is not store.pools[0]:
        return positions
    lag = store.policy_pools.ledger.read(rows).lag[:, list(pool.layers).index(layer)]
    # A user may have moved a row so far down that an earlier token in it lies before position 0.
    return (positions - lag.nan_to_num().long()).clamp_min(0).masked_fill(lag.isnan(), -1)


def _checked(name: str, given: object, present: Tensor, cache_type: torch.dtype) -> Tensor:
    """As float32, on the cache's device."""
    if isinstance(given, np.ndarray) and given.dtype.kind == "f":
        given = torch.from_numpy(given.astype(np.float32))
    if not isinstance(given, Tensor) or not given.is_floating_point():
        raise InvalidArgument(f"{name} must be a floating-point tensor, not {given!r:.60}")
    if given.shape != present.shape:
        raise InvalidArgument(
            f"{name} must have the shape that read gives, {list(present.shape)} for [rows, kv heads, size], "
            f"not {list(given.shape)}"
        )
    tensor = given.detach().float().to(present.device)
    if not cell_values(encode_cells(tensor, cache_type)).isfinite().all():
        raise InvalidArgument(f"the {name} contain NaN or infinity, or a number too large for the cache's type")
    return tensor


def _require_latent_values(values: Tensor, present: Tensor, keys: Tensor) -> None:
    """Values may be passed back unchanged, or changed as the keys are."""
    if not torch.equal(values, present) and not torch.equal(values, keys[..., : values.shape[-1]]):
        raise InvalidArgument("this model caches a latent, whose values are the start of its keys. Write only keys")


def _unshare(store: Store, seq: int, pool: Pool, places: np.ndarray) -> None:
    """Gives these rows cells of their own, with the same contents."""
    rows = store.get(seq).copy()
    cells = rows.cells(pool)
    shared = places[pool.need_copies(cells[places])]
    if not len(shared):
        return
    store.require_free(pool, len(shared))
    with store.changing():
        fresh = pool.allocate(len(shared))
        pool.copy(cells[shared], fresh)
        cells[shared] = fresh
        store.replace({seq: rows})
        pool.release(fresh)
