"""Training tables, which may be memory-mapped and are only ever read in pieces."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from triflow.checks.arrays import Data, as_tensor, check_range, refuse_cells
from triflow.checks.names import column_labels

_CELLS_AT_ONCE = 2**19


def row_pieces(rows: int, width: int) -> Iterator[slice]:
    """Slices that cover the rows, each of a few megabytes."""
    size = max(_CELLS_AT_ONCE // width, 1)
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def as_stored(
    value: Data, name: str, width: int | None = None, rows: int | None = None
) -> np.ndarray:
    """Finite rows ``(n, width)``; a flat array is one column. A numeric array is not copied."""
    table = _as_numeric(value, name)
    shape = table.shape
    if table.ndim == 1:
        table = table[:, None]
    if (
        table.ndim != 2
        or table.shape[1] == 0
        or width not in (None, table.shape[1])
        or rows not in (None, len(table))
    ):
        raise ValueError(f"{name} must have shape ({rows or 'n'}, {width or 'd'}), not {shape}")
    for piece in row_pieces(*table.shape):
        values, numbers = as_tensor(table[piece], name), torch.arange(piece.start, piece.stop)
        cure = "drop that row or fill the value in"
        refuse_cells(~values.isfinite(), values, name, cure, column_labels(value), numbers)
    return table


def as_table(value: Data, name: str, width: int | None = None, rows: int | None = None) -> Tensor:
    """Like ``as_stored``, as one tensor on the CPU."""
    return as_tensor(as_stored(value, name, width, rows), name)


def as_weights(value: Data, rows: int) -> Tensor:
    """One finite, non-negative float64 weight a row, the largest of them 1."""
    weights = as_table(value, "weights", width=1, rows=rows)[:, 0].double()
    check_range(weights, "weights", 0, math.inf, "a weight cannot be negative")
    if not weights.any():
        raise ValueError("weights are all zero; give some rows a positive weight")
    return weights / weights.max()


def as_flat_items(
    value: Data, name: str, shape: tuple[int, ...] | None = None
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Signals or images with one item a row, and the shape of an item."""
    items = _as_numeric(value, name)
    if items.ndim < 2 or shape not in (None, items.shape[1:]):
        wanted = ", ".join(map(str, shape or ("height", "width")))
        raise ValueError(f"{name} must have a shape such as (n, {wanted}), not {items.shape}")
    return items.reshape(len(items), math.prod(items.shape[1:])), items.shape[1:]


def _as_numeric(value: Data, name: str) -> np.ndarray:
    if type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "fiub":
        return np.asarray(value)
    return as_tensor(value, name).detach().cpu().numpy()
