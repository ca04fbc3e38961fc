"""Recognise, read and write columns of dates that are text or digits.

It serves ``conversion`` for files, and the schema for frames that hold dates as text. A column is
read in rounds, one for each format and zone among its cells, and ``date_formats`` supplies each
round's format. Nothing is guessed: a column with two readings, day first and month first, is an
error unless an earlier file has settled the order.
"""

import contextlib
import datetime
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triflow.tables.io import date_formats
from triflow.tables.io.cells import TEXT, as_mask, is_filled, map_distinct, sample_of
from triflow.tables.io.date_formats import LONGEST_DATE, format_of, in_standard_spelling
from triflow.tables.kinds import how_to_declare

_DATE_START = re.compile(rf"(?i)\W*(?:T?\d|(?:{date_formats.NAMES}).*\d)")
# A season such as 2019/20 has the shape of a year and a month, but there is no such month.
_SEASON = re.compile(r"\d{4}[-/](?:00|1[3-9]|[2-9]\d)|(?:00|1[3-9]|[2-9]\d)/\d{4}")
_YEAR = r"(?<!\d)(?:19|20)\d\d(?!\d)"
_DAY = r"(?<!\d)[0-3]?\d(?!\d)"
# It matches short text in which a year stands near the number of a day, a week or a quarter.
_NEARLY_A_DATE = (
    rf"(?s)(?=.{{0,40}}\Z)(?:\D{{0,16}}(?:{_DAY}\D{{1,16}}){{1,2}}{_YEAR}|{_YEAR}\D{{1,3}}{_DAY})"
)

# For each length of a date in digits: its format, and the fewest distinct dates that show a column
# to be dates. Six digits need more, since ordinary numbers often pass for a year and a month.
_COMPACT_FORMATS = {
    6: ("%Y%m", 6),
    8: ("%Y%m%d", 3),
    10: ("%Y%m%d%H", 3),
    12: ("%Y%m%d%H%M", 3),
    14: ("%Y%m%d%H%M%S", 3),
}
_COMPACT_DATE = re.compile(r"(?:18|19|20|21|29|99)\d+")  # 2999 and 9999 stand for an open end.
_COMPACT_PLACEHOLDER = re.compile("0+|9{6,}")
_ISO_FORMAT = re.compile(r"%Y-%m-%d(?:[T ]%H:%M(?::%S(?:\.%f)?)?)?")
# Arrow's strptime is the C library's, which lacks fractions of a second and names of zones.
_ARROW_FORMAT = re.compile(r"(?:[^%]|%[YymdbBaAHIMSp])*")
# Two-digit years up to so many years ahead may be in the future, as expiry dates are.
_YEARS_AHEAD = 10


class Parsed(NamedTuple):
    """A column's times as they were written.

    Attributes:
        wall: The local (wall-clock) times, as ``datetime64[us]`` of shape ``(n,)``.
        offsets: Their seconds ahead of UTC, ``(n,)``. NaN for a time without an offset.
        form: A format that writes them again, in which %:z is +01:00 and %#z is +01.
        last_year: The latest year that two digits stand for. None if the years have four.
    """

    wall: np.ndarray
    offsets: np.ndarray
    form: str
    last_year: int | None


@dataclass
class _Reading:
    """One attempt to read a column, which ``_read`` fills in round by round.

    Attributes:
        wall: As in ``Parsed``, but two-digit years are in any century.
        offsets: As in ``Parsed``.
        has_short_year: Which cells have a year of two digits, ``(n,)``.
        examples: Each format that some cells have, and one of those cells without its zone.
        zone: The longest zone, as it is written.
        misfit: A cell that could not be read, if the attempt failed.
    """

    wall: np.ndarray
    offsets: np.ndarray
    has_short_year: np.ndarray
    examples: dict[str, str] = field(default_factory=dict)
    zone: str = ""
    misfit: str | None = None

    @property
    def fits(self) -> bool:
        return self.misfit is None

    @property
    def form(self) -> str:
        """The most detailed of the formats."""
        return max(self.examples, key=lambda form: (len(form), "%B" in form))

    @property
    def span(self) -> np.timedelta64:
        return np.nanmax(self.wall) - np.nanmin(self.wall)


def has_date_shape(cell: Any) -> bool:
    """Whether the cell is text with the shape of a date, a time of day, or both."""
    if not isinstance(cell, str) or len(cell) > LONGEST_DATE or not _DATE_START.match(cell):
        return False
    bare, _ = date_formats.split_zone(in_standard_spelling(cell))
    return format_of(bare, "dmy") is not None and not _SEASON.fullmatch(bare)


def is_date(text: pd.Series) -> pd.Series:
    """Which cells have the shape of a date, a time of day, or both."""
    return pd.Series(map(has_date_shape, text.tolist()), text.index, dtype=bool)


def resembles_dates(text: pd.Series) -> bool:
    """Whether nine in ten cells have a year and a day, week or quarter, in whatever format."""
    return text.astype(object).str.match(_NEARLY_A_DATE, na=False).mean() > 0.9


def compact_format(digits: pd.Series) -> str | None:
    """The format of text such as 20240131, if each cell is a date, all zeros or all nines."""
    distinct = set()
    for cell in digits:
        if _COMPACT_PLACEHOLDER.fullmatch(cell):
            continue
        if not _COMPACT_DATE.fullmatch(cell):  # Ordinary numbers fail here within a few cells.
            return None
        distinct.add(cell)
    length, *other_lengths = {*map(len, distinct)} or {0}
    form, fewest_dates = _COMPACT_FORMATS.get(length, (None, 0))
    if form is None or other_lengths or len(distinct) < fewest_dates:
        return None
    return form if reads(sorted(distinct), form) else None


def is_compact(form: str) -> bool:
    """Whether a format writes digits alone, as in 20240131."""
    return bool(re.fullmatch(r"%Y(?:%[mdHMSj])*", form))


def is_clock(form: str) -> bool:
    """Whether a format has a time of day and no date."""
    return not re.search("%[YymbBdjxc]|ISO", form)


def reads(text: Any, form: str) -> bool:
    """Whether one format reads all cells of a series or a list."""
    return _read_as(_as_arrow(text), form).fits


def cure(name: Any) -> str:
    """What to do about dates that cannot be read unaided, for errors."""
    return (
        f"pass one with kinds={{{name!r}: Time('%d/%m/%Y')}} (--date-format), or "
        f"{how_to_declare(name, 'category')}"
    )


def parse(
    name: Any,
    cells: pd.Series | pa.Array,
    form: str | None = None,
    last_year: int | None = None,
    likely_formats: Sequence[str] = (),
) -> Parsed:
    """Read a column of text as times.

    Args:
        name: The column's name, for errors.
        cells: The text, of which some may be missing.
        form: The format that all cells must have.
        last_year: The latest year that two digits can stand for.
        likely_formats: Without ``form``, the first of these that fits is taken. If none fits, they
            still say whether the day or the month comes first.

    Examples:
        >>> parse("sold", pd.Series(["31/01/2024", "1/2/2024"])).form
        '%d/%m/%Y'
    """
    text = _as_arrow(cells)
    if form and form != "ISO8601":
        reading = _read_as(text, form)
        if reading.misfit is not None:
            raise ValueError(
                f"column {name!r} holds {reading.misfit[:40]!r}, which is no time in {form!r}"
            )
    else:
        reading, form = _find_reading(name, text, likely_formats)
    return _completed(name, reading, form, last_year)


def parse_preferring(name: Any, cells: np.ndarray, form: str, last_year: int | None) -> Parsed:
    """Do as ``parse`` does with this format if all cells have it, and otherwise without one."""
    text = _as_arrow(cells)
    if "%" in form and (reading := _read_as(text, form)).fits:
        return _completed(name, reading, form, last_year)
    return parse(name, text, None, last_year)


def _completed(name: Any, reading: _Reading, form: str, last_year: int | None) -> Parsed:
    """Settle the centuries and the named zones of a reading that fits."""
    wall, offsets, has_short_year = reading.wall, reading.offsets, reading.has_short_year
    if has_short_year.any():
        short_year_times = wall[has_short_year]
        last_year = last_year or _choose_last_year(name, short_year_times)
        wall[has_short_year] = _into_century(short_year_times, last_year)
    if "%Z" in form and np.isnan(offsets).all():  # Zones that have names were read as UTC.
        offsets = np.where(np.isnat(wall), np.nan, 0)
    return Parsed(wall, offsets, form, last_year if "%y" in form else None)


def write(times: pd.Series, form: str) -> pd.Series:
    """Timestamps as text in a format from ``parse``, with None for the missing ones."""

    def write_one(time: datetime.datetime) -> str:
        if form == "ISO8601":
            return time.isoformat()
        # strftime lacks two of the zone's directives, and may not pad a year to four digits.
        filled = form
        if "%:z" in form or "%#z" in form:
            offset = re.sub(r"^(...)", r"\1:", time.strftime("%z"))
            filled = form.replace("%:z", offset).replace("%#z", offset.removesuffix(":00"))
        return time.strftime(filled.replace("%Y", f"{time.year:04}"))

    written = [None if pd.isna(time) else write_one(time) for time in times]
    return pd.Series(written, times.index, dtype=object)


def _as_arrow(text: Any) -> pa.Array:
    if isinstance(text, pa.Array):
        return text
    return pa.array(np.asarray(text, dtype=object), TEXT, from_pandas=True)


def _find_reading(name: Any, text: pa.Array, likely_formats: Sequence[str]) -> tuple[_Reading, str]:
    """A reading and its format: the first likely format that fits, or else the only possible."""
    first_cell = text[is_filled(text).argmax()].as_py()
    formats = list(likely_formats)
    if first_cell.isdigit() and (compact := compact_format(text.drop_null().to_pandas())):
        formats.append(compact)
    for form in formats:
        if (reading := _read_as(text, form)).fits:
            return reading, form

    readings = _possible_readings(text)
    likely_starts = {_first_field(form) for form in likely_formats if re.search("%-?m", form)}
    likely_readings = [
        reading for reading in readings if _first_field(reading.form) in likely_starts
    ]
    match likely_readings or readings:
        case [reading]:
            return reading, date_formats.with_zone(reading.form, reading.zone)
    forms = " or ".join(reading.form for reading in readings)
    cause = f"could be {forms}" if readings else "have no format that fits them all"
    raise ValueError(
        f"the dates of column {name!r}, such as {first_cell[:40]!r}, {cause}; {cure(name)}"
    )


def _possible_readings(text: pa.Array) -> list[_Reading]:
    """The distinct readings that the orders of day, month and year give."""
    readings: list[_Reading] = []
    sample = sample_of(text)
    for order in date_formats.ORDERS:
        if any(_has_formats_of(earlier, order) for earlier in readings):
            continue
        if not _read_in_order(sample, order) or not (reading := _read_in_order(text, order)):
            continue
        if any(np.array_equal(reading.wall, earlier.wall, equal_nan=True) for earlier in readings):
            continue
        # Two-digit years seldom come first, as in 24/01/31. That order is a candidate only if it
        # gives a shorter span of dates than every other order that fits.
        if order != "ymd" or all(reading.span < earlier.span for earlier in readings):
            readings.append(reading)
    return readings


def _has_formats_of(reading: _Reading, order: str) -> bool:
    """Whether this order would give the reading's formats again, so that it need not be tried."""
    return all(format_of(cell, order) == form for form, cell in reading.examples.items())


def _first_field(form: str) -> str:
    """The letter of the day, month or year, whichever comes first in a format."""
    return "".join(re.findall("%-?([dmyY])", form)[:1])


def _read_in_order(text: pa.Array, order: str) -> _Reading | None:
    """The reading with each cell in its own format. None if it fails or mixes dates and clocks."""
    reading = _read(text, lambda bare, _: format_of(bare, order))
    is_mixed = len(set(map(is_clock, reading.examples))) > 1
    return reading if reading.fits and not is_mixed else None


def _read_as(text: pa.Array, form: str) -> _Reading:
    """The reading with all cells in one format, though each may have its own zone."""
    form = form.replace("%-", "%")  # strptime lacks %-d, but its %d also reads unpadded days.

    def format_for(_: str, zone: str) -> str | None:
        bare_form = date_formats.ZONE_DIRECTIVE.sub("", form) if zone else form
        needs_zone = re.search("%[:#]", bare_form)
        return None if needs_zone else bare_form

    return _read(text, format_for)


def _read(text: pa.Array, format_for: Callable[[str, str], str | None]) -> _Reading:
    """Read a column in rounds, of which most columns need one.

    Each round takes the longest cell that is left, and reads all cells in its format and zone.
    ``format_for`` gives that format, from the cell without its zone and from the zone.
    """
    count = len(text)
    reading = _Reading(
        wall=np.full(count, "NaT", dtype="datetime64[us]"),
        offsets=np.full(count, np.nan),
        has_short_year=np.zeros(count, dtype=bool),
    )
    unread = np.flatnonzero(is_filled(text))
    cells = text.drop_null()
    while cells:
        longest = pc.binary_length(cells).to_numpy().argmax()
        example = cells[longest].as_py()
        if example != in_standard_spelling(example):
            cells = map_distinct(cells, in_standard_spelling)
            continue
        bare, zone = date_formats.split_zone(example)
        form = format_for(bare, zone)
        if not form or np.isnat(example_time := _read_strictly([bare], form)[0]):
            reading.misfit = example
            break

        times = _read_quickly(_without_zone(cells, zone, at_end=example.endswith(zone)), form)
        times[longest] = example_time  # The loop must advance even if Arrow fails on this cell.
        is_unread = np.isnat(times)
        reading.wall[unread] = times
        if zone:
            reading.offsets[unread[~is_unread]] = date_formats.seconds_ahead(zone)
        if "%y" in form:
            reading.has_short_year[unread[~is_unread]] = True
        reading.examples[form] = bare
        reading.zone = max(reading.zone, zone, key=len)
        unread = unread[is_unread]
        cells = cells.filter(is_unread)
    return reading


def _without_zone(cells: pa.Array, zone: str, at_end: bool) -> pa.Array:
    """Cut this zone from the cells' end, or from before their year. Cells without it are null."""
    if not zone:
        return cells
    if at_end:
        has_zone = pc.ends_with(cells, zone)
        bare = pc.utf8_slice_codeunits(cells, 0, -len(zone))
    else:
        has_zone = pc.match_substring(cells, f"{zone} ")
        bare = pc.replace_substring(cells, f"{zone} ", " ")
    return pc.if_else(has_zone, bare, None)


def _read_quickly(cells: pa.Array, form: str) -> np.ndarray:
    """The times in one call to Arrow if it knows the format, and NaT where that does not fit."""
    if _ISO_FORMAT.fullmatch(form):
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast("timestamp[us]").to_numpy(zero_copy_only=False, writable=True)
    if not _ARROW_FORMAT.fullmatch(form):
        return _read_strictly(cells.to_pylist(), form)
    times = pc.strptime(cells, form, "us", error_is_null=True)
    wall = times.to_numpy(zero_copy_only=False, writable=True)
    # Arrow's %Y reads 24 as the year 24, and some versions read 31 April as 1 May. Cells that may
    # have been misread in these ways are read again by Python.
    early_days = np.flatnonzero(as_mask(pc.less_equal(pc.day(times), 3)))
    rolled_over = early_days[as_mask(pc.match_substring_regex(cells.take(early_days), "29|30|31"))]
    doubtful = np.union1d(rolled_over, np.flatnonzero(wall < np.datetime64("1000")))
    wall[doubtful] = _read_strictly(cells.take(doubtful).to_pylist(), form)
    return wall


def _read_strictly(cells: list[str | None], form: str) -> np.ndarray:
    """The times as Python reads them, and NaT where the format does not fit."""
    times = pd.to_datetime(np.array(cells, dtype=object), format=form, errors="coerce", utc=True)
    wall = times.tz_localize(None).to_numpy("datetime64[us]", copy=True)
    for index in np.flatnonzero(np.isnat(wall)):  # pandas 2 reads no year outside 1678 to 2261.
        with contextlib.suppress(ValueError):
            wall[index] = datetime.datetime.strptime(cells[index] or "", form)
    return wall


def _years(wall: np.ndarray) -> np.ndarray:
    return wall.astype("datetime64[Y]").view(np.int64) + 1970


def _choose_last_year(name: Any, wall: np.ndarray) -> int:
    """The latest year that two digits mean: this year, or ten later if some fall in between.

    ``wall`` has the times as ``strptime`` reads them, which is with years from 1969 to 2068.
    """
    this_year = datetime.date.today().year
    years = _years(wall)
    near_years = years[(years > this_year) & (years <= this_year + _YEARS_AHEAD)]
    has_far_years = years.max() > this_year + _YEARS_AHEAD  # These are moved back a century.
    option = f"kinds={{{name!r}: Time(last_year=...)}} (--last-year)"
    if near_years.size and has_far_years:
        raise ValueError(
            f"column {name!r} has two-digit years whose century is in doubt, such as "
            f"{near_years[0] % 100:02}; give the latest year that they can be with {option}"
        )
    last_year = this_year + _YEARS_AHEAD if near_years.size else this_year
    if near_years.size or has_far_years:
        years = _years(_into_century(wall, last_year))
        warnings.warn(
            f"column {name!r} has two-digit years, which were read as {years.min()} to "
            f"{years.max()}; for another century, give the latest possible year with {option}",
            stacklevel=2,
        )
    return last_year


def _into_century(wall: np.ndarray, last_year: int) -> np.ndarray:
    """The times, moved by whole centuries into the hundred years that end with ``last_year``."""
    months = wall.astype("datetime64[M]")
    centuries = (last_year - _years(wall)) // 100
    return months + 1200 * centuries + (wall - months)
