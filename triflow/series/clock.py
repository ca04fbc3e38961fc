"""A series' times as *ticks*: whole months, weekdays or equal spans, or else plain numbers."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.tables import dtypes
from triflow.tables.io import dates
from triflow.tables.kinds import Time
from triflow.tables.schema import clocks
from triflow.tables.schema.clocks import DAY, TIME
from triflow.tables.schema.times import TimeColumn, fit_times

_YEAR_IN_DAYS = 365.2425
_MOST_DECIMALS = 6  # Gaps of rounded times are rounded, so that 0.3 - 0.2 equals 0.2 - 0.1.
_LAST_DAY = 31  # As a day of the month, it stands for each month's end.
_FEWEST_WEEKDAYS = 15  # So many different dates without a weekend are no coincidence.


@dataclass(frozen=True)
class Clock:
    """Turns the cells of a time column into ticks, and back.

    Attributes:
        dtype: That of the cells.
        calendar: What ticks count: "number", "month", "weekday", "wall" for spans on the wall
            clock, or "instant" for spans in UTC.
        column: How the cells are written, unless they are numbers.
        span: The microseconds of such a span.
        offset: The microseconds by which all times lie after the start of their tick.
        day: The day of the month, for monthly times.
    """

    name: Any
    dtype: str
    calendar: str = "number"
    column: TimeColumn | None = None
    span: int = 1
    offset: int = 0
    day: int = 1

    @classmethod
    def fitted(cls, name: Any, cells: pd.Series, kind: Any) -> "Clock":
        """Find the coarsest calendar that holds all of these times. ``kind`` is a declared one."""
        cells = dtypes.without_categories(dtypes.plain(cells))
        _check_present(name, cells)
        if isinstance(cells.dtype, pd.PeriodDtype):
            raise TypeError(f"column {name!r} holds periods; convert them with dt.to_timestamp()")
        if cells.dtype.kind == "m" or (
            types.is_numeric_dtype(cells) and not _are_dates(cells, kind)
        ):
            return cls(name, str(cells.dtype))
        column, _ = fit_times(
            name, cells.drop_duplicates(), kind if isinstance(kind, Time) else Time()
        )
        clock = cls(name, str(cells.dtype), "wall", column)
        wall, instants = (np.unique(times) for times in clock._microseconds(cells))

        hours, days = wall % DAY, pd.DatetimeIndex(wall.astype(TIME))
        if np.ptp(hours):
            span = int(np.gcd.reduce(np.diff(instants)))
            offset = int(instants[0] % span)
            return dataclasses.replace(clock, calendar="instant", span=span, offset=offset)
        clock = dataclasses.replace(clock, span=DAY, offset=int(hours[0]))
        if days.is_month_end.all() or days.day.nunique() == 1:
            day = _LAST_DAY if days.is_month_end.all() else int(days.day[0])
            return dataclasses.replace(clock, calendar="month", day=day)
        is_daily = len(days) >= _FEWEST_WEEKDAYS and np.median(np.diff(wall)) == DAY
        if is_daily and (days.day_of_week < 5).all():
            return dataclasses.replace(clock, calendar="weekday")
        return clock

    def ticks(self, cells: pd.Series) -> np.ndarray:
        """Give the ticks ``(n,)`` of some cells, and refuse times that the calendar lacks."""
        ticks, is_off = self._read(cells)
        if is_off.any():
            raise ValueError(
                f"column {self.name!r} has {cells.iloc[is_off.argmax()]}, which lies between "
                "the times that the model was fitted to; resample the rows to those"
            )
        return ticks

    def nearest_ticks(self, cells: pd.Series) -> np.ndarray:
        """Give the ticks ``(n,)`` in which some cells lie."""
        ticks, _ = self._read(cells)
        return ticks

    def _read(self, cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Give the ticks in which some cells lie, and mark those that are not exactly on one."""
        cells = dtypes.without_categories(dtypes.plain(cells))
        _check_present(self.name, cells)
        if self.column is None:
            numbers = cells.dt.total_seconds() if cells.dtype.kind == "m" else cells
            if not types.is_numeric_dtype(numbers):
                raise TypeError(f"column {self.name!r} must hold numbers, as it did in training")
            # Going by its shortest digits makes 0.1 in float32 the same time as in float64.
            exact = numbers.astype(str) if numbers.dtype == "float32" else numbers
            return exact.astype(float).to_numpy(), np.full(len(cells), False)
        wall, instants = self._microseconds(cells)
        moments = instants if self.calendar == "instant" else wall
        if self.calendar == "month":
            ticks = wall.astype(TIME).astype("datetime64[M]").astype(np.int64)
        elif self.calendar == "weekday":
            ticks = np.busday_count(
                np.datetime64(0, "D"), wall.astype(TIME).astype("datetime64[D]")
            )
        else:
            ticks = (moments - self.offset) // self.span
        return ticks.astype(float), self.moments(ticks) != moments

    def cells(self, ticks: np.ndarray) -> pd.Series:
        """Invert ``ticks``."""
        if self.column is None:
            numbers = pd.Series(ticks.round(2 * _MOST_DECIMALS))
            is_duration = self.dtype.startswith("timedelta")
            return (pd.to_timedelta(numbers, "s") if is_duration else numbers).astype(self.dtype)
        distinct, places = np.unique(ticks.round().astype(np.int64), return_inverse=True)
        times = pd.Series(self.moments(distinct).astype(TIME))
        zone = self.column.zone or next(iter(self.column.zones), None)
        if zone:
            times = clocks.localised(times, "UTC" if self.calendar == "instant" else zone)
        if self.dtype.startswith("datetime64"):
            times = times.astype(self.dtype)
        else:
            times = self.column.decode(self.column.encode(times))
        return times.take(places).reset_index(drop=True)

    @property
    def cycles(self) -> list[float]:
        """The ticks in a day, a week and a year, as far as the calendar has those."""
        if self.column is None:
            return []
        if self.calendar == "month":
            return [12.0]
        if self.calendar == "weekday":
            return [5.0, _YEAR_IN_DAYS * 5 / 7]
        return [days * DAY / self.span for days in (1, 7, _YEAR_IN_DAYS)]

    @property
    def hints(self) -> dict[str, Any]:
        """How to read the column from a file, as fields of a ``ColumnHint``."""
        if self.column:
            return self.column.hints
        return {"content": "durations" if self.dtype.startswith("timedelta") else "numbers"}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Clock":
        column = config["column"] and TimeColumn(**config["column"])
        return dataclasses.replace(cls(**config), column=column)

    def _microseconds(self, cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Give the times on the wall clock and in UTC, since 1970. Without a zone they agree."""
        assert self.column
        read = clocks.read(self.name, cells, self.column.cells, self.column.last_year)
        wall = read.in_zone(self.column.zone, self.name) if self.column.zone else read.wall
        offsets = (1e6 * np.nan_to_num(read.offsets)).astype(np.int64)
        return wall.astype(np.int64), read.wall.astype(np.int64) - offsets

    def moments(self, ticks: np.ndarray) -> np.ndarray:
        """Give the microseconds since 1970 of whole ticks."""
        if self.calendar == "month":
            starts, next_starts = ((ticks + k).astype("M8[M]").astype("M8[D]") for k in (0, 1))
            days = np.minimum(starts + self.day, next_starts) - 1
        elif self.calendar == "weekday":
            days = np.busday_offset(np.datetime64(0, "D"), ticks)
        else:
            return ticks * self.span + self.offset
        return days.astype(TIME).astype(np.int64) + self.offset


def gaps_between(ticks: np.ndarray) -> np.ndarray:
    """Give the differences ``(n - 1,)`` of ticks, without the errors of rounding."""
    gaps = np.diff(ticks)
    is_rounded = np.allclose(ticks, ticks.round(_MOST_DECIMALS), rtol=1e-14, atol=1e-12)
    return gaps.round(_MOST_DECIMALS) if is_rounded else gaps


def _are_dates(numbers: pd.Series, kind: Any) -> bool:
    """Tell whether numbers are dates such as 20240131."""
    if kind is not None:
        return isinstance(kind, Time) or kind == "time"
    return bool(dates.compact_format(clocks.as_digits(numbers.drop_duplicates())))


def _check_present(name: Any, cells: pd.Series) -> None:
    is_lacking = cells.isna() | (cells.abs() == math.inf if cells.dtype.kind == "f" else False)
    if is_lacking.any():
        raise ValueError(
            f"column {name!r} has no time in row {cells.index[is_lacking][0]!r}; drop that row"
        )
