"""The local scaling of a series' numbers: how large their recent errors and swings have been.

A number's *error* is its distance from the linear forecast, and its *swing* that from its level.
Moving means of their sizes give a *scale* for the next error, and a *spread* for the number's past.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from triflow.series.courses import Courses
from triflow.series.lags import Lags
from triflow.series.memory import Memory, Smoother

# These smoothers remember the changes. A seasonal one may follow.
_SMOOTHERS = [Smoother.mean(16), Smoother.lag(1), *map(Smoother.mean, (4, 96, 600, math.inf))]
_RECENT, _LATEST, _FAST, _SLOW, _SLOWER, _OVERALL = range(6)
_SEASONS_IN_A_MEAN = 8
# A scale gives one of these shares to the recent errors' mean size, and one of the next to that of
# all errors so far. That keeps it from vanishing while a series is stuck. A slow mean has the rest.
_RECENT_SHARES = (0.0, 0.3, 0.6, 0.8)
_OVERALL_SHARES = (0.2, 0.4, 0.7, 1.0)
_SPREAD_SHARES = (0.4, 0.4, 0.2)  # A spread has these of the slow, slower and overall swings.
_PRIOR_ROWS = 2  # At a course's start, the typical size counts for so many rows.
_FLOOR = 0.01  # No size falls below this share of the typical one.
# A heavy tail times a large scale would make paths explode. So a scale stays below this multiple of
# the largest in training, and an error's tail fades out beyond the next multiple of the largest.
_CEILING, _REACH = 2.0, 1.5


class Changes(NamedTuple):
    """What is remembered of d numbers: values ``(n, d)``, or their smoothers ``(n, k, d)``."""

    error_sizes: np.ndarray
    swings: np.ndarray
    errors: np.ndarray
    holes: np.ndarray

    @classmethod
    def of(cls, errors: np.ndarray, from_level: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Give the channels ``(n, 4 d)`` of some rows. A course's first row has none."""
        channels = np.hstack(cls(abs(errors), abs(from_level), errors, np.isnan(errors)))
        channels[ages == 0] = np.nan
        return channels

    @classmethod
    def unpack(cls, channels: np.ndarray) -> "Changes":
        return cls(*np.split(channels, len(cls._fields), -1))

    @classmethod
    def new_memory(cls, lags: Lags, courses: int, numbers: int) -> Memory:
        seasonal = [Smoother(season, 1 / _SEASONS_IN_A_MEAN) for season in lags.seasons[:1]]
        return Memory(_SMOOTHERS + seasonal, courses, len(cls._fields) * numbers)

    def features(self, spreads: np.ndarray) -> np.ndarray:
        """Give ``(n, f, d)``: the sizes' logs in units of the spreads, and the recent holes."""
        # What changes only over the whole series would let a layer learn its past by heart.
        error_sizes = np.delete(self.error_sizes, _OVERALL, 1)
        sizes = np.hstack([error_sizes, self.swings[:, [_RECENT, _FAST, _SLOW]]])
        ratios = np.nan_to_num(sizes / spreads[:, None], nan=1)
        return np.hstack([np.log(ratios + _FLOOR), np.nan_to_num(self.holes[:, [_LATEST, _FAST]])])

    @property
    def last_errors(self) -> np.ndarray:
        """The last error and the mean of the last few ``(n, 2, d)``."""
        return np.nan_to_num(self.errors[:, [_LATEST, _FAST]])


class Sizes(NamedTuple):
    """What training showed of the sizes of d numbers. Arrays are ``(d,)``.

    Attributes:
        errors: The typical sizes of their errors.
        swings: Those of their swings.
        shares: ``(3, d)``: a scale's shares of the recent, slower and overall error sizes.
        largest_scales: The largest scales.
        largest_errors: The sizes of the largest errors.
        least: What is added to every scale, since no error is finer than a number's grid.
    """

    errors: np.ndarray
    swings: np.ndarray
    shares: np.ndarray
    largest_scales: np.ndarray
    largest_errors: np.ndarray
    least: np.ndarray

    @classmethod
    def fitted(
        cls,
        courses: Courses,
        lags: Lags,
        errors: np.ndarray,
        from_level: np.ndarray,
        least: np.ndarray,
    ) -> "Sizes":
        """Fit them to all slots ``(slots, d)``. No typical size is below ``least``."""
        memory = Changes.new_memory(lags, len(courses.lengths), errors.shape[1])
        recalled = Changes.unpack(
            memory.run(courses.of_slots, Changes.of(errors, from_level, courses.ages))
        )
        has_past = courses.ages > 0
        typical_errors = typical_size(errors, courses, least)

        # Each number takes the shares under which its errors are likeliest, as Laplace variables.
        pairs = itertools.product(_RECENT_SHARES, _OVERALL_SHARES)
        choices = np.array([[a, 1 - a - b, b] for a, b in pairs if a + b <= 1])
        losses, largest = [], []
        for shares in choices:
            scales = _mixed(recalled, shares[:, None], typical_errors, courses.ages) + least
            losses.append(np.nansum((np.log(scales) + abs(errors) / scales)[has_past], 0))
            largest.append(scales[has_past].max(0))
        return cls(
            errors=typical_errors,
            swings=typical_size(from_level, courses, least),
            shares=choices[np.argmin(losses, 0)].T,
            largest_scales=np.max(largest, 0),
            largest_errors=np.nanmax(abs(errors[has_past]), 0, initial=0) + 2 * least,
            least=least,
        )

    def scales(self, recalled: Changes, ages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the scales ``(n, d)`` of the next errors, and the reaches at which their tails fade.

        Both limits widen for a series whose errors have long been larger than those in training.
        """
        lasting = recalled.error_sizes[:, [_SLOWER, _OVERALL]].max(1)
        growth = np.fmax(lasting / self.errors, 1)
        scales = _mixed(recalled, self.shares, self.errors, ages) + self.least
        ceilings = _CEILING * growth * self.largest_scales
        return np.minimum(scales, ceilings), _REACH * growth * self.largest_errors

    def spreads(self, recalled: Changes, ages: np.ndarray) -> np.ndarray:
        """Give the spreads ``(n, d)`` of the numbers' recent past."""
        swings = _SPREAD_SHARES @ recalled.swings[:, [_SLOW, _SLOWER, _OVERALL]]
        return steadied(swings, self.swings, ages)


def typical_size(changes: np.ndarray, courses: Courses, least: np.ndarray) -> np.ndarray:
    """Give the geometric mean ``(d,)`` of the courses' mean sizes, which may differ widely."""
    is_seen = ~np.isnan(changes) & (courses.ages > 0)[:, None]
    sums = np.add.reduceat(np.where(is_seen, abs(changes), 0), courses.starts)
    counts = np.add.reduceat(is_seen.astype(float), courses.starts)
    log_means = np.log(sums / counts.clip(1) + least)
    return np.exp((counts * log_means).sum(0) / counts.sum(0).clip(1))


def steadied(sizes: np.ndarray, typical: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """Pull sizes ``(n, d)`` that rest on few rows towards the typical ones, and away from 0."""
    ratios = np.nan_to_num(sizes / typical, nan=1) + _FLOOR
    return typical * ratios ** (ages / (ages + _PRIOR_ROWS))[:, None]


def _mixed(
    recalled: Changes, shares: np.ndarray, typical: np.ndarray, ages: np.ndarray
) -> np.ndarray:
    means = recalled.error_sizes[:, [_RECENT, _SLOWER, _OVERALL]]
    return steadied((means * shares).sum(1), typical, ages)
