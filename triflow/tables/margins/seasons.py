"""The preference of dates for some times of the year, over a record of several years.

Such a record has too few rows to learn each year by itself, so all years share one pattern. A date
is a count of days, weeks or months here, and ``year`` says how many of those make a year.
"""

import numpy as np
import scipy

from triflow.tables.margins.grids import Range
from triflow.tables.margins.histogram import UNSEEN_ROWS
from triflow.tables.margins.preferences import Preference, change_points

_FEWEST_YEARS = 2  # Within less, a season cannot be told from a trend.
_MOST_BINS = 52  # A season begins and ends with a week.
# By chance, under one column in a million has this multiple of the expected power at one year.
_CLEAR_WAVE = 15
# ``change_points`` compares the shares of classes. So the real rows are one class, and this many
# times the expected rows are another, which makes it about a test of Poisson counts.
_EVEN_ROWS = 100


class Seasons(Preference):
    """A weight for each value of a grid ``(k,)``. The mean of the weights is about 1."""

    def __init__(self, step: float, grid: np.ndarray, weights: np.ndarray) -> None:
        self.step = step
        self.changes = grid[1:][np.diff(weights) != 0]
        self.edges = np.r_[grid, grid[-1] + step]
        self.totals = np.r_[0, weights.cumsum()] * step

    def weight(self, first: np.ndarray | float, last: np.ndarray | float) -> np.ndarray:
        below = np.interp(first, self.edges, self.totals)
        return np.interp(last + self.step, self.edges, self.totals) - below


def spans_years(dates: np.ndarray, year: float) -> bool:
    """Say whether most of the dates ``(n,)`` span enough years to show seasons."""
    return len(dates) > 1 and np.ptp(np.quantile(dates, [0.1, 0.9])) >= _FEWEST_YEARS * year


def follows_the_seasons(columns: np.ndarray, years: np.ndarray) -> bool:
    """Say whether any of the columns ``(k, n)`` rises and falls with the time ``(n,)`` in years.

    The test is the power of a column's ranks at a period of one year. For an unrelated column, that
    is exponentially distributed.

    Examples:
        >>> years = np.linspace(0, 10, 200)
        >>> follows_the_seasons(np.cos(2 * np.pi * years)[None], years)
        True
    """
    ranks = scipy.stats.rankdata(np.nan_to_num(columns, nan=np.inf), axis=1)
    wave = np.exp(2j * np.pi * years)
    power = abs(ranks @ (wave - wave.mean())) ** 2
    by_chance = len(years) * ranks.var(1) * wave.var()
    return bool((power > _CLEAR_WAVE * by_chance)[by_chance > 0].any())


def find_seasons(dates: np.ndarray, span: Range, year: float) -> Preference:
    """Divide the year into seasons, within each of which the dates ``(n,)`` come at one rate."""
    if not spans_years(dates, year):
        return Preference(span.step)
    bins = min(round(year), _MOST_BINS)

    def bin_of(dates: np.ndarray) -> np.ndarray:
        return ((dates + 0.5) / year % 1 * bins).astype(int)

    grid = np.arange(span.ceil(span.low), span.high + 1, span.step)
    recorded = grid[(grid >= dates.min()) & (grid <= dates.max())]
    rows = np.bincount(bin_of(dates), minlength=bins)
    expected = np.bincount(bin_of(recorded), minlength=bins) * len(dates) / len(recorded)

    # The year is a circle, but the search needs a start. That is the bin at which the cumulative
    # count is furthest from an even rate, where a season most likely begins.
    first_bin = abs((rows - expected).cumsum()).argmax() + 1
    counts = np.roll(np.c_[rows, expected], -first_bin, axis=0)
    starts = [0, *change_points(counts * [1, _EVEN_ROWS])]
    if len(starts) == 1:
        return Preference(span.step)
    season_rows, season_expected = np.add.reduceat(counts, starts).T
    rates = (season_rows + UNSEEN_ROWS) / season_expected  # No season is impossible.
    weights = np.roll(rates.repeat(np.diff([*starts, bins])), first_bin)
    return Seasons(span.step, grid, weights[bin_of(grid)])
