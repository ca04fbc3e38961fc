"""A column whose values were rounded to several grids, such as ages in years and in months.

A value first chooses its grid, with chances that depend on its size, and then a point of that grid.
"""

import itertools

import numpy as np
from scipy.special import rel_entr

from triflow.tables.margins.preferences import Preference, change_points
from triflow.tables.schema.text import FEWEST_PERSONS

# The steps that people round to: decimal ones, and those of the calendar and the clock.
_DECIMAL_STEPS = [digits * 10**power for digits in (1, 2, 5, 25) for power in range(15)]
_CLOCK_SECONDS = [60 * minutes for minutes in (1, 5, 10, 15, 30, 60, 1440)]
_USUAL_STEPS = np.unique(
    [*_DECIMAL_STEPS, 3, 6, 7, 12, 15, 30, *_CLOCK_SECONDS, *(10**6 * s for s in _CLOCK_SECONDS)]
)
_LEAST_GAIN = 10.0  # nats; the best of all those steps seldom gains half as much by chance
_MOST_VALUES = 5000  # that the search for grids looks at
_MOST_COUNTED = 4  # rows of one value, in that search
_USUAL_ENDING = 0.1  # of the distinct values
_UNSEEN_ROWS = 0.5  # on the finest grid, so that an odd value is never impossible
_USUAL_COUNT = 0.9  # as a quantile; a count above it is a heap's, which says nothing of rounding
_IN_USE = 0.02  # a grid with a smaller chance does not explain why a value lies on it


class Precisions(Preference):
    """Nested ``grids``, and their ``chances`` ``(sizes, 1 + grids)``, the finest grid's first.

    The grids count from ``origin``, which is 99 cents for prices that end so.
    The ``changes`` divide the values into ranges of size, each with its own chances.
    """

    def __init__(
        self, steps: np.ndarray, origin: float, changes: np.ndarray, chances: np.ndarray
    ) -> None:
        self.steps, self.step, self.grids = steps, steps[0], steps[1:]
        self.origin, self.changes, self.chances = origin, changes, chances

    def weight(self, first: np.ndarray | float, last: np.ndarray | float) -> np.ndarray:
        starts = np.r_[-np.inf, self.changes]
        stops = np.r_[self.changes, np.inf]
        total = np.zeros(np.broadcast(first, last).shape)
        for start, stop, chances in zip(starts, stops, self.chances, strict=True):
            low = np.clip(first, start, stop)[..., None] - self.origin
            high = np.clip(last + self.step, start, stop)[..., None] - self.origin
            points = np.ceil(high / self.steps) - np.ceil(low / self.steps)
            total += points @ (chances * self.steps)
        return total

    def spacings(self, values: np.ndarray) -> np.ndarray:
        on_grid = ((values[:, None] - self.origin) % self.steps == 0) & (values[:, None] != 0)
        rounded = on_grid & (self._chances_at(values) >= _IN_USE)
        return np.where(rounded, self.steps, self.step).max(1)

    def bonuses(self, values: np.ndarray) -> np.ndarray:
        point_weights = self._chances_at(values) * self.steps
        return (point_weights[:, 1:] / point_weights[:, :1]).T

    def _chances_at(self, values: np.ndarray) -> np.ndarray:
        return self.chances[self.changes.searchsorted(values, "right")]


def find_precisions(values: np.ndarray, step: float) -> Preference:
    """The preference of whole numbers with this step. Without a coarser grid, it is a plain one."""
    distinct, counts = np.unique(values, return_counts=True)
    origin = _usual_ending(distinct, step)
    # Zero lies on every grid, and a cap may lie on none, so neither says how values were rounded.
    usable = (distinct != 0) & ((distinct - origin) % step == 0)
    distinct, counts = distinct[usable] - origin, counts[usable]
    steps = np.array(_find_steps(distinct, counts, int(step)), dtype=float)
    if len(steps) == 1:
        return Preference(step)

    coarsest = (distinct[:, None] % steps == 0).sum(1) - 1
    rows = np.zeros((len(distinct), len(steps)))
    for grid in np.unique(coarsest):
        members = coarsest == grid
        usual = np.quantile(counts[members], _USUAL_COUNT, method="higher")
        rows[members, grid] = counts[members].clip(max=usual)
    cuts = np.array(change_points(rows), dtype=int)
    # A change lies midway between two values, so that it gives neither away.
    changes = np.ceil((distinct[cuts - 1] + distinct[cuts]) / 2 / step) * step + origin
    rows_by_size = np.add.reduceat(rows, np.r_[0, cuts])
    return Precisions(steps, origin, changes, _chances(rows_by_size, steps))


def _usual_ending(distinct: np.ndarray, step: float) -> float:
    """Last digits that many of the values share, and far more than end in zeros; or else 0."""
    for modulus in step * np.array([1000, 100]):
        endings, counts = np.unique(distinct % modulus, return_counts=True)
        in_zeros = counts[endings == 0].sum()
        least = max(_USUAL_ENDING * len(distinct), 3 * in_zeros, 2 * FEWEST_PERSONS)
        if counts.max(initial=0) >= least:
            return float(endings[counts.argmax()])
    return 0.0


def _find_steps(distinct: np.ndarray, counts: np.ndarray, step: int) -> list[int]:
    """Ascending steps that divide each other, on each of which more values lie than chance gives.

    A value counts only a few times, so that a heap at a round number is no evidence.
    """
    chosen = np.random.default_rng(0).permutation(len(distinct))[:_MOST_VALUES]
    values, rows = distinct[chosen].astype(np.int64), counts[chosen].clip(max=_MOST_COUNTED)
    candidates = _USUAL_STEPS[_USUAL_STEPS % step == 0].tolist()
    on_grid = {other: values % other == 0 for other in (step, *candidates)}
    on_grid[0] = np.zeros(len(values), dtype=bool)  # a step of 0 stands for a grid without points
    candidates = [other for other in candidates if on_grid[other].sum() >= FEWEST_PERSONS]
    multiples = {other: rows @ on_grid[other] for other in (step, *candidates, 0)}

    def gain(finer: int, middle: int, coarser: int) -> float:
        """The log-likelihood that a further grid gains, between two that are in use."""
        trials, hits = (multiples[other] - multiples[coarser] for other in (finer, middle))
        taken = finer / coarser if coarser else 0
        expected = trials * (finer / middle - taken) / (1 - taken)
        if hits <= expected or (on_grid[middle] & ~on_grid[coarser]).sum() < FEWEST_PERSONS:
            return 0.0
        return rel_entr(hits, expected) + rel_entr(trials - hits, trials - expected)

    steps = [step]
    while True:
        gains = {
            middle: gain(finer, middle, coarser)
            for finer, coarser in itertools.pairwise([*steps, 0])
            for middle in candidates
            if middle % finer == 0 and coarser % middle == 0 and middle not in steps
        }
        if max(gains.values(), default=0) < _LEAST_GAIN:
            return steps
        steps = sorted([*steps, max(gains, key=gains.__getitem__)])


def _chances(rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Those of the grids, from the rows ``(sizes, grids)`` that lie on each and on no coarser one.

    A value of a fine grid can land on a coarse one too. So a grid's chance comes from how many more
    rows each of its points has than a point of the next finer grid.
    """
    rows = rows + _UNSEEN_ROWS * (steps == steps[0])
    points_a_unit = -np.diff(1 / steps, append=0)
    rows_a_point = np.maximum.accumulate(rows / points_a_unit, axis=1)
    chances = np.diff(rows_a_point, prepend=0) / steps
    return chances / chances.sum(1, keepdims=True)
