"""Spread tied values over the step they were rounded to, so that no density spikes on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triflow.columns.types import ColumnType
from triflow.supports import Periodic


class TieSpreader:
    """Moves each value of a tied column uniformly within its cell.

    A column is tied when over a tenth of its values repeat another, or one comes five times. A cell
    is as wide as the median gap between the column's distinct values, or as the gap to the nearest
    one if that is less.
    """

    def __init__(self, x: Tensor, types: Sequence[ColumnType]) -> None:
        self.supports = [own.support for own in types]
        self.cells: dict[int, tuple[Tensor, Tensor]] = {}
        for column, values in enumerate(x.T):
            if types[column].stepped:  # its ties are what it models
                continue
            distinct, counts = values.double().unique(return_counts=True)
            if len(distinct) > 1 and (len(distinct) < 0.9 * len(values) or counts.max() >= 5):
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
