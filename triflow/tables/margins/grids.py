"""Find which values a part can take: its grid, its bounds and the point masses that it must have.

A *part* is a data frame's column as numbers, in units of its last decimal. A *cap* is a bound at
which values were cut off, so that many rows have it. All this is read off all rows, held-out ones
too, since a model must be able to score each of them.
"""

from typing import Any, NamedTuple

import numpy as np

from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.tables.schema.parts import LARGEST_WHOLE, Part
from triflow.tables.schema.slips import without_caps

# A column may be a list of codes if it has at most 64 distinct values on a grid, or 20 without one.
FEW_VALUES, FEW_OFF_GRID = 64, 20
_TINY = 1e-37  # A bound this near to zero excludes zero and nothing else, in float32 too.

_PILE = 3  # Unrounded values end at a cap if the last has this multiple of the median count.
# With more than 32 distinct values, the greatest may be common only because it is a round number.
# Then it takes 20 rows to show that the column stops there.
_MANY_VALUES, _CONVINCING_ROWS = 32, 20
_MISSED_ROWS = 3  # If so many rows are expected beyond the last value, their absence is no chance.


class Range(NamedTuple):
    """The values that a part can take. Its methods take numbers or arrays.

    Attributes:
        step: The spacing of the grid, or 0 if there is none.
        low: The lower bound.
        high: The upper bound.
        origin: A value of the grid.
        caps: The bounds that are values although they are off the grid.
        point_masses: The values that must have a probability and a segment to themselves.
        closed: Whether the point masses are a complete list, with no values between them.
    """

    step: float
    low: float
    high: float
    origin: float
    caps: list[float]
    point_masses: np.ndarray
    closed: bool

    def floor(self, x: Any) -> Any:
        """Round down to the grid, if there is one."""
        # Subtracting a remainder instead could leave the result off the grid by a rounding error.
        return self.origin + (x - self.origin) // self.step * self.step if self.step else x

    def ceil(self, x: Any) -> Any:
        """Round up to the grid, if there is one."""
        return self.origin - (self.origin - x) // self.step * self.step if self.step else x

    def above(self, x: Any) -> Any:
        """Return the next value of the grid, or else the next float."""
        return self.floor(x) + self.step if self.step else np.nextafter(x, np.inf)

    def below(self, x: Any) -> Any:
        """Return the previous value of the grid, or else the previous float."""
        return self.ceil(x) - self.step if self.step else np.nextafter(x, -np.inf)

    def mirrored(self) -> "Range":
        """Return the grid and the bounds of the negated values."""
        return self._replace(low=-self.high, high=-self.low, origin=-self.origin)


def find_range(values: np.ndarray, part: Part) -> Range:
    """Find the range of a part's values ``(n,)``, of which none is missing.

    Examples:
        >>> find_range(np.array([15.0, 25, 25, 35, 55, 85]), Part("price"))[:2]
        (10, 5.0)
    """
    x, counts = np.unique(values, return_counts=True)
    step, origin = _find_grid(x, counts, part)
    is_cap = (x - origin) % step != 0 if step else np.zeros(len(x), dtype=bool)

    lowest, highest = part.limits
    if step:
        lowest, highest = max(lowest, -LARGEST_WHOLE), min(highest, LARGEST_WHOLE)
    low = x[0] if is_cap[0] else part.low
    if low is None:
        low = -_upper_bound(-x[::-1], counts[::-1], step, part.unit)
    if part.from_zero and low < x[0]:
        low = 0.0
    high = x[-1] if is_cap[-1] else part.high
    if high is None:
        high = _upper_bound(x, counts, step, part.unit)
    low, high = max(low, lowest), min(high, highest)

    # A short list of codes, each of which is common, has no others between them.
    is_common = counts >= FEWEST_PERSONS
    closed = len(x) <= (FEW_VALUES if step else FEW_OFF_GRID) and bool(is_common.all())
    point_masses = x[closed | is_cap | (np.isin(x, [low, high]) & is_common)]
    return Range(step, low, high, origin, x[is_cap].tolist(), point_masses, closed)


def _find_grid(x: np.ndarray, counts: np.ndarray, part: Part) -> tuple[float, float]:
    """Return the step and the origin of the grid of ascending distinct values, caps aside."""
    step = part.step
    if step is None:
        # The values are whole numbers. The common divisor of a few rows' gaps would reveal those
        # rows, so then the step is 1.
        gaps = np.diff(x[without_caps(counts)].astype(np.int64))
        step = int(np.gcd.reduce(gaps)) if len(gaps) and counts.sum() >= FEWEST_PERSONS else 1
    return step, x[len(x) // 2] % step if step else 0.0


def _upper_bound(x: np.ndarray, counts: np.ndarray, step: float, unit: float) -> float:
    """Guess the upper bound of ascending distinct values. A 1 in the table is ``unit`` here."""
    greatest = x[-1]
    if _stops_short(x, counts, step) if step else _piles_up(counts):
        return greatest
    if greatest <= 0:  # A column keeps its sign, and has no zero unless one was seen.
        below_zero = -(step / 2 or _TINY)
        return below_zero if greatest <= below_zero else 0.0
    # Shares end at 1 and percentages at 100. Such a bound is assumed if the greatest value is
    # within a tenth of it, and nearer to it than to the fourth greatest value.
    if x[0] >= 0 and len(x) > FEW_OFF_GRID:
        for whole in (unit, 100 * unit):
            if 0 <= whole - greatest < min(greatest - x[-4], whole / 10):
                return whole
    return np.inf


def _piles_up(counts: np.ndarray) -> bool:
    """Say whether the last of some unrounded values is so common that it must be a cap."""
    least = _PILE * np.median(counts) if len(counts) > FEW_OFF_GRID else 0
    return counts[-1] >= max(FEWEST_PERSONS, least)


def _stops_short(x: np.ndarray, counts: np.ndarray, step: float) -> bool:
    """Say whether values on a grid end abruptly, as the days of a month do, and do not fade out."""
    could_be_round = len(x) > _MANY_VALUES and counts[-1] <= counts[:-1].max()
    fewest = max(FEWEST_PERSONS, _CONVINCING_ROWS) if could_be_round else FEWEST_PERSONS
    # In a short list, the last three cells together also count: a month's 31st alone is rare.
    window_sizes = np.array([1, 3] if len(x) <= FEW_VALUES else [1])[:, None]
    windows_back = (x[-1] - x) // (window_sizes * step)
    last_rows, earlier_rows = (windows_back == 0) @ counts, (windows_back == 1) @ counts
    # Had the counts gone on falling by the ratio r = last / earlier, then last * r / (1 - r) more
    # rows would lie beyond.
    are_missed = last_rows**2 >= _MISSED_ROWS * (earlier_rows - last_rows)
    return counts[-1] > 1 and (are_missed & (last_rows >= fewest)).any()
