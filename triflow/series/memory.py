"""What a course remembers of its past: lags, moving means and seasonal means, as one mechanism.

A ``Smoother`` keeps one exponential moving mean for each phase of its period (Winters 1960). With a
period of 1 that is a plain moving mean, and with a rate of 1 it is a lag. It skips holes. A
*channel* is one sequence of numbers that is remembered, such as a column or a category's indicator.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Smoother(NamedTuple):
    """A moving mean of every ``period``-th value, read ``delay`` phases before the present one."""

    period: int
    rate: float
    delay: int = 0

    @classmethod
    def lag(cls, steps: int) -> "Smoother":
        return cls(steps, 1.0)

    @classmethod
    def mean(cls, span: float) -> "Smoother":
        return cls(1, 1 / span)


class Memory:
    """The state of some smoothers, for each of so many courses and channels.

    The first smoother stands in for any that has seen nothing yet. If it has not either, the result
    is NaN.

    Examples:
        >>> memory = Memory([Smoother.lag(1), Smoother.lag(2), Smoother.mean(100)], 1, 1)
        >>> _ = memory.run(np.zeros(3, int), np.array([[1.0], [2.0], [6.0]]))
        >>> memory.recall().ravel().tolist()
        [6.0, 2.0, 3.0]
    """

    def __init__(self, smoothers: Sequence[Smoother], courses: int, channels: int) -> None:
        self.smoothers = np.array(smoothers, float)
        slots = sum(smoother.period for smoother in smoothers)
        self.state = np.full((slots, courses, channels), np.nan)
        self.ages = np.zeros(courses, np.int64)

    def run(self, courses: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Go through rows ``(n, channels)``, and give what each recalls ``(n, k, channels)``."""
        return self._advance(courses, values, len(courses))

    def recall(self) -> np.ndarray:
        """Give what each course's next row recalls ``(courses, k, channels)``."""
        count = len(self.ages)
        return self._advance(np.arange(count), self.state[0, :0], count)

    def remember(self, values: np.ndarray) -> None:
        """Add one row ``(courses, channels)`` to each course."""
        self._advance(np.arange(len(values)), values, 0)

    def take(self, courses: np.ndarray) -> "Memory":
        """Give a copy with these courses, which may repeat."""
        taken = copy.copy(self)
        taken.state, taken.ages = self.state.take(courses, 1), self.ages[courses]
        return taken

    def _advance(self, courses: np.ndarray, values: np.ndarray, rows: int) -> np.ndarray:
        from triflow.kernels.smoothers import advance  # Numba is slow to import.

        recalled = np.empty((rows, len(self.smoothers), self.state.shape[2]))
        values = np.array(values, float, order="C").reshape(len(values), self.state.shape[2])
        advance(self.state, self.ages, self.smoothers, courses.astype(np.int64), values, recalled)
        np.copyto(recalled, recalled[:, :1].copy(), where=np.isnan(recalled))
        return recalled
