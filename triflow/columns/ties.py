"""Spread tied values over the step that they were rounded to, so that no density spikes on them.

Calibration and training pass the rows of a flow through a ``TieSpreader``. A column whose values
have probabilities, as a table's rounded numbers do, models its ties and is left alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from triflow.columns.protocol import ColumnType
from triflow.supports import Periodic, Support

# A column is tied if less than this share of its values are distinct, or one comes this often.
# Fewer repeats arise by chance in float32, and are too few for a layer to spike on.
_DISTINCT_SHARE, _MANY_REPEATS = 0.9, 5
_ROUNDING = 1e-6  # A relative difference below this may be a rounding error.
# A gap is negligible if it is under a hundredth of the widest of the 8 gaps on each side of it.
_NEGLIGIBLE_GAP, _NEARBY_GAPS = 1e-2, 8
_GOLDEN_RATIO = 0.6180339887498949


class _Cells(NamedTuple):
    """A tied column's ascending distinct values, and the width of the cell around each."""

    values: Tensor
    widths: Tensor
    support: Support


class TieSpreader:
    """Moves each value of a tied column uniformly within its cell.

    A cell is as wide as the median gap between the column's distinct values, or as the gap to the
    nearest one if that is less. Values that differ by a rounding error share a cell.

    Args:
        x: The rows ``(n, d)`` from which the cells are found. A NaN is left out.
        types: The type of each column.

    Attributes:
        cells: The cells of each tied column, by its index.

    Examples:
        >>> from triflow.columns.types import Continuous
        >>> x = torch.arange(3.0).repeat(10)[:, None]
        >>> spread = TieSpreader(x, [Continuous()])(x, torch.Generator())
        >>> len(spread.unique()), bool((spread.round() == x).all())
        (30, True)
    """

    def __init__(self, x: Tensor, types: Sequence[ColumnType]) -> None:
        self.cells: dict[int, _Cells] = {}
        for column, column_type in enumerate(types):
            if not column_type.has_density:
                continue
            known = x[~x[:, column].isnan(), column]
            values, counts = known.double().unique(return_counts=True)
            if len(values) < 2:
                continue
            if len(values) < _DISTINCT_SHARE * len(known) or counts.max() >= _MANY_REPEATS:
                self.cells[column] = _cells_around(values, column_type.support)

    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Return a float64 copy of the rows ``(n, d)``, with fresh noise on the tied columns."""
        x = x.to(torch.float64, copy=True)
        for column, cells in self.cells.items():
            values = x[:, column].contiguous()
            cell = torch.searchsorted(cells.values[:-1], values)
            noise = torch.rand(len(x), dtype=x.dtype, generator=generator) - 0.5
            x[:, column] = folded_into(cells.support, values + cells.widths[cell] * noise)
        return x


def even_fractions(count: int) -> np.ndarray:
    """Return a low-discrepancy sequence in (0, 1), which spreads values evenly without noise.

    Examples:
        >>> even_fractions(4).round(2)
        array([0.62, 0.24, 0.85, 0.47])
    """
    return np.arange(1, count + 1) * _GOLDEN_RATIO % 1


def _cells_around(values: Tensor, support: Support) -> _Cells:
    """Find the cells of ascending distinct values."""
    values = _without_twins(values)
    gaps = values.diff()
    median_gap = gaps.median()[None]
    gaps = torch.cat([median_gap, gaps.minimum(median_gap), median_gap])
    return _Cells(values, gaps[:-1].minimum(gaps[1:]), support)


def _without_twins(values: Tensor) -> Tensor:
    """Merge ascending values that differ by a rounding error, as 0.1 + 0.2 and 0.3 do.

    The last of such twins is kept, since their narrow cells would be spikes of density. A fine grid
    far from zero has small relative gaps too, so twins must also have a far wider gap nearby.
    """
    gaps = values.diff()
    widest_nearby = max_pool1d(gaps[None], 2 * _NEARBY_GAPS + 1, 1, _NEARBY_GAPS)[0]
    is_twin = (gaps < _ROUNDING * values[1:].abs()) & (gaps < _NEGLIGIBLE_GAP * widest_nearby)
    return torch.cat([values[:-1][~is_twin], values[-1:]])


def folded_into(support: Support, values: Tensor) -> Tensor:
    """Bring values that have crossed a bound back: around a circle, or else by reflection."""
    low, high = support.low, support.high
    if isinstance(support, Periodic):
        return low + (values - low) % (high - low)
    values = values.maximum(2 * low - values)
    return values.minimum(2 * high - values)
