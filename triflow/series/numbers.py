"""What the shared layer sees of a long series' numbers. Each number at each time is a position.

The layer models a number's *error*, which is its distance from the linear forecast, in units of a
local scale. It sees the number's past in units of a local spread. So one layer can serve columns
and series of any level and size. The numbers at one time are drawn in turn.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from triflow.positions import View
from triflow.series.courses import Courses
from triflow.series.lags import LAST, LEVEL, LEVEL_SPAN, SECOND_LAST, Lags
from triflow.series.linear import Linear
from triflow.series.memory import Memory, Smoother
from triflow.series.sizes import Changes, Sizes, steadied, typical_size

MOST_NUMBERS = 128
_SLOW_SPAN = 96
# A number is *anchored* if its slow mean has at most this share of its variance. The layer then
# sees it in fixed units, which lets it learn a law that depends on the value itself.
_ANCHORED_VARIANCE = 0.1
_LEAST_SIZE = 1e-6  # As a share of a number's spread. A line or a wave has no errors at all.
_FIRST_REACH = 20  # A course's first row may lie so many spreads from the mean.
# If the numbers are this few, the layer sees all of them, and which one it serves.
_FEW_NUMBERS = 8
_MOST_OTHER_CHANNELS = 32


class Recalled(NamedTuple):
    """What n rows know before their numbers are drawn.

    Attributes:
        channels: ``(n, k, c)``: the smoothers of all channels, of which the numbers are the first.
        changes: ``(n, k', 4 d)``: those of the numbers' ``Changes``.
        ages: ``(n,)``: the rows that came before, in the same course.
        outside: ``(n, u)``: the clock, the constants and the context.
    """

    channels: np.ndarray
    changes: np.ndarray
    ages: np.ndarray
    outside: np.ndarray


class Numbers(NamedTuple):
    """All that is fitted for d numbers, but for the layer.

    Attributes:
        spreads: ``(d,)``: the numbers' mean distances from their means.
        is_anchored: ``(d,)``: whether each is seen in fixed units.
        is_slow: ``(k,)``: which smoothers are slower than the slow mean.
    """

    linear: Linear
    sizes: Sizes
    spreads: np.ndarray
    is_anchored: np.ndarray
    is_slow: np.ndarray

    @classmethod
    def fitted(
        cls,
        courses: Courses,
        lags: Lags,
        present: np.ndarray,
        recalled: np.ndarray,
        grids: np.ndarray,
    ) -> "Numbers":
        """Fit the first d of the slots' channels ``(slots, c)``, given what they recall.

        ``grids`` ``(d,)`` has the spacing of each number's values, or 0.
        """
        count = len(grids)
        values, has_past = present[:, :count], courses.ages > 0
        means = np.nanmean(values, 0)
        spreads = np.nanmean(abs(values - means), 0)
        least = _LEAST_SIZE * spreads + grids / 4  # That is the mean error of rounding.

        def slow_mean(of: np.ndarray) -> np.ndarray:
            memory = Memory([Smoother.mean(_SLOW_SPAN)], len(courses.lengths), count)
            return memory.run(courses.of_slots, of)[:, 0]

        # Until there are errors, the size of the steps has to weight the rows.
        steps = np.where(has_past[:, None], values - recalled[:, LAST, :count], np.nan)
        step_sizes = steadied(
            slow_mean(abs(steps)), typical_size(steps, courses, least), courses.ages
        )
        linear = Linear.fitted(recalled[has_past], present[has_past], means, step_sizes[has_past])
        errors, from_level = (
            linear.errors_of(recalled, present),
            values - recalled[:, LEVEL, :count],
        )
        return cls(
            linear=linear,
            sizes=Sizes.fitted(courses, lags, errors, from_level, least),
            spreads=spreads,
            is_anchored=np.nanvar(slow_mean(values), 0) < _ANCHORED_VARIANCE * np.nanvar(values, 0),
            is_slow=np.array([smoother.rate < 1 / _SLOW_SPAN for smoother in lags.smoothers]),
        )

    @property
    def width(self) -> int:
        """The number d of numbers."""
        return len(self.spreads)

    @property
    def are_few(self) -> bool:
        """Whether there are others, and so few that the layer sees each."""
        return 1 < self.width <= _FEW_NUMBERS

    @property
    def signed_features(self) -> int:
        """How many leading features would change their sign if the series were upside down."""
        return len(self.is_slow) + 2 * self.width * self.are_few

    def changes(
        self, recalled: np.ndarray, present: np.ndarray, errors: np.ndarray, ages: np.ndarray
    ) -> np.ndarray:
        """Give the channels of the ``Changes`` in known rows ``(n, c)`` with these errors."""
        from_level = (present - recalled[:, LEVEL])[:, : self.width]
        return Changes.of(errors, from_level, ages)

    def describe(self, recalled: Recalled) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give features ``(n, d, f)`` of the numbers' past, and centres and spreads ``(n, d)``.

        The first k features are the smoothers.
        """
        past, others = np.split(recalled.channels, [self.width], -1)
        changes, ages = Changes.unpack(recalled.changes), recalled.ages
        centres = np.where(self.is_anchored, self.linear.means, past[:, LEVEL])
        spreads = np.where(self.is_anchored, self.spreads, self.sizes.spreads(changes, ages))
        scaled = (past - centres[:, None]) / spreads[:, None]

        def for_all(*features: np.ndarray) -> np.ndarray:
            return np.hstack(features)[..., None].repeat(self.width, -1)

        signed = [scaled]
        unsigned = [
            changes.features(spreads),
            for_all(recalled.outside, youth(ages)[:, None], others[:, LAST, :_MOST_OTHER_CHANNELS]),
        ]
        if self.are_few:
            signed.append(for_all(scaled[:, LAST], scaled[:, LAST] - scaled[:, SECOND_LAST]))
            unsigned.append(np.tile(np.eye(self.width), (len(ages), 1, 1)))
        features = np.concatenate([*signed, *unsigned], 1, dtype=np.float32)
        return features.transpose(0, 2, 1), centres, spreads

    def to_config(self) -> list[Any]:
        linear, sizes, *arrays = self
        return [[array.tolist() for array in group] for group in (linear, sizes, arrays)]

    @classmethod
    def from_config(cls, config: list[Any]) -> "Numbers":
        linear, sizes, arrays = (map(np.array, group) for group in config)
        return cls(Linear(*linear), Sizes(*sizes), *arrays)


class Moment:
    """The numbers of n rows, as a neighbourhood whose positions are the columns.

    Args:
        present: The rows' channels ``(n, c)``. Of the numbers, those that are NaN may be drawn.
        finish: Given a column and its draws ``(n,)``, it bounds and rounds them.

    Attributes:
        values: The numbers ``(n, d)``, with the draws so far.
        contexts: What the layer has seen ``(n, c)`` from each column so far.
    """

    def __init__(
        self,
        numbers: Numbers,
        recalled: Recalled,
        present: np.ndarray,
        finish: Callable[[int, np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self.numbers = numbers
        self.finish = finish
        self.values, others = np.split(present.copy(), [numbers.width], -1)
        self.others = np.nan_to_num(others[:, :_MOST_OTHER_CHANNELS])
        self.errors = np.full_like(self.values, np.nan)
        self.contexts: list[torch.Tensor] = []

        changes = Changes.unpack(recalled.changes)
        self.last_values = recalled.channels[:, LAST]
        self.last_errors = changes.last_errors
        self.locations = numbers.linear.forecast(recalled.channels, present)
        self.scales, self.reaches = numbers.sizes.scales(changes, recalled.ages)
        self.scales[recalled.ages == 0] = numbers.spreads
        self.reaches[recalled.ages == 0] = _FIRST_REACH * numbers.spreads
        features, self.centres, self.spreads = numbers.describe(recalled)
        # What a layer learns from slower means is mostly chance, and would add up along a path.
        self.features = np.delete(features, np.flatnonzero(numbers.is_slow), -1)

    def look(self, column: int) -> View:
        """Give the view ``(n, ...)`` from a column, once. The earlier ones must be revealed."""
        weights = self.numbers.linear.errors[:column, column]
        errors, earlier_scales = self.errors[:, :column], self.scales[:, :column]
        shift = np.nan_to_num(errors) @ weights
        self.locations[:, column] += shift
        location = self.locations[:, column]
        # What an earlier hole would have explained adds to the variance.
        unexplained = (np.isnan(errors) * earlier_scales**2) @ weights**2
        scale = np.sqrt(self.scales[:, column] ** 2 + unexplained)

        spread = self.spreads[:, column]
        features = [
            (location - self.centres[:, column]) / spread,
            np.log(scale / spread),
            (self.last_values[:, column] - location) / scale,
            shift / scale,
            self.last_errors[..., column] / scale[:, None],
            np.nansum(abs(errors / earlier_scales), 1) / max(column, 1),  # Shocks come together.
            self.others,
        ]
        if self.numbers.are_few:
            earlier = np.nan_to_num((self.values - self.centres) / self.spreads)[:, :-1]
            features.append(earlier * (np.arange(earlier.shape[1]) < column))
        context = np.column_stack([self.features[:, column], *features]).astype(np.float32)
        self.contexts.append(torch.from_numpy(context))
        by_row = (torch.from_numpy(a[:, None]) for a in (location, scale, self.reaches[:, column]))
        return View(self.contexts[-1], *by_row)

    def reveal(self, column: int, values: torch.Tensor | None = None) -> None:
        """Fill the column's holes with any draws, and note its errors."""
        if values is not None and self.finish:
            drawn = self.finish(column, values[:, 0].numpy())
            np.copyto(self.values[:, column], drawn, where=np.isnan(self.values[:, column]))
        self.errors[:, column] = self.values[:, column] - self.locations[:, column]


def youth(ages: np.ndarray) -> np.ndarray:
    """Give a feature that is about 1 in a course's first row, and 0 once its level has settled."""
    return (1 / (1 + ages) - 1 / LEVEL_SPAN).clip(0)
