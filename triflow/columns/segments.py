"""The margin of a mixed column: a map of its values to a line on which they are about normal.

A value with a probability of its own gets a cell of that line. So a point mass, or a heap at a
round value, is a wide cell, and a smooth law on the line gives it its share. Where values were
rounded to several grids, the points of the coarser ones have wider cells too.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

# The width that stands for a point. The mean density over so narrow a cell is the density.
POINT = 1e-10


class Cells(NamedTuple):
    """Values on the line. Adding ``log_size`` to a mean log density there gives their log_prob."""

    lower: Tensor
    upper: Tensor
    width: Tensor
    log_size: Tensor
    level: Tensor


class Segments:
    """Ascending segments, each of which is mapped linearly.

    Args:
        first: Each segment's first value.
        last: Its last.
        cells: How many equally spaced values it has; 0 if it has all between.
        edges: The ends of the segments on the line.
        tails: The share of the values in the estimated lower and upper tail; 0 if there is none.
        clusters: The share in a small cluster at the lower and at the upper end.
        grids: Ascending steps that are coarser than the segments', each a multiple of the last.
        bonuses: ``(grids, segments)``: the width that a value's cell gains for lying on each of
            those grids, in widths of a cell that lies on none.
        origin: A value that lies on all of them.
    """

    def __init__(
        self,
        first: Any,
        last: Any,
        cells: Any,
        edges: Any,
        tails: Any = (0, 0),
        clusters: Any = (0, 0),
        grids: Any = (),
        bonuses: Any = (),
        origin: float = 0.0,
    ) -> None:
        self.first, self.last, self.cells, self.edges, self.tails, self.clusters = (
            np.array(values, dtype=float) for values in (first, last, cells, edges, tails, clusters)
        )
        lengths, self.discrete = self.last - self.first, self.cells > 0
        # A continuous segment is like one cell, in which a value's place is a fraction.
        self.steps = np.where(self.discrete, lengths / np.maximum(self.cells - 1, 1), lengths)
        self.steps[self.steps == 0] = 1
        self.grids, self.origin = np.array(grids, dtype=float), float(origin)
        self.bonuses = np.reshape(bonuses, (len(self.grids), len(self.first))) * (self.cells > 1)
        steps = self.grids[:, None]
        points = (self.last - origin) // steps - np.ceil((self.first - origin) / steps) + 1
        plain_cells = np.maximum(self.cells, 1) + (self.bonuses * points).sum(0)
        self.widths = np.diff(self.edges) / plain_cells
        log_sizes = np.log(self.widths) - np.where(self.discrete, 0, np.log(self.steps))
        medians = ndtri((ndtr(self.edges[:-1]) + ndtr(self.edges[1:])) / 2)
        own = self.first, self.last, self.cells, self.steps, self.edges[:-1], self.widths
        self.table = torch.from_numpy(np.stack([*own, log_sizes, medians, *self.bonuses]))
        self._moved = self.table

    def encode(self, x: Tensor) -> Cells:
        """``log_size`` is -inf for a value outside the support."""
        table = self._table_on(x.device)
        segment = _segment_of(table, x)
        first, last, cells, step, edge, width, log_size, median, *bonuses = _rows_at(table, segment)
        inside, discrete = x.clamp(first, last), cells > 0
        place = (inside - first) / step
        possible = (x >= first) & (x <= last) & (~discrete | (place == place.round()))
        lower = edge + (place + self._bonus_between(first, inside, bonuses)) * width
        if bonuses:
            size = 1 + self._bonus_between(inside, inside + step, bonuses)
            width, log_size = width * size, log_size + size.log()
        width = width * discrete
        level = median.where(cells == 1, lower + width / 2)
        return Cells(
            lower,
            lower + width,
            width.where(discrete, POINT),
            log_size.where(possible, -torch.inf),
            level,
        )

    def decode(self, z: Tensor) -> Tensor:
        """The generalised inverse."""
        table = self._table_on(z.device)
        segment = torch.searchsorted(table[4, 1:], z.contiguous(), right=True)
        first, last, cells, step, edge, width, _, _, *bonuses = _rows_at(table, segment)
        place = (z - edge) / width
        if bonuses:
            return self._value_at(place, first, step, bonuses).clamp(first, last)
        return (first + place.floor().where(cells > 0, place) * step).clamp(first, last)

    def rounded(self, x: Tensor) -> Tensor:
        """Each value on the coarsest of the grids that half of the mass near it lies on, if any."""
        masses = np.vstack([1 / self.steps, self.bonuses / self.grids[:, None]])
        held = masses[::-1].cumsum(0)[::-1] >= masses.sum(0) / 2
        steps = torch.from_numpy(np.r_[0, self.grids][held.sum(0) - 1]).to(x.device)
        step = steps[_segment_of(self._table_on(x.device), x)]
        return (((x - self.origin) / step).round() * step + self.origin).where(step > 0, x)

    def spikes(self, shares: np.ndarray) -> np.ndarray:
        """Which segments are one value with a share of three times that of each neighbour."""
        each = np.pad(shares / np.maximum(self.cells, 1) * self.discrete, 1)
        return (self.cells == 1) & (shares > 3 * np.maximum(each[:-2], each[2:]))

    def snap(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The first value from ``low`` on, and the last up to ``high``; or else an infinity."""
        table = self._table_on(low.device)
        segment = torch.searchsorted(table[1], low.contiguous()).clamp(max=table.shape[1] - 1)
        first, last, cells, step = _rows_at(table[:4], segment)
        above = (first + ((low - first) / step).ceil() * step).where(cells > 0, low).maximum(first)
        above = above.where(low <= last, torch.inf)
        segment = _segment_of(table, high)
        first, last, cells, step = _rows_at(table[:4], segment)
        below = (first + ((high - first) / step).floor() * step).where(cells > 0, high)
        return above, below.minimum(last).where(high >= first, -torch.inf)

    def _bonus_between(self, low: Tensor, high: Tensor, bonuses: list[Tensor]) -> Tensor:
        """The sum of the bonuses of the values from ``low`` on, and below ``high``."""
        total, low, high = torch.zeros_like(low), low - self.origin, high - self.origin
        for grid, bonus in zip(self.grids.tolist(), bonuses, strict=True):
            total += bonus * ((high / grid).ceil() - (low / grid).ceil())
        return total

    def _value_at(
        self, place: Tensor, first: Tensor, step: Tensor, bonuses: list[Tensor]
    ) -> Tensor:
        """The value whose cell lies this many plain cells into its segment.

        It is found as a number's digits are. The count starts just after a point of the coarsest
        grid, so each stretch of one step of a grid ends with its widest cell.
        """
        grids = self.grids.tolist()
        last_point = (((first - self.origin) / grids[-1]).ceil() - 1) * grids[-1] + self.origin
        value = start = last_point + step
        place = place + (first - start) / step + self._bonus_between(start, first, bonuses)
        room: Any = torch.inf
        for grid in [*reversed(grids), step]:
            length = grid / step + self._bonus_between(start, start + grid, bonuses)
            digit = (place / length).floor().clamp(min=0).clamp(max=room / grid - 1)
            value, place, room = value + digit * grid, place - digit * length, grid
        return value

    def _table_on(self, device: torch.device) -> Tensor:
        if self._moved.device != device:
            self._moved = self.table.to(device)
        return self._moved

    def __repr__(self) -> str:
        return f"Segments(**{self.to_config()})"

    def to_config(self) -> dict[str, Any]:
        names = "first", "last", "cells", "edges", "tails", "clusters", "grids", "bonuses"
        return {name: getattr(self, name).tolist() for name in names} | {"origin": self.origin}


def _segment_of(table: Tensor, x: Tensor) -> Tensor:
    """The last segment that starts at or below each value, or else the first."""
    return (torch.searchsorted(table[0], x.contiguous(), right=True) - 1).clamp(min=0)


def _rows_at(table: Tensor, segment: Tensor) -> Tensor:
    return table.gather(1, segment.expand(len(table), -1))
