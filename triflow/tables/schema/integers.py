"""A column of whole numbers that are too long for float64."""

import math
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import pandas as pd

from triflow.tables.kinds import Number
from triflow.tables.schema.columns import Column
from triflow.tables.schema.parts import IMPOSSIBLE, Part

_EXACT_BITS = 50  # a part's values stay this short, which leaves room for its tails
_DIGIT_BITS = 32


@dataclass
class LongIntegerColumn(Column):
    """A value is ``origin + step * k``, and the parts are the digits of k in base 2^32.

    The first digit is signed, and takes all that the others leave. ``cells`` is "number", "decimal"
    or "text", and ``low`` and ``high`` are the ends of the dtype or the declared bounds.
    """

    name: Any
    dtype: str
    cells: str
    origin: int
    step: int
    size: int = field()
    low: int
    high: int

    kind = "integer"

    def describe(self) -> tuple[str, str]:
        return "integer", "too long for float64, and kept exact"

    def positions(self, cells: pd.Series) -> np.ndarray:
        return cells.astype(object).map(float, na_action="ignore").to_numpy(float, na_value=np.nan)

    def encode_exactly(self, cells: pd.Series) -> np.ndarray:
        parts = np.full((self.size, len(cells)), math.nan)
        for place, cell in zip(np.flatnonzero(cells.notna()), cells.dropna().tolist(), strict=True):
            value = _exact(self.name, cell)
            if not self.low <= value <= self.high or value != int(value):
                parts[:, place] = IMPOSSIBLE
                continue
            count, off = divmod(int(value) - self.origin, self.step)
            for digit in range(self.size - 1, 0, -1):
                count, parts[digit, place] = divmod(count, 2**_DIGIT_BITS)
            parts[0, place] = IMPOSSIBLE if off else count
        return parts

    def decode(self, parts: np.ndarray) -> pd.Series:
        counts = np.zeros(parts.shape[1], dtype=object)
        for digits in np.nan_to_num(parts).astype(np.int64).astype(object):
            counts = counts * 2**_DIGIT_BITS + digits
        values = self.origin + self.step * counts.clip(*self.count_range())
        write = {"number": int, "decimal": Decimal, "text": str}[self.cells]
        cells = [None if math.isnan(k) else write(v) for k, v in zip(parts[0], values, strict=True)]
        return pd.Series(cells, dtype=self.dtype)

    def count_range(self) -> tuple[int, int]:
        """The least and the greatest k."""
        return -((self.origin - self.low) // self.step), (self.high - self.origin) // self.step


def are_long(cells: pd.Series) -> bool:
    """Whether cells, none missing, are whole numbers of which float64 would round some."""
    if cells.dtype.kind not in "iuO" or cells.dtype == "category":
        return False
    if cells.dtype.kind == "O" and not cells.astype(str).str.fullmatch(r" *[+-]?\d{1,38} *").all():
        return False
    return max(abs(int(cell)) for cell in cells.unique()) >= 2**52


def fit_long_integers(
    name: Any, cells: pd.Series, kind: Number
) -> tuple[LongIntegerColumn, list[Part]]:
    values = sorted(int(cell) for cell in cells.dropna().unique())
    low: float = 1 - 10**38
    high: float = 10**38 - 1
    if cells.dtype.kind in "iu":
        storage = np.iinfo(getattr(cells.dtype, "numpy_dtype", cells.dtype))
        low, high = int(storage.min), int(storage.max)
    low = max(low, (0 if values[0] >= 0 else low) if kind.low is None else kind.low)
    high = min(high, high if kind.high is None else kind.high)
    for value in (values[0], values[-1]):
        if not low <= value <= high:
            raise ValueError(f"column {name!r} holds {value}, which is not within [{low}, {high}]")
    step = math.gcd(*(value - values[0] for value in values)) or 1
    if kind.step and step % kind.step and len(values) > 1:
        raise ValueError(f"column {name!r} holds values off its step of {kind.step}")
    step = max(int(kind.step or step), 1)
    bits = ((values[-1] - values[0]) // step).bit_length()
    origin = values[0] - values[0] // step % 2**bits * step  # rounded down, so it is no row's value
    size = 1 + max(math.ceil((bits + 1 - _EXACT_BITS) / _DIGIT_BITS), 0)
    content = {"string": "text", "decimal": "decimal"}.get(
        pd.api.types.infer_dtype(cells), "number"
    )
    column = LongIntegerColumn(
        name, str(cells.dtype), content, origin, step, size, math.ceil(low), math.floor(high)
    )
    first, last = (end >> (_DIGIT_BITS * (size - 1)) for end in column.count_range())
    limits = max(first, -(2.0**52)), min(last, 2.0**52)
    digit = Part(None, low=0, high=2**_DIGIT_BITS - 1, step=1)
    digits = [digit._replace(label=f"{name} (digits {place})") for place in range(2, size + 1)]
    return column, [Part(name, low=-math.inf, step=1, limits=limits), *digits]


def _exact(name: Any, cell: Any) -> int | Decimal:
    try:
        return cell if isinstance(cell, int) else Decimal(cell)
    except (InvalidOperation, TypeError):
        raise ValueError(f"column {name!r} holds numbers, but it has {cell!r}") from None
