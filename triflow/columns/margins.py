"""The fixed maps from the columns' own units and ranges to roughly standard normal *levels*.

Every column of a flow passes through the same ``Margins``. First its type's ``to_line`` maps its
support onto the real line. Then, if the type is ``fitted``, a monotone ``Bend`` standardises it and
shortens its tails, and any *clusters* (very tight groups of values) are spread out. The result goes
to the type's ``locate``. ``fitting.py`` sets the buffers from the training rows.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triflow import modes
from triflow.columns.bend import Bend
from triflow.columns.clusters import from_clusters, with_clusters
from triflow.columns.outline import MOST_CLUSTERS
from triflow.columns.protocol import ColumnType
from triflow.columns.stretch import Stretch

# The knee is where a bend starts to shorten the tails, so one this far out makes it linear. Bounded
# columns get it, because the logarithm in their `to_line` has already shortened their tails.
LINEAR_KNEE = 1e4
# These two hold until the margins are fitted.
_DEFAULT_KNEE = 4.0
_DEFAULT_INSET = 1e-6


class Margins(nn.Module):
    """The margins of d columns. Values are ``(d, n)``, and buffers have the columns last.

    Attributes:
        centre: ``(2, d)``: a coarse and a fine term, whose sum is each column's centre. Each fits
            in float32, so that a cast cannot move the centre.
        knee: With ``gain`` and ``shift``, the parameters of each column's ``Bend``.
        insets: How far inside its lower and its upper bound a value on that bound is read.
        clusters: Their distances from the centre, then their scales, then their shares.
        bent: ``(d, 1)``: which columns have a bend; None if all do.
        special: The columns whose ``to_line`` changes their values.
        clustered: The columns that have clusters, each with its number of clusters.
        stretch: The last step of each margin. Only a column's own law sees it.
    """

    centre: Tensor
    knee: Tensor
    gain: Tensor
    shift: Tensor
    insets: Tensor
    clusters: Tensor
    bent: Tensor | None

    def __init__(self, types: Sequence[ColumnType]) -> None:
        super().__init__()
        count = len(types)
        self.types = tuple(types)
        self.special = [index for index, column in enumerate(types) if not column.is_plain]
        self.clustered: dict[int, int] = {}
        knee = torch.tensor([_DEFAULT_KNEE if column.is_plain else LINEAR_KNEE for column in types])
        # An unused cluster has distance 0, scale 1 and share 0.
        no_clusters = torch.tensor([0.0, 1.0, 0.0]).repeat_interleave(MOST_CLUSTERS)
        bent = [column.fitted for column in types]
        self.register_buffer("centre", torch.zeros(2, count))
        self.register_buffer("knee", knee)
        self.register_buffer("gain", knee.clone())
        self.register_buffer("shift", torch.zeros(count))
        self.register_buffer("insets", torch.full((2, count), _DEFAULT_INSET))
        self.register_buffer("clusters", no_clusters[:, None].repeat(1, count))
        self.register_buffer(
            "bent", None if all(bent) else torch.tensor(bent)[:, None], persistent=False
        )
        self.stretch = Stretch(count)

    def forward(self, x: Tensor, first: int = 0) -> tuple[Tensor, Tensor]:
        """Map the values ``(k, n)`` of k columns from ``first`` on, and give the log-slopes."""
        columns = slice(first, first + len(x))
        line, log_slope = self.to_line(x, first)
        coarse, fine, bend = self._bends(columns, x.dtype)
        centred = line - coarse - fine
        levels, bend_log_slope = bend.curve(centred)
        for count, indices in self._clustered_alike(columns).items():
            at = modes.constant(indices, x, torch.int64)
            rows = at - first
            scores, log_slopes = with_clusters(centred[rows], self._mixtures(at, count))
            levels = levels.index_copy(0, rows, scores)
            bend_log_slope = bend_log_slope.index_copy(0, rows, log_slopes)
        if self.bent is not None:
            levels = levels.where(self.bent[columns], line)
            bend_log_slope = bend_log_slope.where(self.bent[columns], 0)
        return levels, log_slope + bend_log_slope

    def inverse(self, levels: Tensor, first: int = 0) -> Tensor:
        """Invert ``forward``. Bent values come out finite, and strictly inside their supports."""
        columns = slice(first, first + len(levels))
        coarse, fine, bend = self._bends(columns, levels.dtype)
        centred = bend.inverse(levels)
        for row, column in _rows_and_columns(self.clustered, columns):
            mixture = self._mixtures(column, self.clustered[column])
            centred[row] = from_clusters(levels[row], mixture)
        largest = torch.finfo(levels.dtype).max
        line = (centred + fine + coarse).clamp(-largest, largest)
        if self.bent is not None:
            line = line.where(self.bent[columns], levels)
        if not self.special:
            return line
        values = list(line)
        for row, column in _rows_and_columns(self.special, columns):
            values[row] = self.types[column].from_line(line[row])
        return torch.stack(values)

    def to_line(self, x: Tensor, first: int = 0) -> tuple[Tensor, Tensor | float]:
        """Take only the first step of ``forward``, from each support onto the whole line."""
        if not self.special:
            return x, 0.0
        line, log_slopes = list(x), list(torch.zeros_like(x))
        for row, column in _rows_and_columns(self.special, slice(first, first + len(x))):
            insets = self.insets[:, column].to(x.dtype)
            line[row], log_slopes[row] = self.types[column].to_line(x[row], insets)
        return torch.stack(line), torch.stack(log_slopes)

    def bounds(self, x: Tensor, first: int = 0) -> tuple[Tensor, Tensor]:
        """Give the supports' ends ``(k, 1)`` for k columns from ``first`` on, made finite."""
        supports = [column.support for column in self.types[first : first + len(x)]]
        ends = modes.constant(
            tuple((support.low, support.high) for support in supports), x, x.dtype
        )
        largest = torch.finfo(x.dtype).max
        low, high = ends.clamp(-largest, largest).split(1, dim=1)
        return low, high

    def is_outside(self, x: Tensor, first: int = 0) -> Tensor:
        """Tell which values ``(k, n)`` are infinite or outside their supports. NaN is not."""
        low, high = self.bounds(x, first)
        return (x < low) | (x > high)

    def note_clusters(self) -> None:
        """Bring ``clustered`` up to date. Call this after a change to ``clusters``."""
        shares = self.clusters[-MOST_CLUSTERS:]
        counts = (shares > 0).sum(0).tolist()
        self.clustered = {column: count for column, count in enumerate(counts) if count}

    def _bends(self, columns: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor, Bend]:
        """Give both terms of these columns' centres, and their bends, each as ``(k, 1)``."""
        buffers = (*self.centre, self.knee, self.gain, self.shift)
        coarse, fine, *bend = (buffer[columns, None].to(dtype) for buffer in buffers)
        return coarse, fine, Bend(*bend)

    def _clustered_alike(self, columns: slice) -> dict[int, tuple[int, ...]]:
        """Group these columns by their number of clusters, so that each group takes one call."""
        groups: dict[int, tuple[int, ...]] = {}
        for _, column in _rows_and_columns(self.clustered, columns):
            count = self.clustered[column]
            groups[count] = (*groups.get(count, ()), column)
        return groups

    def _mixtures(self, columns: Tensor | int, count: int) -> Tensor:
        """Give the parameters ``(size, ...)`` of columns that have this many clusters."""
        bends = torch.stack([self.knee, self.gain, self.shift])
        clusters = self.clusters.unflatten(0, (-1, MOST_CLUSTERS))[:, :count].flatten(0, 1)
        return torch.cat([bends, clusters])[:, columns]

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.note_clusters()


def _rows_and_columns(indices: Iterable[int], columns: slice) -> list[tuple[int, int]]:
    """Give ``(index - columns.start, index)`` for each index that lies in the slice."""
    return [
        (index - columns.start, index) for index in indices if columns.start <= index < columns.stop
    ]
