"""Cut the bulk of a mixed column, which lies between its two tails, into segments.

A *cut* is the last value of a segment. The first cuts set point masses and clusters apart. Then
each segment is cut again: at the column's quantiles, and wherever its rows are clearly not
uniform over it. So the result is a histogram with adaptive bins.
"""

import math
from collections import deque

import numpy as np
from scipy.special import ndtr

from triflow.tables.margins.grids import Range
from triflow.tables.margins.histogram import Histogram
from triflow.tables.margins.preferences import Preference, binomial_gain
from triflow.tables.privacy.persons import FEWEST_PERSONS

_QUANTILES = ndtr(np.arange(-4.0, 4.1, 0.4))  # Cuts here keep the levels close to normal scores.
_MOST_SEGMENTS = 1500  # This bounds the size of a model file, and the time of a fit.
# A further cut, or a further point mass, must win this many nats. The best of many trials wins more
# by chance, so the logarithm of their number is added.
_CUT_GAIN, _POINT_MASS_GAIN = 5.0, 4.0


class Bulk:
    """Finds the cuts of one column's values.

    Attributes:
        rows_before: For each distinct value, the number of rows below it, and then their total.
        gap_cuts: ``(gaps, 2)``: the two possible cuts between each value and the next.
        candidates: All of those cuts, ascending.
        rows_up_to: The number of rows at or below each candidate.
        is_quantile: Which candidates lie at one of the column's ``_QUANTILES``.
    """

    def __init__(self, histogram: Histogram, span: Range, preference: Preference) -> None:
        self.histogram = histogram
        self.span = span
        self.preference = preference
        self.rows_before = np.r_[0, histogram.counts.cumsum()]

        # A gap can be cut just after its lower value and just before its upper one. With both cuts,
        # it becomes an empty segment.
        gap_starts = histogram.cuts_after(span.step)
        gap_ends = -histogram.mirrored().cuts_after(span.step)[::-1] - span.step
        self.gap_cuts = span.floor(np.c_[gap_starts[:-1], gap_ends[1:]])
        self.candidates = np.unique(self.gap_cuts)
        self.rows_up_to = self.rows_before[histogram.values.searchsorted(self.candidates, "right")]
        quantiles = gap_starts[histogram.index_at(_QUANTILES * self.rows_before[-1])]
        self.is_quantile = np.isin(self.candidates, quantiles)

    def cut(self, first: float, last: float, clusters: list[slice]) -> np.ndarray:
        """Divide the values from ``first`` to ``last`` into segments, and return the cuts.

        ``clusters`` are slices of the sorted rows, each of which is cut off from its neighbours.
        """
        histogram = self.histogram
        ranks = np.array([(run.start, run.stop - 1) for run in clusters]).reshape(-1, 2)
        gaps = histogram.index_at(ranks) - [1, 0]  # These lie just below and above each cluster.
        beside_clusters = self.gap_cuts[np.isin(np.arange(len(self.gap_cuts)), gaps)]
        cuts = np.r_[
            beside_clusters[self._divides(first, last, beside_clusters)],
            self._around(histogram.values[histogram.is_point_mass]),
        ]

        waiting = deque(self._pieces(first, last, cuts))
        done: list[float] = []
        while waiting and len(waiting) + len(done) < _MOST_SEGMENTS:
            first, last = waiting.popleft()
            pieces = self._pieces(first, last, self._next_cuts(first, last))
            if len(pieces) > 1:
                waiting.extend(pieces)
            else:
                done.append(last)
        return np.sort(done + [last for _, last in waiting])

    def _next_cuts(self, first: float, last: float) -> np.ndarray:
        """Return the cuts that improve one segment the most, or none if it is good as it is."""
        values, counts, *_ = self.histogram
        start, stop = values.searchsorted(first), values.searchsorted(last, "right")
        rows = self.rows_before[stop] - self.rows_before[start]
        if first == last or rows < FEWEST_PERSONS:
            return np.zeros(0)

        near = slice(*self.candidates.searchsorted([first, last]))
        cuts = self.candidates[near]
        rows_below = self.rows_up_to[near] - self.rows_before[start]
        # A segment with very few rows would reveal their values. An empty one reveals nothing.
        fewer_rows = np.minimum(rows_below, rows - rows_below)
        divides = self._divides(first, last, cuts)
        is_safe = divides & (fewer_rows >= FEWEST_PERSONS)
        quantile_cuts = cuts[is_safe & self.is_quantile[near]]
        if len(quantile_cuts):
            return quantile_cuts[:1]

        weight = self.preference.weight
        whole = weight(first, last)

        def gains_of(piece_rows: np.ndarray, piece_weights: np.ndarray) -> np.ndarray:
            """Return the log-likelihood gained by giving each piece its observed share of rows."""
            expected = rows * (piece_weights / whole).clip(1e-15, 1 - 1e-15)
            return binomial_gain(piece_rows, rows, expected)

        cut_gains = gains_of(rows_below, weight(first, cuts))
        cut_gains[~(is_safe | (divides & (fewer_rows == 0)))] = 0
        best_cut = cut_gains.max(initial=0)

        # On a grid, one common value may gain more from a segment to itself than any cut does.
        if step := self.span.step:
            values, counts = values[start:stop], counts[start:stop]
            gains = gains_of(counts, weight(values, values))
            gains[counts < FEWEST_PERSONS] = 0
            cells = (last - first) / step + 1
            if gains.max() > max(best_cut, _POINT_MASS_GAIN + math.log(cells)):
                return self._around(values[gains.argmax()])
        if best_cut > _CUT_GAIN + math.log(stop - start) / 2:
            return cuts[[cut_gains.argmax()]]
        return np.zeros(0)

    def _around(self, values: np.ndarray | float) -> np.ndarray:
        """Return the cuts that give each of these values a segment to itself."""
        return np.r_[self.span.below(values), values]

    def _divides(self, first: float, last: float, cuts: np.ndarray) -> np.ndarray:
        """Say which cuts leave something on both sides.

        On a grid that is at least one value. Without a grid it is a positive length, since a
        segment of one value would be a point mass.
        """
        step = self.span.step
        return (first < cuts + step) & (self.span.above(cuts) < last + step)

    def _pieces(self, first: float, last: float, cuts: np.ndarray) -> list[tuple[float, float]]:
        """Divide a segment at the cuts inside it. Return each piece's first and last value."""
        lasts = np.unique(np.append(cuts[(cuts >= first) & (cuts < last)], last))
        return list(zip(firsts_of(first, lasts, self.span), lasts, strict=True))


def firsts_of(first: float, lasts: np.ndarray, span: Range) -> np.ndarray:
    """Return the first values of adjoining segments, from their last values.

    Each starts at the next possible value. A cap off the grid comes sooner, hence the minimum.
    """
    return np.minimum(np.append(first, span.above(lasts[:-1])), lasts)
