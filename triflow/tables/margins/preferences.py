"""Which values of its grid a column prefers, in a pattern that repeats along the grid.

A margin's segments follow the slow changes of a column's density. They are too few to follow round
numbers or seasons, so each segment shares its probability among its values as a ``Preference``
says. ``precisions.py`` and ``seasons.py`` each find one kind.
"""

import math

import numpy as np
from scipy.special import rel_entr, xlogy

from triflow.tables.privacy.persons import FEWEST_PERSONS


class Preference:
    """How much a column favours some values over their neighbours. This base class favours none.

    Attributes:
        step: The step of the column's grid, or 0 if it has none.
        grids: Ascending coarser steps, whose multiples are preferred.
        origin: The value from which those multiples count.
        changes: The ascending values at which the pattern changes, as at the start of a season.
    """

    grids = changes = np.zeros(0)
    origin = 0.0

    def __init__(self, step: float) -> None:
        self.step = step

    def weight(self, first: np.ndarray | float, last: np.ndarray | float) -> np.ndarray:
        """Return the unnormalised probability of all values from ``first`` to ``last``.

        It is scaled so that, without any preference, it is the length that those values cover.
        """
        return np.asarray(last - first + self.step)

    def spacings(self, values: np.ndarray) -> np.ndarray | float:
        """Return the step that each value ``(n,)`` seems to have been rounded to."""
        return self.step

    def bonuses(self, values: np.ndarray) -> np.ndarray:
        """Return the extra weight ``(grids, n)`` of each grid's points near these values."""
        return np.zeros((0, len(values)))


def binomial_gain(hits: np.ndarray, trials: float, expected: np.ndarray) -> np.ndarray:
    """Return the binomial log-likelihood ratio of the observed hit rate to the expected one."""
    return rel_entr(hits, expected) + rel_entr(trials - hits, trials - expected)


def change_points(counts: np.ndarray) -> list[int]:
    """Find the bins at which the shares of the classes change, in counts ``(bins, classes)``.

    This is binary segmentation (Scott and Knott 1974): a run is cut where that gains the most
    likelihood, if the gain is more than the best of so many cuts would have by chance.

    Examples:
        >>> change_points(np.array([[30, 1], [28, 2], [2, 30], [1, 29]]))
        [2]
    """
    total = counts.sum(0)
    before = counts.cumsum(0)[:-1]
    after = total - before
    gains = _log_likelihood(before) + _log_likelihood(after) - _log_likelihood(total)
    # The shares on each side are stored, so neither may be those of a few persons.
    gains[np.minimum(before.sum(1), after.sum(1)) < FEWEST_PERSONS] = 0
    bins, classes = counts.shape
    if gains.max(initial=0) <= 2 + classes + math.log(bins) / 2:
        return []
    cut = int(gains.argmax()) + 1
    later = [cut + index for index in change_points(counts[cut:])]
    return [*change_points(counts[:cut]), cut, *later]


def _log_likelihood(counts: np.ndarray) -> np.ndarray:
    """Return the multinomial log-likelihood of counts ``(..., classes)`` under their shares."""
    totals = counts.sum(-1)
    return xlogy(counts, counts).sum(-1) - xlogy(totals, totals)
