"""Dates that prefer some times of the year, over a record too long to learn each year by itself."""

import numpy as np
from scipy.stats import rankdata

from triflow.tables.margins.grids import Range
from triflow.tables.margins.preferences import Preference, change_points

_FEWEST_YEARS = 2  # that most of the rows must span; in less, a season cannot be told from a trend
_MOST_BINS = 52
_CLEAR_WAVE = 15  # times the power that chance gives, which one column in a million reaches
_UNSEEN_ROWS = 0.5  # in each season, so that none is impossible
# Set against so many evenly spread rows for each real one, the real counts are about Poisson.
_EVEN_ROWS = 100


class Seasons(Preference):
    """``weights`` has one for each value of the grid from ``low`` on, and their mean is about 1."""

    def __init__(self, step: float, low: float, weights: np.ndarray) -> None:
        super().__init__(step)
        self.low = low
        self.totals = np.r_[0, weights.cumsum()] * step
        self.places = np.arange(len(self.totals), dtype=float)
        self.changes = low + step * (1 + np.flatnonzero(np.diff(weights)))

    def weight(self, first: np.ndarray | float, last: np.ndarray | float) -> np.ndarray:
        return self._total_below(last + self.step) - self._total_below(first)

    def _total_below(self, value: np.ndarray | float) -> np.ndarray:
        return np.interp((value - self.low) / self.step, self.places, self.totals)


def spans_years(values: np.ndarray, year: float) -> bool:
    """Whether these counts of weeks, days or months, ``year`` to a year, could show seasons."""
    return len(values) > 1 and np.ptp(np.quantile(values, [0.1, 0.9])) >= _FEWEST_YEARS * year


def follows_the_seasons(columns: np.ndarray, years: np.ndarray) -> bool:
    """Whether any of the columns ``(k, n)`` rises and falls with the time of the year."""
    ranks = rankdata(np.nan_to_num(columns, nan=np.inf), axis=1)
    ranks -= ranks.mean(1, keepdims=True)
    wave = np.exp(2j * np.pi * years)
    wave -= wave.mean()
    by_chance = np.square(ranks).mean(1) * np.square(abs(wave)).sum()
    return bool((np.square(abs(ranks @ wave)) > _CLEAR_WAVE * by_chance).any())


def find_seasons(values: np.ndarray, span: Range, year: float) -> Preference:
    """For counts of weeks, days or months. It is a plain preference if they have no seasons."""
    if not spans_years(values, year):
        return Preference(span.step)
    low = span.low + (span.origin - span.low) % span.step
    grid = np.arange(low, span.high + 1, span.step)
    bins = min(round(year), _MOST_BINS)

    def bin_of(counts: np.ndarray) -> np.ndarray:
        return ((counts + 0.5) / year % 1 * bins).astype(int)

    rows = np.bincount(bin_of(values), minlength=bins)
    recorded = grid[(grid >= values.min()) & (grid <= values.max())]
    even = np.bincount(bin_of(recorded), minlength=bins) * len(values) / len(recorded)
    # The year is a circle, and is cut open where the rows are the most surprising.
    surprise = (rows - even).cumsum()
    order = np.roll(np.arange(bins), -1 - int(abs(surprise).argmax()))
    starts = [0, *change_points(np.stack([rows, _EVEN_ROWS * even], 1)[order])]
    if len(starts) == 1:
        return Preference(span.step)
    ratios = (np.add.reduceat(rows[order], starts) + _UNSEEN_ROWS) / np.add.reduceat(
        even[order], starts
    )
    weights = np.empty(bins)
    weights[order] = ratios.repeat(np.diff([*starts, bins]))
    return Seasons(span.step, low, weights[bin_of(grid)])
