"""Before training, record where each column's extreme quantiles should lie.

For each tail this chooses a probability for each knot of its ``Stretch``, such as 1e-3 down to
1e-9. The *band* of a probability is the range of levels (values after the margin) that the tail
estimate accepts for that quantile. ``flow/calibration/start.py`` calls this module. After training,
``matching.py`` sets the knots, so that the flow's quantiles fall within their bands.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import scipy
import torch

from triflow.columns.fitting import SmoothMargin
from triflow.columns.margins import Margins
from triflow.columns.protocol import ColumnType
from triflow.columns.stretch import KNOTS
from triflow.columns.tails import TailShares
from triflow.supports import Support

# With many rows, the knots' probabilities run between these two. If the stretch began further out,
# the layer's tail could be too far off there for a gradual stretch to correct.
_FIRST_PROBABILITY, _LAST_PROBABILITY = 1e-3, 1e-9
# With few rows, it begins where a fifth of a row is expected beyond it. The tail estimate starts 12
# rows from the end, at a probability that is this many times as large.
_BEYOND_THE_ROWS = 60
# A knot at the edge of a tail's last cluster fixes that cluster's probability, if it is below this.
# The layers learn the probability of a larger cluster without help.
_LARGEST_PINNED_SHARE = 0.05
_INNER_KNOT_FACTOR = 3  # One more knot lies inside that one, at this multiple of its probability.
# Real tails that seem to end often have a few values further out. So unless a tail is declared or
# ends in a cluster, its band allows this many spreads for each factor e in probability. A normal
# tail has about 0.25.
_GENTLEST_TAIL = 0.15
# Half of a cluster lies beyond its middle. If the margin has more than this multiple of the
# cluster's probability there, then the bulk reaches past the cluster, as it does past a cap.
_MOST_BEYOND_MIDDLE = 0.75


def store_tail_bands(
    margins: Margins, smooth_margins: Mapping[int, SmoothMargin], begin_in_data: bool
) -> None:
    """Write each tail's probabilities and bands into ``margins.stretch``. No knot is moved yet.

    Args:
        margins: The fitted margins of all columns.
        smooth_margins: The fits of the continuous columns, by column index.
        begin_in_data: Whether each stretch begins about six rows from the end of the data. If not,
            it begins at a probability of 1e-3, or beyond the data if the rows are few.
    """
    stretch = margins.stretch
    for column, column_type in enumerate(margins.types):
        for side, tail in enumerate(_tails_of(column_type, smooth_margins.get(column))):
            probabilities = _knot_probabilities(tail.shares, begin_in_data)
            if probabilities is None:
                continue
            least, most = band = tail.band(probabilities)
            # A tail gets no stretch if its estimate overflows, or if it starts on the wrong side of
            # level 0, where it could overlap the other tail.
            if np.isfinite(band).all() and least[0] > 0:
                stretch.chances[:, side, column] = torch.from_numpy(probabilities)
                stretch.least[:, side, column] = torch.from_numpy(least)
                stretch.most[:, side, column] = torch.from_numpy(most)


def _tails_of(
    column_type: ColumnType, margin: SmoothMargin | None
) -> "list[_SmoothTail | _SegmentsTail]":
    """Return a column's lower and upper tail, or none if it has no tails, like a category."""
    if margin:
        return [_SmoothTail(margin, column_type.support, sign) for sign in (-1, 1)]
    return [*map(_SegmentsTail, column_type.tail_shares or ())]


def _knot_probabilities(shares: TailShares, begin_in_data: bool) -> np.ndarray | None:
    """Return the descending probabilities of lying beyond each knot, or None for no stretch.

    A stretch moves one column alone, and so distorts its relations to the other columns. That is
    why it begins far out by default.
    """
    if 0 < shares.cluster < _LARGEST_PINNED_SHARE:
        within = np.geomspace(shares.cluster, _LAST_PROBABILITY, KNOTS - 1)
        return np.r_[_INNER_KNOT_FACTOR * shares.cluster, within]
    if not shares.start:  # The tail has no estimate.
        return None
    first = shares.start / 2
    if not begin_in_data:
        first = min(first, max(shares.start / _BEYOND_THE_ROWS, _FIRST_PROBABILITY))
    return np.geomspace(first, _LAST_PROBABILITY, KNOTS)


@dataclass(frozen=True)
class _SegmentsTail:
    """A mixed column's tail. Its margin includes the estimate, so its levels are normal scores."""

    shares: TailShares

    def band(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the lowest and the highest acceptable level ``(2, knots)`` of each quantile."""
        return -scipy.special.ndtri([probabilities, probabilities])


class _SmoothTail:
    """A tail of a smooth margin: the upper one, or the mirrored lower one if ``sign`` is -1.

    A tail that ends at a bound of the support is estimated from the logarithms of the distances to
    that bound. An unbounded tail is estimated in the data's units, in which users declare tails.
    """

    def __init__(self, margin: SmoothMargin, support: Support, sign: int) -> None:
        self.margin = margin
        self.support = support
        self.sign = sign
        self.is_open = math.isinf(support.high if sign > 0 else support.low)
        outline = margin.outline
        if self.is_open:
            values = support.from_line(torch.from_numpy(outline.values))
            outline = replace(outline, values=values.numpy())
        self.outline = outline if sign > 0 else outline.mirrored()

        self.shares = TailShares(self.outline.tail_share, self._cluster_share())

    def band(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the lowest and the highest acceptable level ``(2, knots)`` of each quantile."""
        outline = self.outline
        from_start = np.r_[outline.tail_share, probabilities]
        estimates = farthest = outline.upper_quantiles(from_start)
        _, declared = outline.declared
        if not (declared or self.shares.cluster):
            rises = _GENTLEST_TAIL * outline.spread * np.log(from_start[0] / from_start)
            farthest = np.maximum(estimates, estimates[0] + rises)
        band = np.stack([self._levels(estimates[1:]), self._levels(farthest[1:])])
        if self.shares.cluster:  # Up to the cluster's edge, the margin gives normal scores.
            return np.where(
                probabilities >= self.shares.cluster, -scipy.special.ndtri(probabilities), band
            )
        return band

    def _cluster_share(self) -> float:
        """Return the outer cluster's probability, or 0 if the margin does not end in a cluster.

        It is also 0 if the rows are too few for a tail to be estimated.
        """
        cluster = self.outline.outer_cluster
        if not (cluster and self.outline.tail_share):
            return 0.0
        share = self.outline.weights[cluster].sum()
        middle = self.outline.values[[(cluster.start + cluster.stop) // 2]]
        mass_beyond_middle = scipy.special.ndtr(-self._levels(middle))
        return share if mass_beyond_middle < _MOST_BEYOND_MIDDLE * share else 0.0

    def _levels(self, values: np.ndarray) -> np.ndarray:
        """Map values in the units of ``self.outline`` to levels. A lower tail mirrors both."""
        y = torch.from_numpy(self.sign * values)
        if self.is_open:
            y, _ = self.support.to_line(y)
        return self.sign * self.margin.levels(y).numpy()
