"""A column of dates or times, and how one is fitted to its cells.

A time is encoded as three numbers, its *parts*: its *period* (a week or a month), the day within
that, and the time of day. So weekdays and opening hours are each a simple law. A *moment* is a time
in microseconds since 1970, and a *sentinel* is a placeholder date, such as 9999-12-31.
``guessing.py`` calls ``fit_times``, and ``clocks.py`` reads and writes the cells.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.tables import dtypes
from triflow.tables.io import dates
from triflow.tables.kinds import Time
from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.tables.schema import clocks
from triflow.tables.schema.clocks import DAY, EPOCH, NO_TIME, TIME
from triflow.tables.schema.columns import Column, Measure
from triflow.tables.schema.parts import IMPOSSIBLE, Part


def _moments(*times: str) -> list[int]:
    return np.array(times, TIME).view(np.int64).tolist()


_SECOND, _YEAR = 1_000_000, 365 * DAY
_PERIODS = {"week": 7 * DAY, "day": DAY, "moment": 1}
_PERIODS_A_YEAR = {"week": 365.2425 / 7, "day": 365.2425, "month start": 12, "month end": 12}
_ORIGIN_DAYS = 364  # The origin is rounded down to 52 weeks, so that it is no row's date.
_REACH = 100 * _YEAR  # Samples stay this close to the training times.
_SHOWN_ZONES = 5  # A summary lists so many.

PYTHON_RANGE = _moments("0001-01-01", "9999-12-31T23:59:59.999999")
_NANOSECOND_RANGE = _moments("1677-09-23", "2262-04-10")

# No record is this early or this late, so even one such date is a sentinel.
_EARLIEST, _LATEST = _moments("1000-01-01", "2200-01-01")
_MOST_SENTINELS = 3  # Each end of a column's range may have so many.
# Another date is a sentinel if it is common, and if the gap to the next date is at least five years
# and a quarter of the range between the first and the last decile. That needs ten distinct dates.
_LEAST_GAP, _LEAST_RELATIVE_GAP, _FEWEST_DATES = 5 * _YEAR, 0.25, 10


@dataclass(frozen=True)
class TimeColumn(Column):
    """Times on the wall clock of their zone, to the microsecond.

    Attributes:
        cells: "timestamp", "date", "time", or the format of text or of numbers such as 20240131.
        zone: The zone of all cells, if they have one.
        calendar: The period: "week", or "month start" or "month end" for monthly dates. A time that
            is counted from another may have "day" or "moment", which leave the later parts at 0.
        origin: The day since 1970 from which weeks, days or moments are counted.
        zones: The cells' zones, if they have several. A further, last part then says which.
        sentinels: Moments that stand apart, such as an open end in 9999. A further, first part then
            says which of them a cell is, or 0 for none.
        last_year: The latest year that two digits stand for.

    Examples:
        >>> column = TimeColumn("day", "datetime64[us]", "timestamp", None)
        >>> column.encode(pd.Series(["1970-01-17 00:00:01"])).ravel().tolist()
        [2.0, 2.0, 1000000.0]
    """

    kind = "time"

    name: Any
    dtype: str
    cells: str
    zone: str | None
    calendar: str = "week"
    origin: int = 0
    zones: list[str] = field(default_factory=list)
    sentinels: Sequence[int] = ()
    last_year: int | None = None

    @property
    def calendar_parts(self) -> slice:
        """Where the period, the day and the time of day are among its parts."""
        return slice(1, 4) if self.sentinels else slice(0, 3)

    @functools.cached_property
    def size(self) -> int:  # type: ignore[override]
        return self.calendar_parts.stop + bool(self.zones)

    @property
    def holds_times(self) -> bool:
        return True

    @property
    def is_monthly(self) -> bool:
        return self.calendar not in _PERIODS

    @property
    def measure(self) -> Measure | None:
        if self.zones:
            return None
        lengths, origin = self.lengths()
        clock = self.is_monthly, self.zone, self.cells == "time"
        return Measure(clock, dict(enumerate(lengths, self.calendar_parts.start)), origin)

    @property
    def hints(self) -> dict[str, Any]:
        # The column itself reads dates such as 20240131, which may have zeros for none.
        hints: dict[str, Any] = {"content": None if dates.is_compact(self.cells) else "dates"}
        if "%" in self.cells:
            hints |= {"date_format": self.cells, "last_year": self.last_year}
        return hints

    def lengths(self) -> tuple[list[Fraction], Fraction]:
        """Give the lengths of a period, a day and a microsecond, and the origin, in seconds.

        Monthly dates count in months, and a month's end lies half a month after its start.
        """
        if self.is_monthly:
            return [Fraction(1)], Fraction(self.calendar == "month end", 2)
        microseconds = _PERIODS[self.calendar], DAY, 1, self.origin * DAY
        *lengths, origin = (Fraction(count, _SECOND) for count in microseconds)
        return lengths, origin

    def describe(self) -> tuple[str, str]:
        zones = [self.zone] if self.zone else self.zones[:_SHOWN_ZONES]
        support = ", ".join([f"by {self.calendar}", *zones])
        for day in np.array(self.sentinels, TIME).astype("datetime64[D]"):
            support += f"; or {day}"
        return "time", support

    # From cells to parts.

    def positions(self, cells: pd.Series) -> np.ndarray:
        return as_microseconds(self.wall_clock(cells))

    def wall_clock(self, cells: pd.Series) -> np.ndarray:
        """Read n cells as times ``(n,)`` on the column's clock."""
        return self._on_its_clock(clocks.read(self.name, cells, self.cells, self.last_year))

    def encode_exactly(self, cells: pd.Series) -> np.ndarray:
        read = clocks.read(self.name, cells, self.cells, self.last_year)
        parts = self.parted(self._on_its_clock(read))
        if not self.zones:
            return parts
        codes = pd.Index(self.zones, dtype=object).get_indexer(read.zones)
        zone_part = np.select([np.isnat(read.wall), codes < 0], [math.nan, IMPOSSIBLE], codes)
        return np.vstack([parts, zone_part])

    def parted(self, times: np.ndarray) -> np.ndarray:
        """Turn times ``(n,)`` on the column's clock into all its parts, except the zone's code."""
        parts = self.split(times)
        if self.sentinels:
            sentinel_codes = pd.Index(self.sentinels).get_indexer(times.view(np.int64)) + 1
            parts = np.vstack([sentinel_codes, np.where(sentinel_codes, math.nan, parts)])
        return np.where(np.isnat(times), math.nan, parts)

    def split(self, times: np.ndarray) -> np.ndarray:
        """Split times ``(n,)`` into the period, the day in it and the time of day ``(3, n)``."""
        moments = times.view(np.int64)
        if self.is_monthly:
            periods = times.astype("datetime64[M]").view(np.int64)
        else:
            periods = (moments - self.origin * DAY) // _PERIODS[self.calendar]
        days, time_of_day = np.divmod(moments - self._starts(periods), DAY)
        return np.stack([periods, abs(days), time_of_day])  # From a month's end, days count back.

    def parts(self, times: np.ndarray) -> list[Part]:
        """Describe its parts, given the training times ``(n,)`` on its clock."""
        ordinary = np.setdiff1d(times.view(np.int64), self.sentinels)
        earliest, latest = self._range
        ends = (ordinary[[0, -1]] + [-_REACH, _REACH]).clip(earliest, latest)
        first, last = self.split(ends.astype(TIME))[0].tolist()
        year = _PERIODS_A_YEAR.get(self.calendar)
        # A sentinel has no period, day or clock. The rule that says so needs all four in the flow.
        part = functools.partial(Part, learned=bool(self.sentinels))
        parts = [
            part(self.name, limits=(first, last), low=-math.inf, year=year),
            part(f"{self.name} (day)", levels=7),
            part(f"{self.name} (clock)", limits=(0, DAY - 1), from_zero=True),
        ]
        if self.sentinels:
            parts.insert(0, part(f"{self.name} (sentinel)", levels=1 + len(self.sentinels)))
        if self.zones:
            parts.append(Part(f"{self.name} (zone)", levels=len(self.zones)))
        return parts

    def _on_its_clock(self, read: clocks.Clocks) -> np.ndarray:
        """Convert times to the column's zone. With several zones, each time keeps its clock."""
        times = read.wall if self.zones else read.in_zone(self.zone, self.name)
        if self.cells == "time":  # A time of day is read with an arbitrary date, so drop that.
            return EPOCH + (times - times.astype("datetime64[D]"))
        return times

    def _starts(self, periods: np.ndarray) -> np.ndarray:
        """Give the moment from which the days of each period are counted."""
        if not self.is_monthly:
            return self.origin * DAY + _PERIODS[self.calendar] * periods
        if self.calendar == "month end":
            return _month_starts(periods + 1) - DAY
        return _month_starts(periods)

    @property
    def _range(self) -> list[int]:
        """The first and the last moment that its dtype holds."""
        return _NANOSECOND_RANGE if self.dtype.startswith("datetime64[ns") else PYTHON_RANGE

    # From parts to cells.

    def joined(self, parts: np.ndarray) -> np.ndarray:
        """Turn parts ``(size, n)`` into times ``(n,)`` on the column's clock."""
        wholes = np.nan_to_num(parts).astype(np.int64)
        periods, days, time_of_day = wholes[self.calendar_parts]
        moments = self._starts(periods) + days * DAY + time_of_day
        # The last week may run past the dtype's range. Its times move back by whole days.
        first, last = self._range
        moments = moments.clip(first, last - (last - moments) % DAY)
        if self.sentinels:
            codes = wholes[0]  # Code 0 is an ordinary time, and code k is the k-th sentinel.
            moments = np.where(codes, np.take([0, *self.sentinels], codes), moments)
        return np.where(np.isnan(parts[0]), NO_TIME, moments.view(TIME))

    def decode(self, parts: np.ndarray) -> pd.Series:
        times = pd.Series(self.joined(parts))
        if self.zones:
            codes = np.nan_to_num(parts[-1])
            by_zone = [
                clocks.localised(times[codes == code], zone).astype(object)
                for code, zone in enumerate(self.zones)
            ]
            times = pd.concat(by_zone).sort_index()
        elif self.zone:
            times = clocks.localised(times, self.zone)

        if self.cells == "timestamp":
            is_typed = self.dtype.startswith("datetime64")
            return times.dt.as_unit(self._resolution) if is_typed else times.astype(self.dtype)
        if self.cells in ("date", "time"):
            return getattr(times.dt, self.cells).astype(self.dtype)
        written, present = clocks.write(times, self.cells), times.notna()
        if types.is_numeric_dtype(self.dtype):
            written = written.map(int, na_action="ignore")
        return written.where(present, None).astype(self.dtype).where(present)

    @property
    def _resolution(self) -> str:
        """The unit of a dtype such as "datetime64[ns, UTC]"."""
        return self.dtype.removeprefix("datetime64[")[:2].rstrip(",]")


def fit_times(name: Any, cells: pd.Series, kind: Time) -> tuple[TimeColumn, list[Part]]:
    """Fit a column to cells, not all of which are missing, and describe its parts."""
    dtype, cells = str(cells.dtype), cells.dropna()
    form, last_year = _form_of(name, cells, kind)
    read = clocks.read(name, cells, form, last_year)

    zones = pd.Series(read.zones).value_counts().index.tolist()
    if zones and np.isnan(read.offsets).any():
        raise ValueError(f"column {name!r} has times with a zone and times without; give all one")
    zone = zones.pop() if len(zones) == 1 else None

    moments = read.wall.view(np.int64)
    sentinels = _find_sentinels(moments)
    calendar, origin = _calendar_of(np.setdiff1d(moments, sentinels))
    column = TimeColumn(name, dtype, form, zone, calendar, origin, zones, sentinels, last_year)
    return column, column.parts(read.wall)


def as_microseconds(times: np.ndarray) -> np.ndarray:
    """Count the microseconds since 1970 in float64, with NaN for a missing time."""
    return (times - EPOCH) / np.timedelta64(1, "us")


def _calendar_of(moments: np.ndarray) -> tuple[str, int]:
    """Choose the calendar and the origin for distinct moments in ascending order."""
    times = pd.DatetimeIndex(moments.view(TIME))
    if times.size > 2:  # Fewer dates can be at a month's start or end by chance.
        if times.is_month_start.all():
            return "month start", 0
        if times.is_month_end.all():
            return "month end", 0
    return "week", moments.item(0) // (_ORIGIN_DAYS * DAY) * _ORIGIN_DAYS


def _month_starts(months: np.ndarray) -> np.ndarray:
    return months.view("datetime64[M]").astype(TIME).view(np.int64)


def _form_of(name: Any, cells: pd.Series, kind: Time) -> tuple[str, int | None]:
    """Infer ``TimeColumn.cells`` and ``TimeColumn.last_year`` from cells, none missing."""
    content = types.infer_dtype(dtypes.without_categories(cells))
    if content == "string":
        written = cells.astype(object)
        form = kind.format or dates.compact_format(written) or ""
        if dates.is_compact(form):
            return form, kind.last_year
        parsed = dates.parse(name, written, kind.format, kind.last_year)
        return parsed.form, parsed.last_year
    if types.is_numeric_dtype(cells):
        return kind.format or dates.compact_format(clocks.as_digits(cells)) or "", kind.last_year
    return content if content in ("date", "time") else "timestamp", kind.last_year


def _find_sentinels(moments: np.ndarray) -> list[int]:
    """Find the few moments that are implausible, or that are common and far from all others."""
    distinct, counts = np.unique(moments, return_counts=True)
    is_implausible = (distinct < _EARLIEST) | (distinct >= _LATEST)
    if is_implausible.all() or is_implausible.sum() > 2 * _MOST_SENTINELS:
        return []  # The column really is about so early or so late a time.
    common = distinct[counts >= FEWEST_PERSONS]
    sentinels, rest = distinct[is_implausible].tolist(), distinct[~is_implausible].tolist()
    for end, neighbour in ((0, 1), (-1, -2)):  # Work inwards from each end in turn.
        for _ in range(_MOST_SENTINELS):
            count = len(rest)
            if count < _FEWEST_DATES or rest[end] not in common:
                break
            spread = rest[count * 9 // 10] - rest[count // 10]
            if abs(rest[end] - rest[neighbour]) < max(_LEAST_GAP, _LEAST_RELATIVE_GAP * spread):
                break
            sentinels.append(rest.pop(end))
    return sorted(sentinels)
