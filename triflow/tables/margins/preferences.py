"""Which values of its grid a column prefers, in a pattern that repeats along the grid.

A margin's segments follow the slow changes of a column's density. They are too few to follow round
numbers or seasons, so each segment shares its mass among its values as a ``Preference`` says.
"""

import math

import numpy as np
from scipy.special import xlogy

from triflow.tables.schema.text import FEWEST_PERSONS


class Preference:
    """How much a column favours some values over their neighbours. This base class favours none.

    Attributes:
        step: The step of the column's grid, or 0 if it has none.
        grids: Coarser steps, whose multiples are preferred.
        origin: The value from which those count.
        changes: The ascending values from which on the preference is another.
    """

    def __init__(self, step: float) -> None:
        self.step = step
        self.grids = np.zeros(0)
        self.origin = 0.0
        self.changes = np.zeros(0)

    def weight(self, first: np.ndarray | float, last: np.ndarray | float) -> np.ndarray:
        """The total preference from first to last. On average it is the length covered."""
        return np.asarray(last - first + self.step)

    def spacings(self, values: np.ndarray) -> np.ndarray:
        """The step that each value seems to have been rounded to."""
        return np.full(len(values), self.step)

    def bonuses(self, values: np.ndarray) -> np.ndarray:
        """``(grids, n)``: near each value, the extra weight of a grid's points, in plain values."""
        return np.zeros((0, len(values)))


def change_points(counts: np.ndarray) -> list[int]:
    """The places at which the shares of some classes change, in a table ``(places, classes)``.

    By binary segmentation (Scott and Knott 1974): a run is cut where that gains the most
    likelihood, if the gain is more than the best of so many cuts would have by chance.
    """
    before = counts.cumsum(0)[:-1]
    after = counts.sum(0) - before
    gains = _log_likelihood(before) + _log_likelihood(after) - _log_likelihood(counts.sum(0))
    gains[np.minimum(before.sum(1), after.sum(1)) < FEWEST_PERSONS] = 0
    by_chance = 2 + counts.shape[1] + math.log(len(counts)) / 2
    if gains.max(initial=0) <= by_chance:
        return []
    cut = int(gains.argmax()) + 1
    later = [cut + place for place in change_points(counts[cut:])]
    return [*change_points(counts[:cut]), cut, *later]


def _log_likelihood(counts: np.ndarray) -> np.ndarray:
    """That of counts ``(..., classes)`` under their own shares."""
    totals = counts.sum(-1)
    return xlogy(counts, counts).sum(-1) - xlogy(totals, totals)
