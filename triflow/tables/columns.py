"""A fitted column turns its cells into *parts*, rows of float64 with NaN for missing, and back.

A number is one part, in units of its last decimal. A category is one part, its code. A time is
three: the week or month, the day within it, and the time of day. ``IMPOSSIBLE`` marks a cell that
no part can stand for.
"""

import dataclasses
import datetime
import math
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triflow.tables import text

IMPOSSIBLE = -1e300
_DAY = 86_400 * 10**6


class Part(NamedTuple):
    """What is known of a part before its values are looked at. What is None is to be inferred."""

    label: Any
    levels: int | None = None  # if it is a category
    low: float | None = None
    high: float | None = None
    step: float | None = None
    limits: tuple[float, float] = (-1e290, 1e290)  # of its dtype
    unit: float = 1.0


@dataclass
class NumberColumn:
    """``decimals`` is None if the values are not rounded.

    ``spellings`` are common values that miss their rounding by a last bit, as 0.1 + 0.2 does.
    """

    name: Any
    dtype: str
    decimals: int | None
    cells: str = "number"  # or "decimal", or "text"
    spellings: list[float] = dataclasses.field(default_factory=list)

    def encode(self, cells: pd.Series) -> np.ndarray:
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


@dataclass
class CategoryColumn:
    """``levels`` are in the order of their codes. ``declared`` has a pandas categorical's own."""

    name: Any
    dtype: str
    levels: list[Any]
    ordered: bool = False
    declared: list[Any] | None = None
    declared_ordered: bool = False

    def encode(self, cells: pd.Series) -> np.ndarray:
        """A cell that is no level is tried as text, which is how files and commands have it."""
        levels, (found, distinct) = self._typed(self.levels), pd.factorize(cells)
        codes: dict[Any, int] = {}
        for code, level in enumerate(levels):
            if isinstance(level, bool | np.bool_):
                codes |= dict.fromkeys((str(level).lower(), str(level).upper()), code)
            if isinstance(level, float) and level.is_integer():
                codes[str(int(level))] = code
            codes |= {str(level).strip(): code, str(level): code}
        codes |= {level: code for code, level in enumerate(levels)}
        known = [codes.get(cell, codes.get(str(cell), IMPOSSIBLE)) for cell in distinct]
        return np.array([*known, math.nan], dtype=float)[found][None]

    def decode(self, parts: np.ndarray) -> pd.Series:
        codes, levels = np.nan_to_num(parts[0], nan=-1).astype(int), self._typed(self.levels).array
        if self.declared is not None:
            declared = pd.Index(self._typed(self.declared))
            levels = pd.Categorical(levels, declared, self.declared_ordered)
        cells = levels.take(codes, allow_fill=True)
        return pd.Series(cells, dtype=object if cells.dtype.name == "object" else None)

    def _typed(self, levels: list[Any]) -> pd.Series:
        if self.dtype.startswith("interval"):
            pairs = [tuple(level) for level in levels]
            return pd.Series(pd.arrays.IntervalArray.from_tuples(pairs, dtype=self.dtype))
        return pd.Series(levels, dtype=self.dtype)


@dataclass
class TimeColumn:
    """Times on the wall clock of their zone, to the microsecond.

    ``calendar`` is "week", or "month start" or "month end" for monthly dates. Weeks are counted
    from the day ``origin``. ``cells`` is "timestamp", "date", "time", or the format of text.
    """

    name: Any
    dtype: str
    cells: str
    zone: str | None
    calendar: str = "week"
    origin: int = 0

    def wall_clock(self, cells: pd.Series) -> pd.Series:
        """The cells as times without a zone."""
        times = cells
        if self.cells == "time":
            times = pd.to_datetime(
                "1970-01-01 " + cells.map(str, na_action="ignore"), format="ISO8601"
            )
        elif pd.api.types.infer_dtype(cells) == "string":
            own = "%" in self.cells and text.reads(cells.dropna(), self.cells)
            times = text.parse_dates(
                cells, self.cells if own else text.date_format(self.name, cells.dropna())
            )
        elif cells.notna().any() and pd.api.types.is_numeric_dtype(cells):
            raise TypeError(f"column {self.name!r} must hold times, not numbers")
        times = pd.to_datetime(times, utc=times.dtype == object and self.zone is not None)
        if times.dt.tz is not None and self.zone is None:
            raise ValueError(f"column {self.name!r} has a time zone, and had none in training")
        return times if times.dt.tz is None else times.dt.tz_convert(self.zone).dt.tz_localize(None)

    def encode(self, cells: pd.Series) -> np.ndarray:
        times = self.wall_clock(cells).to_numpy("datetime64[us]")
        days, clock = np.divmod(times.view(np.int64), _DAY)
        if self.calendar == "week":
            period, day = np.divmod(days - self.origin, 7)
        else:
            period = times.astype("datetime64[M]").view(np.int64)
            day = abs(days - self._first_days(period))
        return np.where(np.isnat(times), math.nan, np.stack([period, day, clock]))

    def decode(self, parts: np.ndarray) -> pd.Series:
        period, day, clock = np.nan_to_num(parts).astype(np.int64)
        moments = ((self._first_days(period) + day) * _DAY + clock).view("datetime64[us]")
        times = pd.Series(moments).mask(np.isnan(parts[0]))
        if self.zone:
            summer = np.ones(len(times), dtype=bool)
            times = times.dt.tz_localize(self.zone, ambiguous=summer, nonexistent="shift_forward")
        if self.cells in ("date", "time"):
            return getattr(times.dt, self.cells).astype(self.dtype)
        if self.cells == "ISO8601":
            return (
                times.map(datetime.datetime.isoformat, na_action="ignore")
                .astype(self.dtype)
                .where(times.notna())
            )
        if self.cells != "timestamp":
            return times.dt.strftime(self.cells).astype(self.dtype).where(times.notna())
        return times.astype(self.dtype)

    def parts(self) -> list[Part]:
        reach = 3400 if self.calendar != "week" else 14_000  # within the years that pandas can hold
        return [
            Part(
                self.name,
                limits=(-reach - self.origin // 7, reach - self.origin // 7),
                low=-math.inf,
            ),
            Part(f"{self.name} (day)", levels=7),
            Part(f"{self.name} (clock)", limits=(0, _DAY - 1)),
        ]

    def _first_days(self, period: np.ndarray) -> np.ndarray:
        if self.calendar == "week":
            return self.origin + 7 * period
        end = self.calendar == "month end"
        return (period + end).view("datetime64[M]").astype("datetime64[D]").view(np.int64) - end


Column = NumberColumn | CategoryColumn | TimeColumn
_KINDS = {"number": NumberColumn, "category": CategoryColumn, "time": TimeColumn}


def kind_of(column: Column) -> str:
    return next(name for name, kind in _KINDS.items() if isinstance(column, kind))


def to_config(column: Column) -> dict[str, Any]:
    return {"kind": kind_of(column), **dataclasses.asdict(column)}


def from_config(config: dict[str, Any]) -> Column:
    return _KINDS[config["kind"]](**{key: config[key] for key in config.keys() - {"kind"}})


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
