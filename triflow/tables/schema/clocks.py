"""Read cells as times on a wall clock, and put such times back into their zones.

``times.py`` models a time as its zone's clocks show it, since habits follow the clock and not UTC.
Times are ``datetime64[us]`` arrays here, and a *moment* is such a time as an integer: the number of
microseconds since 1970. A zone is a name that a model file can hold.
"""

import datetime
import functools
import math
import zoneinfo
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from triflow.tables import dtypes
from triflow.tables.io import dates

TIME = "datetime64[us]"
NO_TIME = np.datetime64("NaT", "us")
EPOCH = np.datetime64(0, "us")
DAY = 86_400_000_000

# Among dates such as 20240131, 00000000 is a placeholder for "none", and 99999999 for "no end".
# Each entry has the time that stands for one, which no real date can be, its pattern and its digit.
_PLACEHOLDERS = [
    (np.datetime64("0000-01-01", "us"), "0+", "0"),
    (np.datetime64("10000-01-01", "us"), "9{6,}", "9"),
]


class Clocks(NamedTuple):
    """n times, each on its own clock.

    Attributes:
        wall: What the clock shows ``(n,)``, or NaT for a missing cell.
        offsets: How many seconds it is ahead of UTC ``(n,)``, or NaN without a zone.
        zones: The name of its zone ``(n,)``, or None.
    """

    wall: np.ndarray
    offsets: np.ndarray
    zones: np.ndarray

    @classmethod
    def missing(cls, count: int) -> "Clocks":
        return cls(np.full(count, NO_TIME), np.full(count, math.nan), np.full(count, None))

    def in_zone(self, zone: str | None, name: Any) -> np.ndarray:
        """Convert the times ``(n,)`` to a column's zone. Times without a zone stay as they are."""
        wall = self.wall.copy()
        elsewhere = ~np.isnan(self.offsets) & (self.zones != zone)
        if elsewhere.any():
            if zone is None:
                raise ValueError(f"column {name!r} has a time zone, and had none in training")
            instants = wall[elsewhere] - self.offsets[elsewhere].astype("timedelta64[s]")
            converted = pd.DatetimeIndex(instants, tz="UTC").tz_convert(_zone_named(zone))
            wall[elsewhere] = converted.tz_localize(None).to_numpy(TIME)
        return wall


def read(name: Any, cells: pd.Series, form: str, last_year: int | None) -> Clocks:
    """Read a column's cells, which are times, objects, text or numbers such as 20240131.

    Text is tried in the format ``form`` first. ``last_year`` is as for ``dates.parse``.
    """
    cells = dtypes.without_categories(cells)
    if not cells.count():
        return Clocks.missing(len(cells))
    if cells.dtype.kind == "M":
        return _read_timestamps(cells)
    content = types.infer_dtype(cells)
    if content == "string":
        return _read_text(name, cells.astype(object), form, last_year)
    if not types.is_numeric_dtype(cells) and content != "integer":
        return _read_objects(name, cells)
    if not dates.is_compact(form):
        raise TypeError(f"column {name!r} must hold times, not numbers")
    return _read_text(name, as_digits(cells), form, last_year)


def write(times: pd.Series, form: str) -> pd.Series:
    """Write times as text. A format of digits alone writes placeholders as zeros or nines."""
    if not dates.is_compact(form):
        return dates.write(times, form)
    width = len(f"{datetime.date(2000, 1, 1):{form}}")
    written = dates.write(times.mask(times.isin([time for time, _, _ in _PLACEHOLDERS])), form)
    for time, _, digit in _PLACEHOLDERS:
        written = written.astype(object).mask(times.to_numpy() == time, digit * width)
    return written


def localised(times: pd.Series, zone: str) -> pd.Series:
    """Put wall-clock times into a zone. An hour that occurs twice is read as summer time."""
    is_summer = np.ones(len(times), dtype=bool)
    return times.dt.tz_localize(_zone_named(zone), ambiguous=is_summer, nonexistent="shift_forward")


def as_digits(numbers: pd.Series) -> pd.Series:
    """Write numbers as text, and whole ones without a point."""
    written = numbers.astype(object).map(str).astype(object)
    return written.str.removesuffix(".0").where(numbers.notna())


def _read_timestamps(cells: pd.Series) -> Clocks:
    clocks = Clocks.missing(len(cells))
    clocks.wall[:] = cells.dt.tz_localize(None).to_numpy(TIME)
    if cells.dt.tz is not None:
        in_utc = cells.dt.tz_convert(None).to_numpy(TIME)
        clocks.offsets[:] = (clocks.wall - in_utc) / np.timedelta64(1, "s")
        clocks.zones.fill(_name_of_zone(cells.dt.tz))
    return clocks


def _read_text(name: Any, cells: pd.Series, form: str, last_year: int | None) -> Clocks:
    clocks = Clocks.missing(len(cells))
    if dates.is_compact(form):
        for time, pattern, _ in _PLACEHOLDERS:
            clocks.wall[cells.str.fullmatch(pattern, na=False).to_numpy(bool)] = time
    unread = np.isnat(clocks.wall) & cells.notna().to_numpy()
    if unread.any():
        parsed = dates.parse_preferring(name, cells.to_numpy()[unread], form, last_year)
        clocks.wall[unread] = parsed.wall
        clocks.offsets[unread] = parsed.offsets
        clocks.zones[unread] = [*map(_name_of_offset, parsed.offsets)]
    return clocks


def _read_objects(name: Any, cells: pd.Series) -> Clocks:
    clocks = Clocks.missing(len(cells))
    zone_names: dict[int, str | None] = {}  # The keys are ids, as some zones cannot be hashed.
    for row, cell in zip(np.flatnonzero(cells.notna()), cells.dropna(), strict=True):
        if isinstance(cell, datetime.time):
            cell = datetime.datetime.combine(EPOCH.item(), cell)
        if not isinstance(cell, datetime.date | np.datetime64):
            raise TypeError(f"column {name!r} must hold times, but it has {cell!r}")
        if isinstance(cell, datetime.datetime) and cell.tzinfo:
            identity = id(cell.tzinfo)
            if identity not in zone_names:
                zone_names[identity] = _name_of_zone(cell.tzinfo)
            clocks.zones[row] = zone_names[identity]
            clocks.offsets[row] = (cell.utcoffset() or datetime.timedelta()).total_seconds()
            cell = cell.replace(tzinfo=None)
        clocks.wall[row] = cell
    return clocks


def _name_of_zone(zone: datetime.tzinfo) -> str | None:
    """Name a zone, with a prefix such as "dateutil/" if it is not of pandas' default library."""
    zone_class = type(zone)
    if zone_class.__name__ == "tzlocal":
        return "tzlocal()"
    offset = zone.utcoffset(None)
    if offset is not None and zone_class.__name__ in ("timezone", "tzoffset", "tzutc"):
        return _name_of_offset(offset.total_seconds())
    name = pa.scalar(datetime.datetime(2000, 1, 1, tzinfo=zone)).type.tz
    if "/" not in name or type(pd.Timestamp(0, tz=name).tz) is zone_class:
        return name
    library, *_ = zone_class.__module__.split(".")
    return f"{library}/{name}"


@functools.cache
def _name_of_offset(seconds: float) -> str | None:
    if math.isnan(seconds):
        return None
    hours, minutes = divmod(abs(int(seconds)) // 60, 60)
    sign = "-" if seconds < 0 else "+"
    return f"{sign}{hours:02}:{minutes:02}" if seconds else "UTC"


def _zone_named(name: str) -> Any:
    """Turn a zone's name into a ``tz`` for pandas, which does not know the prefix "zoneinfo/"."""
    key = name.removeprefix("zoneinfo/")
    return name if key == name else zoneinfo.ZoneInfo(key)
