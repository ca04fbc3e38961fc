"""The margin of a mixed column: a piecewise linear map to a line on which it is about normal.

A value that has a probability, such as a rounded number, gets an interval of that line: its *cell*.
The value's probability is what a smooth law on the line gives that cell, so a point mass has a wide
cell. Where values were rounded to several grids, such as ages to 1, 5 or 10 years, the points of
the coarser grids get extra width, which is called a *bonus*.

``tables/margins/cutting.py`` fits the segments, and ``mixed.py`` applies them. The functions at
the end do the arithmetic once a value's segment is known. The kernels compile those same functions.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from triflow.columns.tails import TailShares

# This width stands for a point. The mean density over so narrow a cell is the density.
POINT = 1e-10
_SPIKE = 3  # A value stands out if it is this many times as probable as each of its neighbours.
_SAVED_ARRAYS = "first", "last", "cells", "edges", "tails", "clusters", "grids", "bonuses"


class Cells(NamedTuple):
    """Where values ``(n,)`` lie on the line.

    Attributes:
        lower: The lower ends of their cells.
        upper: The upper ends. They equal the lower ones for a value that has a density.
        width: The cells' widths, and ``POINT`` for such a value.
        log_size: Added to the log of a law's mean density over the cell, it gives the value's
            ``log_prob``. It is -inf for a value that lies in no segment, or off its grid.
        level: The point of the cell that later layers see.
    """

    lower: Tensor
    upper: Tensor
    width: Tensor
    log_size: Tensor
    level: Tensor


class Segment(NamedTuple):
    """The segment of each of some values. These are the first rows of ``Segments.table``.

    Attributes:
        first: A segment's first value. ``last`` and ``cells`` are also as in ``Segments``.
        step: The distance between a segment's values, or its whole length if it is continuous.
        edge: Where it starts on the line.
        width: How much of the line one step takes up, without any bonus.
        log_size: As in ``Cells``, but without any bonus.
        median: Its median under a standard normal law on the line.
    """

    first: Tensor
    last: Tensor
    cells: Tensor
    step: Tensor
    edge: Tensor
    width: Tensor
    log_size: Tensor
    median: Tensor


class Grids(NamedTuple):
    """The coarser grids of a margin, as in ``Segments``, with their bonuses in some segments."""

    size: int
    origin: float
    steps: Any
    bonuses: Any


class Segments:
    """Ascending segments of a column's values, each of which is mapped linearly to the line.

    Args:
        first: Each segment's first value.
        last: Its last value.
        cells: How many equally spaced values it has, or 0 if it has all between its ends.
        edges: The ends of the segments on the line; there is one more than there are segments.
        tails: The probability of the estimated lower and upper tail, or 0 if there is none.
        clusters: The probability of a cluster at the lower and at the upper end, or 0.
        grids: Ascending steps that are coarser than the segments', each a multiple of the last.
        bonuses: ``(grids, segments)``: the width that a value's cell gains for lying on each of
            those grids, in widths of a cell that lies on none.
        origin: A value that lies on all of those grids.

    Examples:
        A point mass at 0 takes up the lower half of the line, and 1 to 4 share the next unit.

        >>> margin = Segments(first=[0, 1], last=[0, 4], cells=[1, 4], edges=[-9, 0, 1])
        >>> margin.encode(torch.tensor([0.0, 3.0]).double()).width.tolist()
        [9.0, 0.25]
        >>> margin.decode(torch.tensor([-2.0, 0.6]).double()).tolist()
        [0.0, 3.0]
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
        self.first, self.last, self.cells, self.edges, self.tails, self.clusters, self.grids = (
            np.array(values, dtype=float)
            for values in (first, last, cells, edges, tails, clusters, grids)
        )
        self.origin = float(origin)
        self.discrete = self.cells > 0
        bonuses = np.reshape(bonuses, (len(self.grids), len(self.first)))
        self.bonuses = np.where(self.cells > 1, bonuses, 0.0)

        # A continuous segment is one step long, and each of its values is a fraction of that step.
        self.steps = (self.last - self.first) / np.maximum(self.cells - 1, 1)
        self.steps[self.steps == 0] = 1
        coarse = self.grids[:, None]
        grid_points = (self.last - origin) // coarse - np.ceil((self.first - origin) / coarse) + 1
        total_widths = np.maximum(self.cells, 1) + (self.bonuses * grid_points).sum(0)
        self.widths = np.diff(self.edges) / total_widths

        log_sizes = np.log(self.widths) - np.where(self.discrete, 0, np.log(self.steps))
        starts = self.edges[:-1]
        medians = scipy.special.ndtri(
            (scipy.special.ndtr(starts) + scipy.special.ndtr(self.edges[1:])) / 2
        )
        rows = self.first, self.last, self.cells, self.steps, starts, self.widths, log_sizes
        self.table = torch.from_numpy(np.stack([*rows, medians, *self.bonuses]))
        self._moved_table = self.table

    @property
    def tail_shares(self) -> list[TailShares]:
        """The probabilities of the estimated tail and of its cluster, for the lower end first."""
        return list(map(TailShares, self.tails, self.clusters))

    def encode(self, x: Tensor) -> Cells:
        """Find the cells of float64 values ``(n,)``."""
        return cells_in(x, *self._at(self._index_of(x)))

    def decode(self, z: Tensor) -> Tensor:
        """Return the values in whose cells these points ``(n,)`` of the line lie."""
        edges = self._all_on(z.device).edge
        return values_in(z, *self._at(torch.searchsorted(edges[1:], z.contiguous(), right=True)))

    def rounded(self, x: Tensor) -> Tensor:
        """Round each value ``(n,)`` to the coarsest grid that holds half of the mass near it."""
        masses = np.vstack([1 / self.steps, self.bonuses / self.grids[:, None]])
        on_this_or_coarser = masses[::-1].cumsum(0)[::-1]
        coarsest = (on_this_or_coarser >= masses.sum(0) / 2).sum(0) - 1
        steps = x.new_tensor(np.r_[0, self.grids][coarsest])[self._index_of(x)]
        return (((x - self.origin) / steps).round() * steps + self.origin).where(steps > 0, x)

    def spikes(self, shares: np.ndarray) -> np.ndarray:
        """Say which segments are a single value that is far likelier than the values beside it.

        ``shares`` has each segment's probability.
        """
        per_value = np.where(self.discrete, shares / np.maximum(self.cells, 1), 0)
        padded = np.pad(per_value, 1)
        return (self.cells == 1) & (shares > _SPIKE * np.maximum(padded[:-2], padded[2:]))

    def snap(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least possible value from ``low`` on, and the greatest up to ``high``.

        All are ``(n,)``. Where there is no such value, the result is infinite.
        """
        lasts = self._all_on(low.device).last
        (first, last, cells, step, *_), _ = self._at(
            torch.searchsorted(lasts[:-1], low.contiguous())
        )
        least = (first + ((low - first) / step).ceil() * step).where(cells > 0, low)
        least = least.maximum(first).where(low <= last, torch.inf)

        (first, last, cells, step, *_), _ = self._at(self._index_of(high))
        greatest = (first + ((high - first) / step).floor() * step).where(cells > 0, high)
        return least, greatest.minimum(last).where(high >= first, -torch.inf)

    def to_config(self) -> dict[str, Any]:
        """Return the constructor's arguments, as a model file holds them."""
        return {name: getattr(self, name).tolist() for name in _SAVED_ARRAYS} | {
            "origin": self.origin
        }

    def __repr__(self) -> str:
        return f"Segments(**{self.to_config()})"

    def _index_of(self, x: Tensor) -> Tensor:
        """Return the last segment that starts at or below each value, or else the first segment."""
        firsts = self._all_on(x.device).first
        return torch.searchsorted(firsts[1:], x.contiguous(), right=True)

    def _at(self, indices: Tensor) -> tuple[Segment, Grids]:
        """Look up the segments with these indices ``(n,)``."""
        table = self._table_on(indices.device)
        rows = table.gather(1, indices.expand(len(table), -1)).unbind()
        fields = len(Segment._fields)
        grids = Grids(len(self.grids), self.origin, self.grids.tolist(), rows[fields:])
        return Segment(*rows[:fields]), grids

    def _all_on(self, device: torch.device) -> Segment:
        """Return all segments."""
        return Segment(*self._table_on(device)[: len(Segment._fields)])

    def _table_on(self, device: torch.device) -> Tensor:
        """Return the table, which is copied to a device only once."""
        if self._moved_table.device != device:
            self._moved_table = self.table.to(device)
        return self._moved_table


def cells_in(x: Tensor, segment: Segment, grids: Grids) -> Cells:
    """Give the cells of values, each of which belongs in its segment."""
    first, step, width, log_size = segment.first, segment.step, segment.width, segment.log_size
    is_discrete = segment.cells > 0
    inside = x.clamp(first, segment.last)
    offset = (inside - first) / step
    is_possible = (x == inside) & (~is_discrete | (offset == offset.round()))

    if grids.size:
        offset = offset + bonus_between(first, inside, grids)
        size = 1 + bonus_between(inside, inside + step, grids)
        width = width * size
        log_size = log_size + size.log()
    lower = segment.edge + offset * segment.width
    length = width.where(is_discrete, 0)
    return Cells(
        lower=lower,
        upper=lower + length,
        width=width.where(is_discrete, POINT),
        log_size=log_size.where(is_possible, -torch.inf),
        # The cell of an outermost value is very long, so its middle would be an outlier.
        level=segment.median.where(segment.cells == 1, lower + length / 2),
    )


def values_in(z: Tensor, segment: Segment, grids: Grids) -> Tensor:
    """Give the values in whose cells points of the line lie, each of which is in its segment."""
    offset = (z - segment.edge) / segment.width
    if grids.size:
        values = value_among_grids(offset, segment, grids)
    else:
        values = segment.first + offset.floor().where(segment.cells > 0, offset) * segment.step
    return values.clamp(segment.first, segment.last)


def bonus_between(low: Tensor, high: Tensor, grids: Grids) -> Tensor:
    """Add up the bonuses of a segment's values from ``low`` on and below ``high``."""
    total = 0 * low
    for index in range(grids.size):
        step = grids.steps[index]
        points = ((high - grids.origin) / step).ceil() - ((low - grids.origin) / step).ceil()
        total = total + grids.bonuses[index] * points
    return total


def value_among_grids(offset: Tensor, segment: Segment, grids: Grids) -> Tensor:
    """Return the value whose cell is ``offset`` widths (without bonuses) into its segment.

    The pattern of widths repeats with each grid's step, so the value is found as a number's
    digits are: first the count of the coarsest steps, then of the next finer ones, and so on.
    """
    first, step = segment.first, segment.step
    # The count starts just after a point of the coarsest grid, so that each step of a grid ends
    # with its widest cell.
    coarsest = grids.steps[grids.size - 1]
    start = (((first - grids.origin) / coarsest).ceil() - 1) * coarsest + grids.origin + step
    offset = offset + (first - start) / step + bonus_between(start, first, grids)

    value = start
    coarser = torch.inf
    for index in range(grids.size - 1, -1, -1):
        grid = grids.steps[index]
        length = grid / step + bonus_between(start, start + grid, grids)
        digit = (offset / length).floor().clamp(0, coarser / grid - 1)
        value = value + digit * grid
        offset = offset - digit * length
        coarser = grid
    # A step of the segment's own grid is one width long, but for the last, which has a bonus.
    return value + offset.floor().clamp_min(0).minimum(coarser / step - 1) * step
