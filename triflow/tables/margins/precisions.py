"""The preference of a column whose values were rounded to several grids, such as ages or incomes.

The model is that a value first chooses its grid, with probabilities that depend on its size, and is
then rounded to that grid. The grids are nested: each step is a multiple of the one before.
"""

import itertools

import numpy as np

from triflow.tables.margins.histogram import UNSEEN_ROWS
from triflow.tables.margins.preferences import Preference, binomial_gain, change_points
from triflow.tables.privacy.persons import FEWEST_PERSONS

# People round to decimal steps, and to those of the calendar and of the clock. A time of day counts
# seconds or microseconds.
_DECIMAL_STEPS = np.outer([1, 2, 5, 25], 10 ** np.arange(15)).ravel()
_CLOCK_STEPS = np.outer([60, 60_000_000], [1, 5, 10, 15, 30, 60, 1440]).ravel()
_USUAL_STEPS = np.unique([*_DECIMAL_STEPS, 3, 6, 7, 12, 15, 30, *_CLOCK_STEPS])

_LEAST_GAIN = 10.0  # A step must gain so many nats. By chance, the best seldom gains half that.
_FEWEST_VALUES = 5  # Fewer distinct values on a grid may be a few popular numbers.
_MOST_COUNTED = 4  # For the same reason, the search counts only so many rows of one value.
_MOST_VALUES = 5000  # So many distinct values are enough for the search.
_COUNT_QUANTILE = 0.9  # Counts are clipped at this quantile, since larger ones are point masses.
_IN_USE = 0.02  # A grid with a smaller probability does not explain why a value lies on it.
# An ending such as .99 counts if a tenth of the distinct values have it, at least ten of them, and
# three times as many as end in zeros.
_ENDING_SHARE, _ENDING_VALUES, _ENDING_ODDS = 0.1, 10, 3


class Precisions(Preference):
    """Nested grids, each with a probability that depends on the size of the value.

    Args:
        steps: Ascending steps, of which the first is the column's.
        origin: The value from which the grids count, which is 99 cents for prices that end so.
        changes: The values that divide the column into ranges of size.
        probabilities: ``(ranges, steps)``: the probability of each step in each range.
    """

    def __init__(
        self, steps: np.ndarray, origin: float, changes: np.ndarray, probabilities: np.ndarray
    ) -> None:
        self.steps = steps
        self.step, self.grids = steps[0], steps[1:]
        self.origin = origin
        self.changes = changes
        self.probabilities = probabilities
        # A point of a grid collects the values of one whole step around it.
        self.point_weights = probabilities * steps

    def weight(self, first: np.ndarray | float, last: np.ndarray | float) -> np.ndarray:
        ends = np.stack(np.broadcast_arrays(first, last + self.step))[..., None]
        ranges = itertools.pairwise([-np.inf, *self.changes, np.inf])
        least, greatest = ends.min(initial=np.inf), ends.max(initial=-np.inf)
        total = np.zeros(ends.shape[1:-1])
        for (start, stop), point_weights in zip(ranges, self.point_weights, strict=True):
            if start < greatest and least < stop:  # Most segments lie within one range.
                lower, upper = np.ceil((ends.clip(start, stop) - self.origin) / self.steps)
                total += (upper - lower) @ point_weights
        return total

    def spacings(self, values: np.ndarray) -> np.ndarray:
        is_in_use = self.probabilities[self.changes.searchsorted(values, "right")] >= _IN_USE
        column = values[:, None]
        is_rounded = is_in_use & ((column - self.origin) % self.steps == 0) & (column != 0)
        return np.where(is_rounded, self.steps, self.step).max(1)

    def bonuses(self, values: np.ndarray) -> np.ndarray:
        point_weights = self.point_weights[self.changes.searchsorted(values, "right")].T
        return point_weights[1:] / point_weights[0]


def find_precisions(values: np.ndarray, step: float) -> Preference:
    """Find the coarser grids of whole numbers ``(n,)`` with this step, if they have any.

    Examples:
        >>> exact, rounded = np.arange(1.0, 999, 13), np.arange(50, 999, 50).repeat(3)
        >>> find_precisions(np.r_[exact, rounded], step=1).grids
        array([50.])
    """
    distinct, counts = np.unique(values, return_counts=True)
    origin = _usual_ending(distinct, step)
    # Zero lies on every grid, and a cap may lie on none, so neither says how values were rounded.
    offsets = distinct - origin
    is_informative = (distinct != 0) & (offsets % step == 0)
    offsets, counts = offsets[is_informative], counts[is_informative]
    steps = np.array(_find_steps(offsets, counts, int(step)), dtype=float)
    if len(steps) == 1:
        return Preference(step)

    # Each value's rows count for the coarsest grid that it lies on.
    coarsest = (offsets[:, None] % steps[1:] == 0).sum(1)
    rows = np.zeros((len(offsets), len(steps)))
    for grid in np.unique(coarsest):
        grid_counts = counts[coarsest == grid]
        most_rows = np.quantile(grid_counts, _COUNT_QUANTILE, method="higher")
        rows[coarsest == grid, grid] = grid_counts.clip(max=most_rows)

    # A change lies midway between two values, so that it gives neither away.
    cuts = np.array(change_points(rows), dtype=int)
    changes = np.ceil((offsets[cuts - 1] + offsets[cuts]) / 2 / step) * step + origin
    rows_by_range = np.add.reduceat(rows, [0, *cuts])
    return Precisions(steps, origin, changes, _probabilities(rows_by_range, steps))


def _usual_ending(distinct: np.ndarray, step: float) -> float:
    """Return the last two or three digits that many of the values share, or else 0."""
    fewest = max(_ENDING_SHARE * len(distinct), _ENDING_VALUES, FEWEST_PERSONS)
    for modulus in (1000 * step, 100 * step):
        endings, counts = np.unique(distinct % modulus, return_counts=True)
        if counts.max(initial=0) >= max(fewest, _ENDING_ODDS * counts[endings == 0].sum()):
            return float(endings[counts.argmax()])
    return 0.0


def _find_steps(offsets: np.ndarray, counts: np.ndarray, step: int) -> list[int]:
    """Return ascending nested steps, on each of which more values lie than chance would put there.

    Steps are added greedily, each between two that are in use or above the coarsest.
    """
    chosen = np.random.default_rng(0).permutation(len(offsets))[:_MOST_VALUES]
    offsets, counts = offsets[chosen].astype(np.int64), counts[chosen].clip(max=_MOST_COUNTED)
    # For each step, the distinct values and the rows on its grid. Step 0 is a grid without points.
    tallies = {0: np.zeros(2)}
    for candidate in [step, *_USUAL_STEPS[_USUAL_STEPS % step == 0].tolist()]:
        on_grid = counts[offsets % candidate == 0]
        if candidate == step or len(on_grid) >= _FEWEST_VALUES:
            tallies[candidate] = np.array([len(on_grid), on_grid.sum()])

    def gain(finer: int, middle: int, coarser: int) -> float:
        """Return the nats gained by adding the middle grid between the other two.

        The test counts how many rows on the finer grid, and off the coarser one, lie on it.
        """
        _, trials = tallies[finer] - tallies[coarser]
        values, hits = tallies[middle] - tallies[coarser]
        share_on_coarser = finer / coarser if coarser else 0
        expected = trials * (finer / middle - share_on_coarser) / (1 - share_on_coarser)
        if hits <= expected or values < _FEWEST_VALUES:
            return 0.0
        return float(binomial_gain(hits, trials, expected))

    steps = [step]
    while True:
        gains = {
            middle: gain(finer, middle, coarser)
            for finer, coarser in itertools.pairwise([*steps, 0])
            for middle in tallies.keys() - {0, *steps}
            if middle % finer == 0 and coarser % middle == 0
        }
        if max(gains.values(), default=0) < _LEAST_GAIN:
            return steps
        steps = sorted([*steps, max(gains, key=gains.__getitem__)])


def _probabilities(rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return each grid's probability, from counts ``(ranges, steps)`` of rows.

    A row counts for the coarsest grid that it lies on. A value of a fine grid can land on a coarse
    one too. So a grid's probability comes from how many more rows each of its points has than a
    point of the next finer grid.
    """
    rows[:, 0] += UNSEEN_ROWS  # A value that lies only on the finest grid is never impossible.
    points_per_unit = -np.diff(1 / steps, append=0)
    rows_per_point = np.maximum.accumulate(rows / points_per_unit, axis=1)
    weights = np.diff(rows_per_point, prepend=0) / steps
    return weights / weights.sum(1, keepdims=True)
