"""A *carried* part: one that is computed from one other part, instead of being learned.

A part is one of the numbers that encode a table's column. A carried one is a constant, a copy such
as Fahrenheit from Celsius, or a lookup. It is no column of the flow, so it costs no training. The
codec fills it in after sampling, and checks it before scoring. A condition on it becomes a
condition on its source. ``kinds/copies.py`` and ``kinds/lookup.py`` find these parts. The fields of
``Carried`` are what a model file holds.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from triflow.inference.evidence import Evidence, ValueSet

_RELATIVE_ERROR = 1e-6  # A continuous copy may have been computed in float32.
_DECIMALS = 9  # Rounding to so many decimals turns a quotient such as 6.999999999999 into 7.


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

    def restrict_source(self, evidence: Evidence, whole_source: bool) -> Evidence:
        """Translate the evidence on this part into evidence on its source, and add that.

        If this part is ``2 * source`` and is known to be at most 10, the source is at most 5.
        ``whole_source`` says whether the source's values are whole numbers.
        """
        if self.table is not None:
            entries = torch.from_numpy(np.array([self.table], dtype=float))
            fits = evidence.allows(self.part, entries)
            if fits.all():
                return evidence
            codes = torch.arange(len(self.table) - 1, dtype=torch.float64)
            choices = ValueSet(codes, fits[:, :-1], exhaustive=True)
            return evidence.among(self.source, choices, may_be_missing=fits[:, -1])
        if not self.factor:  # A constant says nothing of its source, and allows only its value.
            return evidence.within(self.part, self.shift, self.shift, may_be_missing=True)

        ends = torch.stack([evidence.low, evidence.high])[..., self.part]
        ends = (ends - self.shift) / self.factor
        if whole_source:
            # A fixed value maps to the nearest whole number, since the copy may have been rounded.
            # The end of a range only loses the error of the division.
            ends = ends.round().where(evidence.fixed[:, self.part], ends.round(decimals=_DECIMALS))
        low, high = ends if self.factor > 0 else ends.flip(0)
        # Where both are fixed, the source keeps its value, which the copy may match only roughly.
        both_fixed = evidence.fixed[:, self.source] & evidence.fixed[:, self.part]
        return evidence.within(
            self.source,
            low.masked_fill(both_fixed, -math.inf),
            high.masked_fill(both_fixed, math.inf),
            evidence.may_be_missing[:, self.part] | both_fixed,
        )
