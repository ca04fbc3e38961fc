"""One column of a frame, as the search for persons sees it.

``keys``, ``keyless`` and ``combinations`` ask the same few questions of each column. A profile
works out each answer when it is first asked for, and remembers it.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.tables.io import dates
from triflow.tables.privacy.codes import count_distinct
from triflow.tables.privacy.headings import Heading

_FEW_VALUES = 7  # A column with no more is coarse, as a rating or a weekday is.
_CELLS_READ_AS_DATES = 50
_STEP_TOLERANCE = 1.2  # Months count as equal steps, although they differ by a ninth.


def are_dates(written: pd.Series) -> bool:
    """Say whether all the text is dates, such as "2024-01-31" or "20240131"."""
    return all(map(dates.has_date_shape, written)) or bool(dates.compact_format(written))


@dataclass(frozen=True, eq=False)
class Profile:
    """A column's name and its n cells, which have no Arrow dtype and hold no lists."""

    name: Any
    cells: pd.Series

    @cached_property
    def heading(self) -> Heading:
        return Heading.of(self.name)

    @cached_property
    def codes(self) -> np.ndarray:
        """The cells' codes ``(n,)``. They ascend with the values, if those have an order."""
        cells = self.cells
        if self.holds_objects and self.holds_dates:  # Dates of several types cannot be compared.
            cells = cells.astype(str).where(cells.notna())
        codes, _ = pd.factorize(cells, sort=self.is_ordered)
        return codes

    @cached_property
    def distinct(self) -> int:
        """The number of distinct values."""
        return count_distinct(self.codes)

    @property
    def is_fine(self) -> bool:
        """Whether it has enough distinct values to help tell persons apart."""
        return self.distinct > _FEW_VALUES

    @cached_property
    def is_ordered(self) -> bool:
        return self._is_quantity or self.cells.dtype.kind == "m" or self.holds_dates

    @cached_property
    def is_informative(self) -> np.ndarray:
        """Which rows ``(n,)`` have a value that could mark a person: neither missing nor zero."""
        if self._is_quantity:
            return self.cells.to_numpy(float, na_value=0) != 0
        return self.codes >= 0

    @cached_property
    def holds_numbers(self) -> bool:
        return self.cells.dtype.kind in "iuf"

    @cached_property
    def holds_objects(self) -> bool:
        """Whether its dtype is one of text, of categories or of Python objects."""
        return self.cells.dtype.kind == "O"

    @cached_property
    def holds_dates(self) -> bool:
        """Whether it holds dates, be it as times, as text, or as numbers such as 20240131."""
        if types.infer_dtype(self.cells).startswith("date"):
            return True
        written = self.cells.dropna().head(_CELLS_READ_AS_DATES).astype(str).str.removesuffix(".0")
        return not written.empty and are_dates(written)

    @cached_property
    def is_consecutive(self) -> bool:
        """Whether most neighbouring values are one step apart, as row numbers and days are."""
        values = self.cells.drop_duplicates()
        if self.cells.dtype.kind not in "iufm":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                values = pd.to_datetime(values.astype(str), "coerce", utc=True, format="mixed")
        gaps = values.dropna().drop_duplicates().sort_values().diff().dropna()
        return bool(gaps.empty or gaps.median() <= _STEP_TOLERANCE * gaps.min())

    @cached_property
    def _is_quantity(self) -> bool:
        return self.holds_numbers or types.infer_dtype(self.cells) == "decimal"
