"""A column of numbers or durations, and how one is fitted to its cells.

A cell is encoded as one number, its *part*, in units of the column's last decimal: 19.99 becomes
1999. So a rounded column becomes whole numbers, and can have a probability for each value.
Durations count in microseconds. *Slips* are the few values that miss the rounding of all others
(see ``slips.py``). ``guessing.py`` calls ``fit_numbers``. Unless they are declared, the bounds and
most grids' steps are inferred later, by ``tables/margins``.
"""

import math
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.observed import Readings
from triflow.tables import dtypes
from triflow.tables.io import text
from triflow.tables.kinds import Number
from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.tables.schema.columns import DURATION, NUMBER, Column, Measure
from triflow.tables.schema.parts import IMPOSSIBLE, LARGEST_REAL, LARGEST_WHOLE, Part
from triflow.tables.schema.slips import coarse_grid, few_enough, without_caps

_MOST_DECIMALS = 12
# The relative error that a value may have from being stored and scaled, in float32 and in float64.
_FLOAT32_ERROR, _FLOAT64_ERROR = 1.5e-7, 1e-14
# Beyond these magnitudes any scaled value is whole within that error, so it proves no rounding.
_LARGEST_FLOAT32, _LARGEST_FLOAT64 = 2**23, 1e12
_LARGEST_MEDIAN_FLOAT32 = 1e6

# If this share of a column's values are rounded, all go on a grid with so many further decimals.
_LEAST_ROUNDED_SHARE = 0.1
_FEWEST_FURTHER_DECIMALS, _MOST_FURTHER_DECIMALS = 3, 8
_SMALL_VALUES = 0.01  # Above this quantile, that grid must keep three digits of each value.

_BOUND_DECIMALS = 6  # A scaled bound is rounded, so that 0.07 * 100 does not exclude 7.
_LARGEST_INTEGER = 9e18  # The largest int64 rounds up to a float that no longer fits.


@dataclass(frozen=True)
class NumberColumn(Column):
    """Numbers that float64 holds, or durations.

    Attributes:
        decimals: How many decimals the values have, or None if they are not rounded.
        cells: What each cell is in Python: a "number", a "decimal" or "text".
        spellings: Common values that miss their rounding by a last bit, as 0.1 + 0.2 does.
        grid: A step and an offset in the part's units, if there were slips (see ``slips.py``).
            Each value is then scored as the nearest on this grid, or as the nearest cap.
        caps: Common values at either end, which may lie off the grid.

    Examples:
        >>> NumberColumn("price", "float64", 2).encode(pd.Series([19.99, None])).tolist()
        [[1999.0, nan]]
    """

    kind = "number"

    name: Any
    dtype: str
    decimals: int | None
    cells: str = "number"
    spellings: list[float] = field(default_factory=list)
    grid: tuple[int, int] | None = None
    caps: list[float] = field(default_factory=list)
    censored: float = 0.0
    noisy: float = 0.0

    @property
    def is_continuous(self) -> bool:
        return self.decimals is None

    @property
    def is_numeric(self) -> bool:
        return True

    @property
    def holds_times(self) -> bool:
        return self.dtype.startswith("timedelta")

    @property
    def unit(self) -> int:
        return 10 ** (self.decimals or 0)

    @property
    def measure(self) -> Measure:
        if self.holds_times:
            return Measure(DURATION, {0: Fraction(1, self.unit * 1_000_000)})
        return Measure(NUMBER, {0: Fraction(1, self.unit)})

    @property
    def hints(self) -> dict[str, Any]:
        content = "durations" if self.holds_times else "numbers"
        return {"content": content, "is_float32": _is_float32(self.dtype)}

    def describe(self) -> tuple[str, str]:
        return {None: "continuous", 0: "integer"}.get(self.decimals, "rounded"), ""

    def encode_exactly(self, cells: pd.Series) -> np.ndarray:
        values = as_floats(cells, self.name, self.dtype) * self.unit
        if not self.is_continuous:
            is_float32 = _is_float32(self.dtype) or _is_float32(cells.dtype)
            values = np.where(is_whole(values, is_float32), values.round(), values)
        return np.where(np.isinf(values), IMPOSSIBLE, values)[None]

    def encode(self, cells: pd.Series) -> np.ndarray:
        return self.as_scored(self.encode_exactly(cells))

    def as_scored(self, values: np.ndarray) -> np.ndarray:
        """Move values, in the part's units, onto the ``grid`` or its caps, if there is a grid."""
        if self.grid is None:
            return values
        step, offset = self.grid
        nearest = ((values - offset) / step).round() * step + offset
        for cap in self.caps:
            nearest = np.where(abs(values - cap) <= abs(values - nearest), cap, nearest)
        return nearest

    def encode_readings(self, readings: Readings) -> Readings:
        low, high, noise = (tensor * self.unit for tensor in readings)
        if self.is_continuous:
            return Readings(low, high, noise)
        # A range shrinks to the whole units in it. They are compared as the cells that they stand
        # for, since a product could not tell 0.07 from the next float, which "> 0.07" starts at.
        first, last = low.round(), high.round()
        first += first / self.unit < readings.low
        last -= (last / self.unit > readings.high).double()
        return Readings(first.where(noise == 0, low), last.where(noise == 0, high), noise)

    def decode(self, parts: np.ndarray) -> pd.Series:
        values = parts[0] / self.unit
        for spelling in reversed(self.spellings):  # Of two spellings of a value, the lower wins.
            values[parts[0] == round(spelling * self.unit)] = spelling
        if self.holds_times:
            return pd.to_timedelta(pd.Series(values.round()), unit="us").astype(self.dtype)
        if self.cells != "number":
            cells = pd.Series(values).map(self._as_cell, na_action="ignore")
            return cells.astype(self.dtype).where(cells.notna())
        if types.is_integer_dtype(self.dtype):
            values = values.round()
        return pd.Series(values).astype(self.dtype)

    def _as_cell(self, value: float) -> str | Decimal:
        digits = repr(value) if self.is_continuous else f"{value:.{self.decimals}f}"
        return Decimal(digits) if self.cells == "decimal" else digits


def fit_numbers(
    name: Any, cells: pd.Series, kind: Number, largest: float
) -> tuple[NumberColumn, list[Part]]:
    """Fit a column to cells, and describe its one part. Without a step, some must be present.

    ``largest`` is the greatest magnitude that the column's Arrow decimal type holds, or infinity.
    """
    dtype = cells.cat.categories.dtype if cells.dtype == "category" else cells.dtype
    cells = cells.dropna()
    values = as_floats(cells, name, str(dtype))
    _check_bounds(name, values, cells.index, kind)

    is_float32 = _is_float32(dtype)
    examples = np.array([kind.step]) if kind.step else values
    decimals = None if kind.step == 0 else _count_decimals(examples, is_float32)
    column = NumberColumn(name, str(dtype), decimals, dtypes.cell_type(cells))
    limits = _limits(column, dtype, largest)
    if column.is_continuous:
        return column, [Part(name, low=kind.low, high=kind.high, step=0, limits=limits)]

    unit = float(column.unit)
    if not is_float32:
        column = replace(column, spellings=_common_spellings(values, unit))
    if kind.step:
        step: int | None = _checked_step(column, cells, kind.step)
    else:
        column, step = _with_grid(column, values * unit)
    low, high = (
        None if bound is None else round(bound * unit, _BOUND_DECIMALS)
        for bound in (kind.low, kind.high)
    )
    return column, [Part(name, low=low, high=high, step=step, limits=limits, unit=unit)]


def _limits(column: NumberColumn, dtype: Any, largest: float) -> tuple[float, float]:
    """Give the range of the part that both the column's storage and float64 can hold."""
    least, greatest = dtypes.storage_range(dtype)
    if dtype.kind in "iu":
        greatest = min(greatest, _LARGEST_INTEGER)
    limit = min(largest * column.unit, LARGEST_REAL if column.is_continuous else LARGEST_WHOLE)
    return max(float(least) * column.unit, -limit), min(float(greatest) * column.unit, limit)


def _check_bounds(name: Any, values: np.ndarray, rows: pd.Index, kind: Number) -> None:
    low, high = kind.bounds
    outside = np.isinf(values) | (values < low) | (values > high)
    if outside.any():
        first = outside.argmax()
        raise ValueError(
            f"column {name!r} holds {values[first]} in {rows.name or 'row'} {rows[first]}, which "
            f"is not a finite number within [{low}, {high}]; correct it, or make it missing"
        )


def _checked_step(column: NumberColumn, cells: pd.Series, declared: float) -> int:
    """Give the declared step in the part's units, if all the cells lie on one grid of that step."""
    step = round(declared * column.unit)
    (scaled,) = column.encode(cells)
    off_grid = (scaled - scaled[:1].round()) % step != 0
    if off_grid.any():
        value = scaled[off_grid.argmax()] / column.unit
        raise ValueError(f"column {column.name!r} holds {value}, off its step of {declared}")
    return step


def _with_grid(column: NumberColumn, scaled: np.ndarray) -> tuple[NumberColumn, int | None]:
    """Give the column a grid that its slips are rounded to, if it has any, and the grid's step.

    The step is None unless it exceeds one unit. The margin then infers it.
    """
    wholes, counts = np.unique(scaled.round(), return_counts=True)
    if grid := coarse_grid(wholes, counts):
        caps = np.delete(wholes, without_caps(counts)).tolist()
        return replace(column, grid=grid, caps=caps), grid[0]
    if not is_whole(scaled, _is_float32(column.dtype)).all():
        return replace(column, grid=(1, 0)), None
    return column, None


def _common_spellings(values: np.ndarray, unit: float) -> list[float]:
    """List the common values that differ in their last bits from their rounded selves."""
    distinct, counts = np.unique(values, return_counts=True)
    is_off = distinct != (distinct * unit).round() / unit
    return distinct[is_off & (counts >= FEWEST_PERSONS)].tolist()


def _count_decimals(values: np.ndarray, is_float32: bool) -> int | None:
    """Find the fewest decimals that all values but slips have. None means "not rounded"."""
    distinct, counts = np.unique(values, return_counts=True)
    magnitudes = abs(distinct)
    largest = magnitudes.max()
    # Large floats are whole only because they have no bits left for a fraction.
    if largest > (2 * _LARGEST_FLOAT32 if is_float32 else LARGEST_WHOLE):
        return None
    fits_by_decimals = []  # Entry d marks the distinct values that have at most d decimals.
    for decimals in range(_MOST_DECIMALS + 1):
        scale = 10**decimals
        if decimals and largest * scale > (_LARGEST_FLOAT32 if is_float32 else _LARGEST_FLOAT64):
            break
        if decimals and is_float32 and np.median(magnitudes * scale) > _LARGEST_MEDIAN_FLOAT32:
            break
        fits = is_whole(distinct * scale, is_float32)
        if few_enough(~fits, counts):
            return decimals
        fits_by_decimals.append(fits)
    return _decimals_if_partly_rounded(magnitudes, counts, fits_by_decimals)


def _decimals_if_partly_rounded(
    magnitudes: np.ndarray, counts: np.ndarray, fits_by_decimals: list[np.ndarray]
) -> int | None:
    """Choose a very fine grid if many values are rounded, since a density would never give those.

    The distinct values have these magnitudes and counts, and ``fits_by_decimals[d]`` marks those
    that have at most d decimals. The result is the grid's number of decimals, or None for no grid.
    """
    nonzero = magnitudes > 0
    for decimals, fits in enumerate(fits_by_decimals[:-_FEWEST_FURTHER_DECIMALS]):
        is_rounded = fits & nonzero
        share = (counts @ is_rounded) / (counts @ nonzero)
        if is_rounded.sum() >= FEWEST_PERSONS and share >= _LEAST_ROUNDED_SHARE:
            finest = min(decimals + _MOST_FURTHER_DECIMALS, len(fits_by_decimals) - 1)
            small = np.quantile(magnitudes[~fits], _SMALL_VALUES)
            return finest if small * 10 ** (finest - _FEWEST_FURTHER_DECIMALS) >= 1 else None
    return None


def as_floats(cells: pd.Series, name: Any, dtype: str) -> np.ndarray:
    """Read n cells of the column with this name and dtype as floats ``(n,)``.

    They may be numbers or text. Durations become microseconds.
    """
    if dtype.startswith("timedelta"):
        cells = pd.to_timedelta(cells) / pd.Timedelta(1, "us")
    numbers = cells if cells.dtype.kind in "iuf" else _as_numbers(cells, name)
    return numbers.to_numpy(float, na_value=math.nan)


def _as_numbers(cells: pd.Series, name: Any) -> pd.Series:
    """Convert cells without a numeric dtype, and refuse any that is no number."""
    numbers = pd.to_numeric(dtypes.without_categories(cells), "coerce")
    unreadable = numbers.isna() & cells.notna()
    if unreadable.any():
        present = cells.dropna().astype(str)
        raise ValueError(text.explain(name, present, cells[unreadable].astype(str), "numbers"))
    if types.infer_dtype(cells) == "string":  # On text, to_numeric can be off in the last digit.
        return cells.astype(float)
    return numbers


def is_whole(values: np.ndarray, is_float32: bool) -> np.ndarray:
    """Say which values are whole, up to the rounding error of float32 or else of float64."""
    tolerance = _FLOAT32_ERROR if is_float32 else _FLOAT64_ERROR
    with np.errstate(invalid="ignore"):
        return abs(values - values.round()) <= tolerance * abs(values)


def _is_float32(dtype: Any) -> bool:
    return "float32" in str(dtype).lower()
