"""A column of numbers or durations, and how one is fitted to its cells."""

import dataclasses
import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.tables.io import text
from triflow.tables.kinds import Number
from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.tables.schema.columns import DURATION, NUMBER, Column, Measure
from triflow.tables.schema.parts import IMPOSSIBLE, Part
from triflow.tables.schema.slips import coarse_grid, few_enough, without_caps

_MOST_DECIMALS = 12
# With this share of rounded values a column is on a grid, which has so many further decimals.
_LEAST_ROUNDED_SHARE = 0.1
_FEWEST_FURTHER_DECIMALS, _MOST_FURTHER_DECIMALS = 3, 8


@dataclass
class NumberColumn(Column):
    """``decimals`` is None if the values are not rounded.

    ``spellings`` are common values that miss their rounding by a last bit, as 0.1 + 0.2 does.
    ``grid`` has a step and an offset if a few training values missed it. Such values are rounded
    to it, or to one of the ``caps``: common values at either end.
    """

    name: Any
    dtype: str
    decimals: int | None
    cells: str = "number"  # or "decimal", or "text"
    spellings: list[float] = dataclasses.field(default_factory=list)
    grid: tuple[int, int] | None = None
    caps: list[float] = dataclasses.field(default_factory=list)

    kind = "number"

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
            return Measure(DURATION, {0: Fraction(1, self.unit * 10**6)})
        return Measure(NUMBER, {0: Fraction(1, self.unit)})

    @property
    def hints(self) -> dict[str, Any]:
        content = "durations" if self.holds_times else "numbers"
        return {"content": content, "is_float32": self.dtype.lower() == "float32"}

    def describe(self) -> tuple[str, str]:
        if self.is_continuous:
            return "continuous", ""
        return "rounded" if self.decimals else "integer", ""

    def encode(self, cells: pd.Series) -> np.ndarray:
        x, (step, offset) = self.encode_exactly(cells), self.grid or (0, 0)
        if not step:
            return x
        nearest = ((x - offset) / step).round() * step + offset
        for cap in self.caps:
            nearest = np.where(abs(x - cap) <= abs(x - nearest), cap, nearest)
        return nearest

    def encode_exactly(self, cells: pd.Series) -> np.ndarray:
        x = as_floats(cells, self.name, self.dtype)
        if self.decimals is not None:
            scaled = x * 10**self.decimals
            single = any("float32" in str(dtype).lower() for dtype in (self.dtype, cells.dtype))
            x = np.where(is_whole(scaled, single), scaled.round(), scaled)
        return np.where(np.isinf(x), IMPOSSIBLE, x)[None]

    def decode(self, parts: np.ndarray) -> pd.Series:
        values = pd.Series(parts[0] / 10 ** (self.decimals or 0))
        if self.spellings:
            wholes = (np.array(self.spellings) * 10 ** (self.decimals or 0)).round()
            places = np.searchsorted(wholes, parts[0]).clip(max=len(wholes) - 1)
            values = values.mask(wholes[places] == parts[0], np.array(self.spellings)[places])
        if self.dtype.startswith("timedelta"):
            return pd.to_timedelta(values.round(), unit="us").astype(self.dtype)
        if self.cells != "number":
            style = "{!r}" if self.decimals is None else f"{{:.{self.decimals}f}}"
            values = values.map(style.format, na_action="ignore")
            values = values.map(Decimal, na_action="ignore") if self.cells == "decimal" else values
        elif pd.api.types.is_integer_dtype(self.dtype):
            values = values.round()
        return values.astype(self.dtype).where(values.notna())


def fit_numbers(
    name: Any, cells: pd.Series, kind: Number, room: float
) -> tuple[NumberColumn, list[Part]]:
    """``room`` is the largest size that the column's storage holds, if the dtype does not say."""
    dtype = (
        cells.dtype.categories.dtype
        if isinstance(cells.dtype, pd.CategoricalDtype)
        else cells.dtype
    )
    x = as_floats(cells.dropna(), name, str(dtype))
    low, high = (
        (-np.inf if kind.low is None else kind.low),
        (np.inf if kind.high is None else kind.high),
    )
    for place in np.flatnonzero(np.isinf(x) | (x < low) | (x > high))[:1]:
        raise ValueError(
            f"column {name!r} holds {x[place]} in {cells.index.name or 'row'} "
            f"{cells.dropna().index[place]}, which is not a finite number within "
            f"[{low}, {high}]; correct it, or make it missing"
        )
    single = "float32" in str(dtype).lower()
    decimals = (
        None if kind.step == 0 else _decimals(np.array([kind.step]) if kind.step else x, single)
    )
    content = {"string": "text", "decimal": "decimal"}.get(types.infer_dtype(cells), "number")
    column, unit = NumberColumn(name, str(dtype), decimals, content), 10.0 ** (decimals or 0)
    distinct, counts = np.unique(x, return_counts=True)
    if decimals is not None and not kind.step:
        slips = not is_whole(distinct * unit, single).all()
        wholes, rows = np.unique((x * unit).round(), return_counts=True)
        if coarse := coarse_grid(wholes, rows):
            column.caps = np.delete(wholes, without_caps(rows)).tolist()
        column.grid = coarse or ((1, 0) if slips else None)
    if decimals is not None and not single:
        column.spellings = distinct[
            (counts >= 5) & (distinct != (distinct * unit).round() / unit)
        ].tolist()
    step = 0 if decimals is None else kind.step and round(kind.step * unit)
    if step and (off := (column.encode(cells.dropna())[0] - (x[0] * unit).round()) % step).any():
        raise ValueError(f"column {name!r} holds {x[off != 0][0]}, off its step of {kind.step}")
    if column.grid and column.grid[0] > 1:
        step = column.grid[0]
    limits: Any = (-(2.0**52), 2.0**52) if decimals is not None else Part(name).limits
    limits = max(limits[0], -room * unit), min(limits[1], room * unit)
    if dtype.kind in "iuf":
        storage: Any = getattr(dtype, "numpy_dtype", dtype)
        own = np.finfo(storage) if dtype.kind == "f" else np.iinfo(storage)
        # The largest int64 rounds up to a float that no longer fits.
        ends = (
            float(own.min) * unit,
            min(float(own.max), np.inf if dtype.kind == "f" else 9e18) * unit,
        )
        limits = max(limits[0], ends[0]), min(limits[1], ends[1])
    declared = [
        None if end is None else round(end * unit, 6 if decimals is not None else 300)
        for end in (kind.low, kind.high)
    ]
    return column, [Part(name, None, declared[0], declared[1], step, limits, unit)]


def _decimals(x: np.ndarray, single: bool) -> int | None:
    """The fewest decimals that write all values but a few slips, if the dtype allows more."""
    x, counts = np.unique(x, return_counts=True)
    written = []  # for each number of decimals, which values it writes
    for decimals in range(_MOST_DECIMALS + 1):
        scaled = x * 10**decimals
        if abs(scaled).max() > (2**52 if not decimals else 2**23 if single else 1e12):
            break
        if single and decimals and np.median(abs(scaled)) > 1e6:  # any such float32 seems whole
            break
        written.append(is_whole(scaled, single))
        if few_enough(~written[-1], counts):
            # Large floats are whole because they have no room for a fraction.
            return None if single and abs(scaled).max() > 2**24 else decimals
    return _decimals_if_partly_rounded(x, counts, written)


def _decimals_if_partly_rounded(
    x: np.ndarray, counts: np.ndarray, written: list[np.ndarray]
) -> int | None:
    """A density would never give the rounded values. So the others get a very fine grid."""
    for decimals, whole in enumerate(written[:-_FEWEST_FURTHER_DECIMALS]):
        rounded = whole & (x != 0)
        share = counts[rounded].sum() / counts[x != 0].sum()
        if rounded.sum() >= FEWEST_PERSONS and share >= _LEAST_ROUNDED_SHARE:
            finest = min(decimals + _MOST_FURTHER_DECIMALS, len(written) - 1)
            smallest = np.quantile(abs(x[~whole]), 0.01)
            keeps_digits = smallest * 10 ** (finest - _FEWEST_FURTHER_DECIMALS) >= 1
            return finest if keeps_digits else None
    return None


def as_floats(cells: pd.Series, name: Any, dtype: str) -> np.ndarray:
    """Numbers, or text that is numbers. Durations are in microseconds."""
    if dtype.startswith("timedelta"):
        cells = pd.to_timedelta(cells) / pd.Timedelta(1, "us")
    numbers = pd.to_numeric(cells.astype(object) if cells.dtype == "category" else cells, "coerce")
    if (odd := numbers.isna() & cells.notna()).any():
        present = cells.dropna().astype(str)
        raise ValueError(text.explain(name, present, cells[odd].astype(str), "numbers"))
    if pd.api.types.infer_dtype(cells) == "string":  # to_numeric can be off in the last digit
        numbers = cells.astype(float)
    return numbers.to_numpy(float, na_value=math.nan)


def is_whole(x: np.ndarray, single: bool) -> np.ndarray:
    """Whether each value is a whole number, but for the rounding of float32 or float64."""
    with np.errstate(invalid="ignore"):
        return abs(x - x.round()) <= (1.5e-7 if single else 1e-14) * abs(x)
