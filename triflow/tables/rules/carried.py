"""A part that follows from one other, and is carried along instead of being learned.

Such a part is no column of the flow, so it costs no stage. The codec fills it in after sampling,
and checks it before scoring. A query passes what it knows of the part on to its source.
``kinds/copies.py`` and ``kinds/lookup.py`` find these parts.
The fields of ``Carried`` are what a model file holds.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from triflow.inference.evidence import Evidence, ValueSet

_RELATIVE_ERROR = 1e-6  # A continuous copy may have been computed in float32.
_DECIMALS = 9  # Rounding to these takes the error of a division off a whole number.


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
        """Add to the evidence on all parts what that on this part says of its source.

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
        if not self.factor:
            return evidence.within(self.part, self.shift, self.shift, may_be_missing=True)

        ends = torch.stack([evidence.low, evidence.high])[..., self.part]
        ends = (ends - self.shift) / self.factor
        if whole_source:  # A given value may have been rounded, but a range's end is only inexact.
            ends = ends.round().where(evidence.fixed[:, self.part], ends.round(decimals=_DECIMALS))
        low, high = ends if self.factor > 0 else ends.flip(0)
        # Where both are given, the source keeps its value, which the copy may match only roughly.
        is_given = evidence.fixed[:, self.source] & evidence.fixed[:, self.part]
        return evidence.within(
            self.source,
            low.masked_fill(is_given, -math.inf),
            high.masked_fill(is_given, math.inf),
            evidence.may_be_missing[:, self.part] | is_given,
        )
