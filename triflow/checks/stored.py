"""Check training data, which may be memory-mapped and are only ever read in pieces.

A numeric array is never copied or converted as a whole, so it may be larger than memory.
"""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from triflow.checks.arrays import Data, as_tensor, check_finite, check_range
from triflow.checks.names import column_labels

# A piece of so many cells is a few megabytes.
_CELLS_AT_ONCE = 2**19


def row_pieces(rows: int, width: int) -> Iterator[slice]:
    """Slices that split ``rows`` rows of ``width`` cells into pieces of a few megabytes."""
    size = max(_CELLS_AT_ONCE // width, 1)
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def as_stored(
    value: Data,
    name: str,
    width: int | None = None,
    rows: int | None = None,
    cure: str | None = None,
) -> np.ndarray:
    """Finite rows ``(rows, width)``, where None allows any size. A flat array is one column."""
    array = _as_numeric(value, name)
    table = array[:, None] if array.ndim == 1 else array
    match table.shape:
        case (n, d) if d and rows in (None, n) and width in (None, d):
            for piece in row_pieces(n, d):
                row_numbers = range(piece.start, piece.stop)
                values = as_tensor(table[piece], name)
                check_finite(values, name, column_labels(value), row_numbers, cure)
            return table
    raise ValueError(f"{name} must have shape ({rows or 'n'}, {width or 'd'}), not {array.shape}")


def as_table(value: Data, name: str, width: int | None = None, rows: int | None = None) -> Tensor:
    """The rows of ``as_stored``, as one tensor on the CPU."""
    return as_tensor(as_stored(value, name, width, rows), name)


def as_weights(value: Data, rows: int) -> Tensor:
    """One finite, non-negative float64 weight for each row, ``(rows,)``. The largest is 1."""
    weights = as_table(value, "weights", width=1, rows=rows)[:, 0].double()
    check_range(weights, "weights", 0, math.inf, "a weight cannot be negative")
    if not weights.any():
        raise ValueError("weights are all zero; give some rows a positive weight")
    return weights / weights.max()


def as_flat_items(
    value: Data, name: str, shape: tuple[int, ...] | None = None
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Flatten signals or images ``(n, *shape)`` to one row each. Also return ``shape``."""
    items = _as_numeric(value, name)
    item_shape = items.shape[1:]
    if not item_shape or shape not in (None, item_shape):
        sizes = ", ".join(map(str, shape or ("height", "width")))
        raise ValueError(f"{name} must have a shape such as (n, {sizes}), not {items.shape}")
    return items.reshape(len(items), math.prod(item_shape)), item_shape


def _as_numeric(value: Data, name: str) -> np.ndarray:
    """A plain numeric array as it is, and anything else converted to floats."""
    if type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "fiub":
        return np.asarray(value)
    return as_tensor(value, name).numpy(force=True)
