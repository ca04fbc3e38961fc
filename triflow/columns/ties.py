"""Spread tied values over the step they were rounded to, so that no density spikes on them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from triflow.columns.types import ColumnType
from triflow.supports import Periodic

_ROUNDING = 1e-6  # a relative error that arithmetic leaves in float32, or cancellation in float64
_NEGLIGIBLE_GAP, _NEARBY_GAPS = 1e-2, 8  # a share of the widest of so many gaps on each side


class TieSpreader:
    """Moves each value of a tied column uniformly within its cell.

    A column is tied when over a tenth of its values repeat another, or one comes five times. A cell
    is as wide as the median gap between the column's distinct values, or as the gap to the nearest
    one if that is less. Values that differ by a rounding error share a cell.
    """

    def __init__(self, x: Tensor, types: Sequence[ColumnType]) -> None:
        self.supports = [own.support for own in types]
        self.cells: dict[int, tuple[Tensor, Tensor]] = {}
        for column, values in enumerate(x.T):
            if types[column].stepped:  # its ties are what it models
                continue
            distinct, counts = values.double().unique(return_counts=True)
            if len(distinct) > 1 and (len(distinct) < 0.9 * len(values) or counts.max() >= 5):
                distinct = _without_twins(distinct)
                gaps = distinct.diff()
                usual = gaps.median()[None]
                gaps = torch.cat([usual, gaps.minimum(usual), usual])
                self.cells[column] = distinct, gaps[:-1].minimum(gaps[1:])

    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """A float64 copy of the rows ``(n, d)``, with fresh noise."""
        x = x.to(torch.float64, copy=True)
        for column, (distinct, widths) in self.cells.items():
            values, support = x[:, column].contiguous(), self.supports[column]
            cell = torch.searchsorted(distinct, values).clamp(max=len(distinct) - 1)
            noise = torch.rand(len(x), dtype=x.dtype, generator=generator) - 0.5
            values = values + widths[cell] * noise
            if isinstance(support, Periodic):
                values = support.low + (values - support.low) % (support.high - support.low)
            # A cell that crosses a bound is folded back inside.
            values = values.maximum(2 * support.low - values)
            x[:, column] = values.minimum(2 * support.high - values)
        return x


def _without_twins(distinct: Tensor) -> Tensor:
    """Of ascending values that differ only as 0.1 + 0.2 and 0.3 do, keep the last.

    Interpolation and differences make such twins, and a cell between them would be a spike. A fine
    grid far from zero also has small relative gaps, but no far wider ones nearby.
    """
    gaps = distinct.diff()
    widest_nearby = max_pool1d(gaps[None], 2 * _NEARBY_GAPS + 1, 1, _NEARBY_GAPS)[0]
    is_twin = (gaps < _ROUNDING * distinct[1:].abs()) & (gaps < _NEGLIGIBLE_GAP * widest_nearby)
    return torch.cat([distinct[:-1][~is_twin], distinct[-1:]])
