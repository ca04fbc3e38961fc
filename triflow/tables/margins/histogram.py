"""A mixed column's distinct values with their counts, and the places at which it may be cut.

``cutting.py`` and its two steps, ``bulk.py`` and ``ends.py``, all work on this summary.
"""

from typing import Any, NamedTuple

import numpy as np

from triflow.tables.margins.grids import FEW_OFF_GRID, Range
from triflow.tables.privacy.persons import FEWEST_PERSONS

# An unrounded value is a point mass if it has 5 times the median count, and 0.1% of the rows.
# Duplicated rows raise the median count, and so make no point masses.
_STANDS_OUT, _LEAST_SHARE = 5, 0.001
_MOST_COPIES = 10  # Duplicated rows are assumed to have at most this many copies.
UNSEEN_ROWS = 0.5  # This is the weight of something that is possible, but in no training row.
_LEEWAY = 0.7  # A segment ends at most this many mean gaps beyond its last value, if that is rare.


class Histogram(NamedTuple):
    """Ascending distinct values ``(k,)``, each with its number of rows and their total weight."""

    values: np.ndarray
    counts: np.ndarray
    masses: np.ndarray
    is_point_mass: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray, span: Range) -> "Histogram":
        """Count values ``(n,)``. On a fine grid, ``bulk.py`` finds further point masses."""
        distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        is_point_mass = np.isin(distinct, span.point_masses)
        if len(distinct) <= FEW_OFF_GRID:
            is_point_mass |= counts >= FEWEST_PERSONS
        elif not span.step:
            # If most rows have values too common to be duplicates, as in a price list, then the
            # median count says nothing about duplicates.
            is_list = counts[counts > _MOST_COPIES].sum() >= len(values) / 2
            copies = 1 if is_list else np.median(counts)
            fewest = max(FEWEST_PERSONS, _STANDS_OUT * copies, _LEAST_SHARE * len(values))
            is_point_mass |= counts >= fewest
        return cls(distinct, counts, np.bincount(codes, weights), is_point_mass)

    def mirrored(self) -> "Histogram":
        """Return the histogram of the negated values."""
        values, *others = (field[::-1] for field in self)
        return Histogram(-values, *others)

    def index_at(self, ranks: Any) -> Any:
        """Return the indices of the values that the rows of these ranks have, counted from 0."""
        return self.counts.cumsum().searchsorted(ranks, "right")

    def cuts_after(self, step: float) -> np.ndarray:
        """Return for each value where a segment ends that holds it and no greater one.

        A model file holds the segments' ends, and must not reveal a rare value. So after such a
        value, the end lies some way towards the next one.
        """
        values = self.values
        # The mean gap is taken over several values, so that it reveals none of them either.
        indices = np.arange(len(values))
        gaps_before = indices.clip(max=FEWEST_PERSONS - 1)
        mean_gaps = (values - values[indices - gaps_before]) / gaps_before.clip(min=1)
        mean_gaps[0] = np.inf
        leeways = np.minimum(np.diff(values, append=np.inf) / 2, _LEEWAY * mean_gaps)
        is_public = self.is_point_mass | (self.counts >= FEWEST_PERSONS)
        leeways[is_public | np.isinf(leeways)] = 0
        return values + (leeways // step * step if step else leeways)
