"""A column of dates or times, and how one is fitted to its cells."""

import datetime
import functools
import math
import re
import zoneinfo
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow
from pandas.api import types

from triflow.tables.io import dates
from triflow.tables.kinds import Time
from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.tables.schema.columns import Column, Measure
from triflow.tables.schema.parts import IMPOSSIBLE, Part

DAY = 86_400 * 10**6
_YEAR = 365 * DAY
_PERIODS = {"week": 7 * DAY, "day": DAY, "moment": 1}
_PERIODS_A_YEAR = {"week": 365.2425 / 7, "day": 365.2425}
_MOST_SENTINELS = 3  # at each end


def _moment(text: str) -> int:
    return int(np.datetime64(text, "us").view(np.int64))


PYTHON_RANGE = _moment("0001-01-01"), _moment("9999-12-31T23:59:59.999999")
_NANOSECOND_RANGE = _moment("1677-09-23"), _moment("2262-04-10")
# No record is this early or this late, so even one such date is a placeholder.
_PLAUSIBLE_RANGE = _moment("1000-01-01"), _moment("2200-01-01")
# Among dates written as numbers, 0 and 99999999 stand for these moments, which no date can be.
_ZEROS, _NINES = _moment("0000-01-01"), _moment("10000-01-01")


class Clocks(NamedTuple):
    """Times as ``datetime64[us]`` on their own clocks, with offsets in seconds, and zones."""

    wall: np.ndarray
    offsets: np.ndarray
    zones: np.ndarray


@dataclass
class TimeColumn(Column):
    """Times on the wall clock of their zone, to the microsecond.

    Attributes:
        cells: "timestamp", "date", "time", or the format of text or of numbers such as 20240131.
        zone: The zone of all cells, if they have one.
        calendar: "week", or "month start" or "month end" for monthly dates. A time that is counted
            from another may have "day" or "moment", which leave the later parts at 0.
        origin: The day from which weeks, days or moments are counted.
        zones: The cells' zones, if they have several. A last part then says which.
        sentinels: Moments that stand apart, such as an open end in 9999. A first part then says
            which of them a cell is, or 0 for none.
        last_year: The latest year that two digits stand for.
    """

    name: Any
    dtype: str
    cells: str
    zone: str | None
    calendar: str = "week"
    origin: int = 0
    zones: list[str] = field(default_factory=list)
    sentinels: list[int] = field(default_factory=list)
    last_year: int | None = None

    kind = "time"

    @property
    def holds_times(self) -> bool:
        return True

    @property
    def calendar_parts(self) -> slice:
        """Where the period, the day and the time of day are among its parts."""
        return slice(1, 4) if self.sentinels else slice(0, 3)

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

    def describe(self) -> tuple[str, str]:
        zones = [self.zone] if self.zone else self.zones
        support = ", ".join([f"by {self.calendar}", *zones[:5]])
        for day in np.array(self.sentinels, "datetime64[us]").astype("datetime64[D]"):
            support += f"; or {day}"
        return "time", support

    def positions(self, cells: pd.Series) -> np.ndarray:
        return (self.wall_clock(cells) - np.datetime64(0, "us")) / np.timedelta64(1, "us")

    @functools.cached_property
    def size(self) -> int:
        return bool(self.sentinels) + 3 + bool(self.zones)

    @property
    def is_monthly(self) -> bool:
        return self.calendar not in _PERIODS

    def lengths(self) -> tuple[list[Fraction], Fraction]:
        """What one of each part is in seconds, and the origin; or in months, for monthly dates."""
        if self.is_monthly:
            return [Fraction(1)], Fraction(self.calendar == "month end", 2)
        lengths = _PERIODS[self.calendar], DAY, 1
        return [Fraction(own, 10**6) for own in lengths], Fraction(self.origin * DAY, 10**6)

    def wall_clock(self, cells: pd.Series) -> np.ndarray:
        """The cells as ``datetime64[us]``."""
        return self._in_own_zone(self.read(cells))

    def read(self, cells: pd.Series) -> Clocks:
        cells = cells.astype(object) if cells.dtype == "category" else cells
        none = np.full(len(cells), math.nan), np.full(len(cells), None)
        if not cells.count():
            return Clocks(np.full(len(cells), "NaT", "datetime64[us]"), *none)
        if cells.dtype.kind == "M":
            wall = cells.dt.tz_localize(None).to_numpy("datetime64[us]")
            if cells.dt.tz is None:
                return Clocks(wall, *none)
            ahead = wall - cells.dt.tz_convert(None).to_numpy("datetime64[us]")
            zones = np.full(len(cells), zone_name(cells.dt.tz), dtype=object)
            return Clocks(wall, ahead / np.timedelta64(1, "s"), zones)
        if types.is_numeric_dtype(cells) or types.infer_dtype(cells) in ("string", "integer"):
            return self._read_written(cells)
        return _read_objects(self.name, cells)

    def encode_exactly(self, cells: pd.Series) -> np.ndarray:
        clocks = self.read(cells)
        parts = self.parted(self._in_own_zone(clocks))
        if not self.zones:
            return parts
        codes = {zone: float(code) for code, zone in enumerate(self.zones)}
        own = [codes.get(zone, IMPOSSIBLE) for zone in clocks.zones]
        return np.vstack([parts, np.where(np.isnan(parts[0]), math.nan, own)])

    def parted(self, times: np.ndarray) -> np.ndarray:
        """The parts of times on the wall clock, but for that of a zone."""
        parts = list(self.split(times))
        if self.sentinels:
            which = pd.Index(self.sentinels).get_indexer(times.view(np.int64)) + 1
            parts = [which, *np.where(which, math.nan, parts)]
        return np.where(np.isnat(times), math.nan, np.stack(parts))

    def decode(self, parts: np.ndarray) -> pd.Series:
        times, codes = pd.Series(self.joined(parts)), np.nan_to_num(parts[-1])
        if self.zones:
            own = [localised(times[codes == k], zone) for k, zone in enumerate(self.zones)]
            times = pd.concat([part.astype(object) for part in own]).sort_index()
        elif self.zone:
            times = localised(times, self.zone)
        return self._as_cells(times)

    def joined(self, parts: np.ndarray) -> np.ndarray:
        """The times on the wall clock that these parts make up."""
        whole, first = np.nan_to_num(parts).astype(np.int64), int(bool(self.sentinels))
        period, day, clock = whole[first : first + 3]
        moments = self._starts(period) + day * DAY + clock
        # The last week may run past the last day that a date can hold.
        low, high = self._range()
        moments -= DAY * -((high - moments.clip(high)) // DAY)
        moments = moments.clip(low)
        if self.sentinels:
            moments = np.where(whole[0], np.array([0, *self.sentinels])[whole[0]], moments)
        return np.where(np.isnan(parts[0]), np.datetime64("NaT"), moments.view("datetime64[us]"))

    def parts(self, times: np.ndarray) -> list[Part]:
        """``times`` are the training cells on the wall clock."""
        low, high = self._range()
        ordinary = np.setdiff1d(times.view(np.int64), self.sentinels)
        ends = np.array(
            [max(ordinary[0] - 100 * _YEAR, low), min(ordinary[-1] + 100 * _YEAR, high)]
        )
        first, last = self.split(ends.view("datetime64[us]"))[0].tolist()
        year = 12 if self.is_monthly else _PERIODS_A_YEAR.get(self.calendar)
        parts = [
            Part(self.name, limits=(first, last), low=-math.inf, year=year),
            Part(f"{self.name} (day)", levels=7),
            Part(f"{self.name} (clock)", limits=(0, DAY - 1), from_zero=True),
        ]
        if self.sentinels:
            parts.insert(0, Part(f"{self.name} (sentinel)", levels=1 + len(self.sentinels)))
            parts = [part._replace(learned=True) for part in parts]
        return parts + [Part(f"{self.name} (zone)", levels=len(self.zones))] * bool(self.zones)

    def _read_written(self, cells: pd.Series) -> Clocks:
        is_text = types.infer_dtype(cells) == "string"
        if not is_text and not dates.is_compact(self.cells):
            raise TypeError(f"column {self.name!r} must hold times, not numbers")
        written = cells.astype(object) if is_text else as_digits(cells)
        placeholders = {}
        if dates.is_compact(self.cells):
            for moment, pattern in ((_ZEROS, "0+"), (_NINES, "9{6,}")):
                placeholders[moment] = written.str.fullmatch(pattern, na=False).to_numpy(bool)
                written = written.mask(placeholders[moment])
        wall, offsets = np.full(len(cells), "NaT", "datetime64[us]"), np.full(len(cells), math.nan)
        if written.count():
            own = "%" in self.cells and dates.reads(written.dropna(), self.cells)
            parsed = dates.parse(self.name, written, self.cells if own else None, self.last_year)
            wall, offsets = parsed[:2]
        for moment, rows in placeholders.items():
            wall[rows] = np.datetime64(moment, "us")
        return Clocks(wall, offsets, np.array([_offset_name(o) for o in offsets], dtype=object))

    def _in_own_zone(self, clocks: Clocks) -> np.ndarray:
        wall, foreign = clocks.wall.copy(), ~np.isnan(clocks.offsets) & (clocks.zones != self.zone)
        if foreign.any() and not self.zones:
            if self.zone is None:
                raise ValueError(f"column {self.name!r} has a time zone, and had none in training")
            instants = wall[foreign] - clocks.offsets[foreign].astype("timedelta64[s]")
            own = pd.DatetimeIndex(instants).tz_localize("UTC").tz_convert(_as_zone(self.zone))
            wall[foreign] = own.tz_localize(None).to_numpy("datetime64[us]")
        if self.cells == "time":  # text has it on another day
            return wall - wall.astype("datetime64[D]") + np.datetime64(0, "us")
        return wall

    def _as_cells(self, times: pd.Series) -> pd.Series:
        if self.cells in ("date", "time"):
            return getattr(times.dt, self.cells).astype(self.dtype)
        if self.cells == "timestamp":
            unit = re.match(r"datetime64\[(\w+)", self.dtype)
            return times.dt.as_unit(unit[1]) if unit else times.astype(self.dtype)
        present, numeric = times.notna(), types.is_numeric_dtype(self.dtype)
        digits = (
            len(datetime.date(2000, 1, 1).strftime(self.cells))
            if dates.is_compact(self.cells)
            else 0
        )
        marks = {_ZEROS: "0" * digits, _NINES: "9" * digits} if digits else {}
        rows = {mark: times.to_numpy().view(np.int64) == moment for moment, mark in marks.items()}
        written = dates.write(times.mask(sum(rows.values(), 0 * present) > 0), self.cells)
        for mark, own in rows.items():
            written = written.astype(object).mask(own, mark)
        written = written.map(int, na_action="ignore") if numeric else written
        return written.where(present, None).astype(self.dtype).where(present)

    def _range(self) -> tuple[int, int]:
        return _NANOSECOND_RANGE if self.dtype.startswith("datetime64[ns") else PYTHON_RANGE

    def split(self, times: np.ndarray) -> np.ndarray:
        """The period, the day within it, and the time of day."""
        moments = times.view(np.int64)
        if self.is_monthly:
            period = times.astype("datetime64[M]").view(np.int64)
        else:
            period = (moments - self.origin * DAY) // _PERIODS[self.calendar]
        day, clock = np.divmod(moments - self._starts(period), DAY)
        return np.stack([period, abs(day), clock])

    def _starts(self, period: np.ndarray) -> np.ndarray:
        if not self.is_monthly:
            return self.origin * DAY + _PERIODS[self.calendar] * period
        end = self.calendar == "month end"
        days = (period + end).view("datetime64[M]").astype("datetime64[D]").view(np.int64) - end
        return days * DAY


def fit_times(name: Any, cells: pd.Series, kind: Time) -> tuple[TimeColumn, list[Part]]:
    """The column for these cells, of which some are present."""
    present = cells.dropna()
    content = types.infer_dtype(present.astype(object) if cells.dtype == "category" else present)
    column = TimeColumn(name, str(cells.dtype), "timestamp", None, last_year=kind.last_year)
    if content in ("date", "time"):
        column.cells = content
    elif content == "string" or types.is_numeric_dtype(cells):
        written = present.astype(object) if content == "string" else as_digits(present)
        column.cells = kind.format or dates.compact_format(written) or ""
        if content == "string" and not dates.is_compact(column.cells):
            _, _, column.cells, column.last_year = dates.parse(
                name, written, kind.format, kind.last_year
            )
    clocks = column.read(present)
    zones = pd.Series(clocks.zones).value_counts().index.tolist()
    if zones and np.isnan(clocks.offsets).any():
        raise ValueError(f"column {name!r} has times with a zone and times without; give all one")
    column.zone, column.zones = (zones[0], []) if len(zones) == 1 else (None, zones)

    column.sentinels = _find_sentinels(clocks.wall.view(np.int64))
    times = pd.DatetimeIndex(clocks.wall[~np.isin(clocks.wall.view(np.int64), column.sentinels)])
    if times.nunique() > 2 and (times.is_month_start.all() or times.is_month_end.all()):
        column.calendar = "month start" if times.is_month_start.all() else "month end"
    else:
        # Rounded down to whole years of weeks, so that it is no row's date.
        column.origin = int(times.to_numpy("datetime64[D]").min().view(np.int64)) // 364 * 364
    return column, column.parts(clocks.wall)


def as_digits(numbers: pd.Series) -> pd.Series:
    """Numbers as text, whole ones without a point."""
    written = numbers.astype(object).map(str, na_action="ignore").astype(object)
    return written.str.removesuffix(".0").where(numbers.notna())


def zone_name(zone: datetime.tzinfo) -> str:
    """A zone's name, behind that of its library if pandas would choose another."""
    library, kind = type(zone).__module__.partition(".")[0], type(zone).__name__
    if kind == "tzlocal":
        return "tzlocal()"
    if (fixed := zone.utcoffset(None)) is not None and kind in ("timezone", "tzoffset", "tzutc"):
        return str(_offset_name(fixed.total_seconds()))
    name = pyarrow.scalar(datetime.datetime(2000, 1, 1, tzinfo=zone)).type.tz
    own = type(pd.Timestamp(0, tz=name).tz) is type(zone) or "/" not in name
    return name if own else f"{library}/{name}"


def _as_zone(name: str) -> Any:
    """pandas knows the prefixes of the other libraries."""
    own = name.removeprefix("zoneinfo/")
    return name if own == name else zoneinfo.ZoneInfo(own)


@functools.cache
def _offset_name(seconds: float) -> str | None:
    if math.isnan(seconds):
        return None
    hours, minutes = divmod(abs(int(seconds)) // 60, 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}" if seconds else "UTC"


def _read_objects(name: Any, cells: pd.Series) -> Clocks:
    wall = np.full(len(cells), "NaT", "datetime64[us]")
    offsets, zones = np.full(len(cells), math.nan), np.full(len(cells), None)
    names: dict[int, str] = {}
    for place in np.flatnonzero(cells.notna()):
        cell = cells.array[place]
        if isinstance(cell, datetime.time):
            cell = datetime.datetime.combine(datetime.date(1970, 1, 1), cell)
        if not isinstance(cell, datetime.date | np.datetime64):
            raise TypeError(f"column {name!r} must hold times, but it has {cell!r}")
        if isinstance(cell, datetime.datetime) and (zone := cell.tzinfo):
            zones[place] = names.get(id(zone)) or names.setdefault(id(zone), zone_name(zone))
            offsets[place] = (cell.utcoffset() or datetime.timedelta()).total_seconds()
            cell = cell.replace(tzinfo=None)
        wall[place] = cell
    return Clocks(wall, offsets, zones)


def localised(times: pd.Series, zone: str) -> pd.Series:
    summer = np.ones(len(times), dtype=bool)
    return times.dt.tz_localize(_as_zone(zone), ambiguous=summer, nonexistent="shift_forward")


def _find_sentinels(moments: np.ndarray) -> list[int]:
    """The first and last few moments, if a wide gap parts them from the rest."""
    distinct, counts = np.unique(moments, return_counts=True)
    odd = (distinct < _PLAUSIBLE_RANGE[0]) | (distinct >= _PLAUSIBLE_RANGE[1])
    if odd.all() or odd.sum() > 2 * _MOST_SENTINELS:
        return []
    found, rest, counts = distinct[odd].tolist(), distinct[~odd].tolist(), counts[~odd].tolist()
    for end, inner in ((0, 1), (-1, -2)):
        for _ in range(_MOST_SENTINELS):
            if len(rest) < 10 or counts[end] < FEWEST_PERSONS:
                break
            span = rest[len(rest) * 9 // 10] - rest[len(rest) // 10]
            if abs(rest[end] - rest[inner]) < max(5 * _YEAR, span / 4):
                break
            found.append(rest.pop(end))
            counts.pop(end)
    return sorted(found)
