"""A column of whole numbers that are too long for float64, such as 64-bit counters.

They stay exact because each is split into digits in base 2^32, which are its *parts*.
``guessing.py`` calls ``fit_long_integers`` in place of ``fit_numbers`` where ``are_long`` says so.
"""

import math
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import pandas as pd

from triflow.tables import dtypes
from triflow.tables.kinds import Number
from triflow.tables.schema.columns import Column
from triflow.tables.schema.parts import IMPOSSIBLE, LARGEST_WHOLE, Part

_DIGIT_BITS = 32
_BASE = 2**_DIGIT_BITS
_FIRST_DIGIT_BITS = 49  # This leaves a gap below 2^52 for draws beyond the training values.
_LARGEST = 10**38 - 1  # Arrow's and Parquet's common decimal type holds no more.
_CELL_TYPES = {"number": int, "decimal": Decimal, "text": str}


@dataclass(frozen=True)
class LongIntegerColumn(Column):
    """Each value is ``origin + step * k``, and the parts are the digits of k.

    The first digit is the most significant. It is signed, and may exceed the base.

    Attributes:
        cells: What each cell is in Python: a "number", a "decimal" or "text".
        low: The least value that the dtype and any declared bound allow.
        high: The greatest.
    """

    kind = "integer"

    name: Any
    dtype: str
    cells: str
    origin: int
    step: int
    size: int = field()  # This removes the default that ``Column`` gives it.
    low: int
    high: int

    def describe(self) -> tuple[str, str]:
        return "integer", "too long for float64, and kept exact"

    def positions(self, cells: pd.Series) -> np.ndarray:
        return cells.to_numpy(float, na_value=np.nan)

    def encode_exactly(self, cells: pd.Series) -> np.ndarray:
        parts = np.full((len(cells), self.size), math.nan)
        for row, cell in zip(np.flatnonzero(cells.notna()), cells.dropna().tolist(), strict=True):
            parts[row] = self._digits(cell)
        return parts.T

    def decode(self, parts: np.ndarray) -> pd.Series:
        counts: Any = 0  # It becomes an array of Python's integers, which cannot overflow.
        for digits in np.nan_to_num(parts).astype(np.int64).astype(object):
            counts = counts * _BASE + digits
        values = self.origin + self.step * counts.clip(*self.count_range)
        cells = np.array([*map(_CELL_TYPES[self.cells], values)], dtype=object)
        cells[np.isnan(parts[0])] = None
        return pd.Series(cells, dtype=self.dtype)

    @property
    def count_range(self) -> tuple[int, int]:
        """The least and the greatest k."""
        return -((self.origin - self.low) // self.step), (self.high - self.origin) // self.step

    def _digits(self, cell: Any) -> list[int] | float:
        """Give one cell's digits. A value out of range or off the grid gets ``IMPOSSIBLE``."""
        try:
            value = Decimal(cell)
        except (InvalidOperation, TypeError):
            raise ValueError(f"column {self.name!r} holds numbers, but it has {cell!r}") from None
        if not self.low <= value <= self.high or value != int(value):
            return IMPOSSIBLE
        count, remainder = divmod(int(value) - self.origin, self.step)
        digits: list[int] = []
        for _ in range(self.size - 1):
            count, digit = divmod(count, _BASE)
            digits.insert(0, digit)
        return [IMPOSSIBLE if remainder else count, *digits]  # type: ignore[list-item]


def are_long(cells: pd.Series) -> bool:
    """Say whether cells, none missing, are whole numbers of which float64 would round some."""
    if cells.dtype.kind not in "iuO" or cells.dtype == "category":
        return False
    if cells.dtype.kind == "O" and not cells.astype(str).str.fullmatch(r" *[+-]?\d{1,38} *").all():
        return False
    candidates = cells.unique() if cells.dtype.kind == "O" else (cells.min(), cells.max())
    return max(abs(int(cell)) for cell in candidates) >= LARGEST_WHOLE


def fit_long_integers(
    name: Any, cells: pd.Series, kind: Number
) -> tuple[LongIntegerColumn, list[Part]]:
    """Fit a column to cells that ``are_long``, and describe its parts.

    Examples:
        >>> cells = pd.Series([7, 2**62, 2**62 + 1])
        >>> column, parts = fit_long_integers("count", cells, Number())
        >>> len(parts), column.decode(column.encode(cells)).equals(cells)
        (2, True)
    """
    values = [*map(int, cells.dropna().unique())]
    least, greatest = min(values), max(values)
    low, high = _bounds(cells.dtype, kind, has_negatives=least < 0)
    if least < low or greatest > high:
        outside = least if least < low else greatest
        raise ValueError(f"column {name!r} holds {outside}, which is not within [{low}, {high}]")
    spacing = math.gcd(*(value - least for value in values))
    if kind.step and spacing % kind.step:
        raise ValueError(f"column {name!r} holds values off its step of {kind.step}")
    step = max(int(kind.step or spacing), 1)

    bits = ((greatest - least) // step).bit_length()
    # The origin is stored, so it is rounded down to a multiple of 2^bits steps, to hide the least
    # value, which is one person's.
    origin = least - least // step % 2**bits * step
    further_digits = max(math.ceil((bits - _FIRST_DIGIT_BITS) / _DIGIT_BITS), 0)
    size = 1 + further_digits
    cell_type = dtypes.cell_type(cells)
    column = LongIntegerColumn(name, str(cells.dtype), cell_type, origin, step, size, low, high)

    first, last = (count // _BASE**further_digits for count in column.count_range)
    limits = max(first, -LARGEST_WHOLE), min(last, LARGEST_WHOLE)
    parts = [Part(name, low=-math.inf, step=1, limits=limits)]
    for digit in range(2, size + 1):
        parts.append(Part(f"{name} (digits {digit})", low=0, high=_BASE - 1, step=1))
    return column, parts


def _bounds(dtype: Any, kind: Number, has_negatives: bool) -> tuple[int, int]:
    """Intersect the dtype's range with the declared one. Without negatives, low defaults to 0."""
    least, greatest = dtypes.storage_range(dtype)
    low, high = kind.bounds
    if kind.low is None and not has_negatives:
        low = 0
    return math.ceil(max(low, least, -_LARGEST)), math.floor(min(high, greatest, _LARGEST))
