"""What the shared layer sees of a long series' numbers. Each number at each time is a position.

The layer models a number's *error*, which is its distance from the linear forecast, in units of
the recent errors' size. It sees the number's past in units of its recent spread. So one layer can
serve columns and series of any level and size. The numbers at one time are drawn in turn.
"""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from triflow.envelope import Envelope
from triflow.positions import View
from triflow.series.courses import Courses
from triflow.series.lags import LAST, LEVEL, LEVEL_SPAN, SECOND_LAST, Lags
from triflow.series.linear import Linear
from triflow.series.memory import Memory, Smoother

MOST_NUMBERS = 128
# These smoothers remember the sizes of changes. A seasonal one may follow.
_SIZE_SMOOTHERS = [Smoother.mean(16), Smoother.lag(1), *map(Smoother.mean, (4, 96, 600, math.inf))]
_RECENT, _LATEST, _FAST, _SLOW, _SLOWER, _OVERALL = range(6)
_SEASONS_IN_A_SIZE = 8
# They remember these for each number.
_ERROR_SIZE, _DISTANCE, _ERROR, _IS_HOLE = range(4)
# A scale gives one of these shares to the recent errors' mean size, and one of the next to that of
# all errors so far. That keeps it from vanishing while a series is stuck. A slow mean has the rest.
_RECENT_SHARES = (0.0, 0.3, 0.6, 0.8)
_OVERALL_SHARES = (0.2, 0.4, 0.7, 1.0)
_SPREAD_SHARES = (0.4, 0.4, 0.2)  # A spread has these of the slow, slower and overall distances.
_PRIOR_ROWS = 2  # At a course's start, the typical size counts for so many rows.
_FLOOR = 0.01  # No size falls below this share of the typical one.
_CEILING = 2.0  # No scale exceeds the largest in training by more than this factor.
# A heavy tail times a large scale would make paths explode. So beyond this multiple of the largest
# error in training, the tail fades out, over this share of that reach.
_REACH, _FADING = 1.5, 0.2
# A number is *anchored* if its slow mean has at most this share of its variance. The layer then
# sees it in fixed units, which lets it learn a law that depends on the value itself.
_ANCHORED_VARIANCE = 0.1
_ANCHOR_SPAN = 96
# The layer sees each other number or channel, and which column it serves, if they are this few.
_FEW_NUMBERS, _FEW_CHANNELS, _FEW_COLUMNS = 8, 32, 32


class Recalled(NamedTuple):
    """What n rows know before their numbers are drawn.

    Attributes:
        channels: ``(n, k, c)``: the smoothers of all channels, of which the numbers are the first.
        sizes: ``(n, k', 4 d)``: those of the numbers' changes.
        ages: ``(n,)``: the rows that came before, in the same course.
        outside: ``(n, u)``: the clock, the constants and the context.
    """

    channels: np.ndarray
    sizes: np.ndarray
    ages: np.ndarray
    outside: np.ndarray


@dataclass(frozen=True)
class Numbers:
    """All that is fitted for d numbers, but for the layer. Arrays are ``(d,)``.

    Attributes:
        means: The numbers' means.
        spreads: Their mean distances from those.
        distances: Their typical distances from their levels.
        error_sizes: The typical sizes of their errors.
        is_slow: ``(k,)``: which smoothers are slow means.
        is_anchored: Whether each is seen in fixed units.
        scale_weights: ``(3, d)``: a scale's shares of the recent, slower and overall error sizes.
        ceilings: The greatest scales.
        largest_errors: The sizes of the largest errors in training.
    """

    linear: Linear
    means: np.ndarray
    spreads: np.ndarray
    distances: np.ndarray
    error_sizes: np.ndarray
    is_slow: np.ndarray
    is_anchored: np.ndarray
    scale_weights: np.ndarray
    ceilings: np.ndarray
    largest_errors: np.ndarray

    @classmethod
    def fitted(
        cls,
        courses: Courses,
        lags: Lags,
        present: np.ndarray,
        recalled: np.ndarray,
        count: int,
    ) -> "Numbers":
        """Fit the first ``count`` of the slots' channels ``(slots, c)``, given what they recall."""
        values = present[:, :count]
        means = np.nanmean(values, 0)
        spreads = np.nanmean(abs(values - means), 0)

        def typical(sizes: np.ndarray) -> np.ndarray:
            """Give the geometric mean of the courses' means, as they may differ a thousandfold."""
            is_seen = ~np.isnan(sizes) & (courses.ages > 0)[:, None]
            sums, counts = (
                np.add.reduceat(a, courses.starts)
                for a in (np.where(is_seen, sizes, 0), 1.0 * is_seen)
            )
            log_means = np.log(sums / counts.clip(1) + 1e-6 * spreads)
            return np.exp((counts * log_means).sum(0) / counts.sum(0).clip(1))

        changes = abs(values - recalled[:, LAST, :count])
        slow = Memory([Smoother.mean(_ANCHOR_SPAN)], len(courses.lengths), 2 * count)
        slow_means, slow_changes = np.hsplit(
            slow.run(
                courses.numbers,
                np.c_[values, np.where((courses.ages > 0)[:, None], changes, np.nan)],
            )[:, 0],
            2,
        )
        is_anchored = np.nanvar(slow_means, 0) < _ANCHORED_VARIANCE * np.nanvar(values, 0)
        sizes = _steadied(slow_changes, typical(changes), courses.ages)
        later = courses.ages > 0
        linear = Linear.fitted(recalled[later], present[later], means, sizes[later])

        distances = typical(abs(values - recalled[:, LEVEL, :count]))
        is_slow = np.array([smoother.rate < 1 / _ANCHOR_SPAN for smoother in lags.smoothers])
        blank = np.full(count, np.inf)
        numbers = cls(
            linear, means, spreads, distances, blank, is_slow, is_anchored, blank, blank, blank
        )
        errors = numbers.errors(recalled, present)
        largest_errors = np.nanmax(abs(errors), 0) + 1e-6 * spreads
        numbers = dataclasses.replace(
            numbers, error_sizes=typical(abs(errors)), largest_errors=largest_errors
        )
        memory = numbers.new_memory(lags, len(courses.lengths))
        sizes = memory.run(courses.numbers, numbers.changes(recalled, values, errors, courses.ages))

        # Each number takes the scale under which its errors are likeliest, as Laplace variables.
        pairs = itertools.product(_RECENT_SHARES, _OVERALL_SHARES)
        choices = np.array([[a, 1 - a - b, b] for a, b in pairs if a + b <= 1])
        losses, largest = [], []
        for weights in choices:
            trial = dataclasses.replace(numbers, scale_weights=weights[:, None])
            scales = trial.scales(sizes, courses.ages)
            losses.append(np.nansum((np.log(scales) + abs(errors) / scales)[later], 0))
            largest.append(scales.max(0))
        ceilings = _CEILING * np.max(largest, 0)
        return dataclasses.replace(
            numbers, scale_weights=choices[np.argmin(losses, 0)].T, ceilings=ceilings
        )

    def __len__(self) -> int:
        return len(self.means)

    def new_memory(self, lags: Lags, courses: int) -> Memory:
        """Give an empty memory for the result of ``changes``."""
        seasonal = [Smoother(season, 1 / _SEASONS_IN_A_SIZE) for season in lags.seasons[:1]]
        return Memory(_SIZE_SMOOTHERS + seasonal, courses, 4 * len(self))

    def errors(self, recalled: np.ndarray, present: np.ndarray) -> np.ndarray:
        """Give the errors ``(n, d)`` of known rows. That of a hole is NaN."""
        errors = present[:, : len(self)] - self.linear.forecast(recalled, present, self.means)
        for column in range(1, len(self)):
            errors[:, column] -= (
                np.nan_to_num(errors[:, :column]) @ self.linear.errors[:column, column]
            )
        return errors

    def changes(
        self, recalled: np.ndarray, values: np.ndarray, errors: np.ndarray, ages: np.ndarray
    ) -> np.ndarray:
        """Give what is remembered ``(n, 4 d)`` of how rows ``(n, d)`` differ from their past."""
        distances = abs(values - recalled[:, LEVEL, : len(self)])
        changes = np.hstack([abs(errors), distances, errors, np.isnan(values)])
        changes[ages == 0] = np.nan  # A first row has no past.
        return changes

    def scales(self, sizes: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Give the errors' scales ``(n, d)``. That of a first row is the whole spread."""
        error_sizes = self._of_kind(sizes, _ERROR_SIZE)
        mixed = (error_sizes[:, [_RECENT, _SLOWER, _OVERALL]] * self.scale_weights).sum(1)
        scales = _steadied(mixed, self.error_sizes, ages)
        return np.where(ages[:, None] > 0, np.minimum(scales, self.ceilings), self.spreads)

    def describe(self, recalled: Recalled) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give features ``(n, d, f)`` of the numbers' past, and centres and spreads ``(n, d)``."""
        channels, sizes, ages, outside = recalled
        count, past = len(self), channels[..., : len(self)]
        distances = self._of_kind(sizes, _DISTANCE)
        slow_distances = _SPREAD_SHARES @ distances[:, [_SLOW, _SLOWER, _OVERALL]]
        spreads = np.where(
            self.is_anchored, self.spreads, _steadied(slow_distances, self.distances, ages)
        )
        centres = np.where(self.is_anchored, self.means, past[:, LEVEL])

        scaled_past = (past - centres[:, None]) / spreads[:, None]
        # What changes only over the whole series would let the layer learn its past by heart.
        error_sizes = np.delete(self._of_kind(sizes, _ERROR_SIZE), _OVERALL, 1)
        both_sizes = np.hstack([error_sizes, distances[:, [_RECENT, _FAST, _SLOW]]])
        by_number = [
            scaled_past,
            np.log(np.nan_to_num(both_sizes / spreads[:, None], nan=1) + _FLOOR),
            np.nan_to_num(self._of_kind(sizes, _IS_HOLE)[:, [_LATEST, _FAST]]),
        ]
        if 1 < count <= _FEW_NUMBERS:
            by_number.append(np.broadcast_to(np.eye(count), (len(ages), count, count)))

        common = [outside, youth(ages)[:, None]]
        if 1 < count <= _FEW_NUMBERS:
            common += [scaled_past[:, LAST], scaled_past[:, LAST] - scaled_past[:, SECOND_LAST]]
        common.append(channels[:, LAST, count : count + _FEW_CHANNELS])
        for_all = np.hstack(common)[..., None].repeat(count, -1)
        features = np.concatenate([*by_number, for_all], 1, dtype=np.float32)
        return features.transpose(0, 2, 1), centres, spreads

    def _of_kind(self, sizes: np.ndarray, kind: int) -> np.ndarray:
        return sizes[..., kind * len(self) : (kind + 1) * len(self)]

    def to_config(self) -> dict[str, Any]:
        arrays = {name: a.tolist() for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        return arrays | {"linear": [a.tolist() for a in self.linear]}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Numbers":
        fields: dict[str, Any] = {
            name: np.array(a) for name, a in config.items() if name != "linear"
        }
        linear = Linear(*map(np.array, config["linear"]))
        return cls(linear, **fields)


class Moment:
    """The numbers of n rows, as a neighbourhood whose positions are the columns.

    Args:
        present: The rows' channels ``(n, c)``. Of the numbers, those that are NaN are to be drawn.
        ends: ``(2, n, d)``: the least and the greatest value that a draw may have.
    """

    def __init__(
        self,
        numbers: Numbers,
        recalled: Recalled,
        present: np.ndarray,
        ends: np.ndarray | None = None,
    ) -> None:
        self.numbers = numbers
        self.ends = ends
        self.values = present[:, : len(numbers)].copy()
        self.other_channels = np.nan_to_num(present[:, len(numbers) :][:, :_FEW_CHANNELS])
        self.last = recalled.channels[:, LAST]
        self.last_errors = np.nan_to_num(
            numbers._of_kind(recalled.sizes, _ERROR)[:, [_LATEST, _FAST]]
        )
        self.forecasts = numbers.linear.forecast(recalled.channels, present, numbers.means)
        self.scales = numbers.scales(recalled.sizes, recalled.ages)
        features, self.centres, self.spreads = numbers.describe(recalled)
        # What a layer learns from slow means is mostly chance, and would add up along a path.
        self.features = np.delete(features, np.flatnonzero(numbers.is_slow), -1)
        self.contexts: list[torch.Tensor] = []
        self.errors = np.full_like(self.values, np.nan)

    def look(self, column: int) -> View:
        """Give the view ``(n, ...)`` from a column. The earlier ones must have been revealed."""
        weights, errors = self.numbers.linear.errors[:column, column], self.errors[:, :column]
        is_hole, known_errors = np.isnan(errors), np.nan_to_num(errors)
        shift = known_errors @ weights
        location = self.forecasts[:, column] + shift
        # What an earlier hole would have explained adds to the variance.
        unexplained = (is_hole * self.scales[:, :column] ** 2) @ weights**2
        scale = np.sqrt(self.scales[:, column] ** 2 + unexplained)
        shock = abs(known_errors / self.scales[:, :column]).sum(1) / max(column, 1)

        centre, spread = self.centres[:, column], self.spreads[:, column]
        now = [
            (location - centre) / spread,
            np.log(scale / spread),
            *(
                np.array([self.last[:, column] - location, shift, *self.last_errors[..., column].T])
                / scale
            ),
            shock,
        ]
        if 1 < len(self.numbers) <= _FEW_NUMBERS:
            earlier = np.nan_to_num((self.values - self.centres) / self.spreads)
            earlier[:, column:] = 0
            now += [*earlier.T[:-1]]
        pieces = [self.features[:, column], np.transpose(now), self.other_channels]
        context = np.concatenate(pieces, 1, dtype=np.float32)
        self.location = location
        self.contexts.append(torch.from_numpy(context))
        tensors = map(torch.from_numpy, (context, location[:, None], scale[:, None]))
        reach = _REACH * float(self.numbers.largest_errors[column])
        return View(*tensors, Envelope(-reach, reach, _FADING * reach, _FADING * reach))  # type: ignore[call-arg,arg-type]

    def reveal(self, column: int, values: torch.Tensor | None = None) -> None:
        """Fill the column's holes with draws, if there are any, and note its errors."""
        if values is not None and self.ends is not None:
            drawn = values[:, 0].numpy().clip(*self.ends[..., column])
            np.copyto(self.values[:, column], drawn, where=np.isnan(self.values[:, column]))
        self.errors[:, column] = self.values[:, column] - self.location


def youth(ages: np.ndarray) -> np.ndarray:
    """Give a feature that is 1 in a course's first row, and 0 once its smoothers have settled."""
    return (1 / (1 + ages) - 1 / LEVEL_SPAN).clip(0)


def _steadied(sizes: np.ndarray, typical: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """Pull sizes ``(n, d)`` that rest on few rows towards the typical ones, and away from 0."""
    ratios = np.nan_to_num(sizes / typical, nan=1) + _FLOOR
    return typical * ratios ** (ages / (ages + _PRIOR_ROWS))[:, None]
