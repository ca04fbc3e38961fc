"""Choose from the data which lags, seasons and moving means a series remembers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from triflow.series.memory import Smoother

LONGEST_SEASON = 400
_FARTHEST_LAG = 2000  # Autocorrelations are taken up to here, and up to half of the length.
_MOST_COURSES = 200
# A season or a lag must stand out by so many standard errors, as hundreds are tried.
_SIGNIFICANCE = 4.5
_NEAR_LAGS, _FARTHEST_PLAIN_LAG, _MOST_FURTHER_LAGS = 3, 48, 5
_MOST_SEASONS_IN_A_SEASON = 31
LEVEL_SPAN = 24  # The moving mean with this span is a series' *level*.
_MEAN_SPANS = (6, 96, 384, 1536)
_SEASONS_IN_A_MEAN, _SEASONS_IN_A_SLOW_MEAN = 4, 16
# These are the places of three smoothers that every series has.
LAST, SECOND_LAST, LEVEL = 0, 1, 2


class Lags(NamedTuple):
    """What was found in the data. All count in steps.

    Attributes:
        lags: The earlier rows that are seen one by one.
        seasons: Up to two periods, of which the second is a multiple of the first.
        spans: Those of the moving means besides the level.
    """

    lags: Sequence[int] = (1, 2)
    seasons: Sequence[int] = ()
    spans: Sequence[int] = (3,)

    @classmethod
    def found(cls, courses: list[np.ndarray]) -> "Lags":
        """Search the numbers ``(length, d)`` of regular series. NaN is a hole."""
        courses = sorted(courses, key=len)[-_MOST_COURSES:]
        length = len(courses[len(courses) // 2])
        farthest = min(length // 2, _FARTHEST_LAG)
        # Changes show a season that a trend would drown.
        changes = [np.diff(course, axis=0) for course in courses]
        seasons = _seasons(*_autocorrelations(changes, farthest))
        lags = {*range(1, _NEAR_LAGS + 1), *seasons}
        lags |= {season + 1 for season in seasons[:1]}
        correlations, errors = _autocorrelations(courses, min(length // 8, _FARTHEST_PLAIN_LAG))
        lags |= {*_further_lags(correlations, errors, lags)}
        return cls(sorted(lags), seasons, [span for span in _MEAN_SPANS if span <= 2 * length])

    @property
    def smoothers(self) -> list[Smoother]:
        """They begin with ``LAST``, ``SECOND_LAST`` and ``LEVEL``. The most useful come first."""
        smoothers = [Smoother.lag(1), Smoother.lag(2), Smoother.mean(LEVEL_SPAN)]
        seasonal = [Smoother(season, 1 / _SEASONS_IN_A_MEAN) for season in self.seasons]
        slow = [Smoother(season, 1 / _SEASONS_IN_A_SLOW_MEAN) for season in self.seasons[:1]]
        # With these, a linear forecast can tell how unusual the last value was for its phase.
        delayed = [smoother._replace(delay=1) for smoother in (*slow, *seasonal)]
        lags = [Smoother.lag(lag) for lag in self.lags if lag > 2]
        return [*smoothers, *seasonal, *slow, *map(Smoother.mean, self.spans), *lags, *delayed]


def _autocorrelations(courses: list[np.ndarray], farthest: int) -> tuple[np.ndarray, np.ndarray]:
    """Give those of each column's ranks ``(farthest + 1, d)``, and standard errors ``(d,)``."""
    products, counts = 0.0, 0
    for course in courses:
        ranks = scipy.stats.rankdata(course, axis=0, nan_policy="omit")
        seen = (~np.isnan(course)).sum(0)
        centred = np.nan_to_num(ranks / (seen + 1) - 0.5)
        spectrum = scipy.fft.rfft(centred, len(course) + farthest + 1, axis=0)
        products += scipy.fft.irfft(abs(spectrum) ** 2, len(course) + farthest + 1, axis=0)[
            : farthest + 1
        ]
        counts += seen
    sums = np.asarray(products)
    return sums / sums[0].clip(1e-9), np.maximum(counts, 1) ** -0.5


def _seasons(correlations: np.ndarray, errors: np.ndarray) -> list[int]:
    """Find the period at whose multiples the correlations are highest, and then a longer one."""

    def best_of(periods: range, expected: np.ndarray | float) -> list[int]:
        scores = {}
        for period in periods:
            excess = correlations[period::period] - expected
            scores[period] = excess.sum(0) / len(excess) ** 0.5 / errors
        best = max(scores, key=lambda period: scores[period].mean(), default=None)
        return [best] if best and scores[best].max() > _SIGNIFICANCE else []

    longest = min(LONGEST_SEASON, (len(correlations) - 1) // 2)
    seasons = best_of(range(2, longest + 1), 0)
    for first in seasons[:1]:
        multiples = range(2 * first, min(longest, _MOST_SEASONS_IN_A_SEASON * first) + 1, first)
        seasons += best_of(multiples, correlations[first::first].mean(0))
    return seasons


def _further_lags(correlations: np.ndarray, errors: np.ndarray, taken: set[int]) -> list[int]:
    """Give the strongest other lags of each column's long autoregression (Yule and Walker)."""
    if len(correlations) <= _NEAR_LAGS + 1:
        return []
    scores = np.zeros(len(correlations) - 1)
    for column, error in zip(correlations.T, errors, strict=True):
        # The ridge keeps the equations of a constant column, or of a pure wave, solvable.
        weights = scipy.linalg.solve_toeplitz(np.r_[column[0] + 1e-3, column[1:-1]], column[1:])
        scores = np.maximum(scores, abs(weights) / error)
    strongest = [int(lag) + 1 for lag in np.argsort(-scores) if scores[lag] > _SIGNIFICANCE]
    return [lag for lag in strongest if lag not in taken][:_MOST_FURTHER_LAGS]
