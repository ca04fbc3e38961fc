"""A part that follows from one other, and is carried along instead of being learned.

Such a part is no column of the flow, so it costs no stage. The codec fills it in after sampling,
and checks it before scoring. ``kinds/copies.py`` and ``kinds/lookup.py`` find these parts. The
fields of ``Carried`` are what a model file holds.
"""

from dataclasses import dataclass

import numpy as np

_RELATIVE_ERROR = 1e-6  # A continuous copy may have been computed in float32.


@dataclass(frozen=True)
class Carried:
    """How a part follows from its source: as ``factor * source + shift``, or by a table.

    Attributes:
        part: The part that is carried.
        source: The part that it follows from. A constant is its own source.
        whole: Whether the result is rounded to a whole number.
        table: The value for each of the source's codes, and last that for a missing source.

    Examples:
        >>> Carried(part=1, source=0, table=[5.0, None, 7.0]).apply(np.array([0, 1, np.nan]))
        array([ 5., nan,  7.])
    """

    part: int
    source: int
    factor: float = 0.0
    shift: float = 0.0
    whole: bool = False
    table: list[float | None] | None = None

    def apply(self, source: np.ndarray) -> np.ndarray:
        """Give the part's values ``(n,)`` from those of its source ``(n,)``."""
        if self.table is not None:
            last = len(self.table) - 1
            codes = np.nan_to_num(source, nan=last).clip(0, last).astype(int)
            return np.array(self.table, dtype=float)[codes]
        if self.source == self.part:
            return np.full_like(source, self.shift)
        values = self.factor * source + self.shift
        return values.round() if self.whole else values

    def holds(self, values: np.ndarray, source: np.ndarray) -> np.ndarray:
        """Say in which rows ``(n,)`` the part's values are those that follow from the source."""
        error = _RELATIVE_ERROR if self.factor and not self.whole else 0
        expected = self.apply(source)
        return np.isclose(values, expected, error, error * abs(self.shift), equal_nan=True)
