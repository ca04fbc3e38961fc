"""Dates written as text or as digits."""

import contextlib
import datetime
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triflow.tables.io.cells import TEXT, as_mask, is_filled, map_distinct, some_of
from triflow.tables.kinds import how_to_declare

_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
_NAMED = {
    **{name: "%B" for name in _MONTHS.split()},
    **{name[:3]: "%b" for name in _MONTHS.split()},
    **{name: "%A" for name in _WEEKDAYS.split()},
    **{name[:3]: "%a" for name in _WEEKDAYS.split()},
}
_FILLERS = re.compile(r"[\s,./:-]+|T|at|of|[年月日년월일]")
# A shape is a cell with 0 for each digit.
_SHAPE = str.maketrans("123456789", "0" * 9)
_TOKEN = re.compile(
    r"(?P<clock>00?:00(?::00(?:[.,]0+)?)?(?: ?[AaPp][Mm])?(?!0)|00? ?[AaPp][Mm]\b|(?<=T)0{6})"
    r"|0+|[A-Za-z]+|[\s,./:-]+|.",
    re.DOTALL,
)
_ZONE = re.compile(
    r"((?::\d\d|T\d{6})(?:[.,]\d+)?(?: ?[AaPp][Mm])?)"
    r"( ?(?:(?:UTC|GMT)?[+-]\d\d(?::?\d\d(?::\d\d)?)?|Z|UTC|GMT))(?= \d{4}$|$)"
)
_ZONE_FORMAT = re.compile(r" ?(?:(?:UTC|GMT)?%[:#]?z|%Z|(?<!%)Z$|UTC|GMT)")
_SPELLINGS = {r"(?<=\d)(?:st|nd|rd|th)\b": "", r"(?i)\bsept\b": "Sep", "[\xa0\u202f]": " "}
_SPELLINGS[r"(?i)\b([ap])\.m\."] = r"\1m"
_ORDERS = ("dmy", "mdy", "ymd")
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_LONGEST = 64
_DATE_START = re.compile(rf"(?i)\W*(?:T?\d|(?:{'|'.join(_NAMED)}).*\d)")
_SEASON = re.compile(r"\d{4}[-/](?:00|1[3-9]|[2-9]\d)|(?:00|1[3-9]|[2-9]\d)/\d{4}")
_ISO_FORMAT = re.compile(r"%Y-%m-%d(?:[T ]%H:%M(?::%S(?:\.%f)?)?)?")
# Arrow's strptime is the C library's, which lacks fractions of a second and names of zones.
_ARROW_FORMAT = re.compile(r"(?:[^%]|%[YymdbBaAHIMSp])*")
_NO_TIME = np.datetime64("NaT", "us")


class Parsed(NamedTuple):
    """Times as they were written.

    Attributes:
        wall: The times on their own clocks, as ``datetime64[us]``.
        offsets: Their seconds ahead of UTC; NaN for a time without an offset.
        form: A format that writes them again, in which %:z is +01:00 and %#z is +01.
        last_year: The latest year that two digits stand for; None if the years have four.
    """

    wall: np.ndarray
    offsets: np.ndarray
    form: str
    last_year: int | None


class _Reading(NamedTuple):
    """One way to read a column.

    Attributes:
        wall: As in ``Parsed``, but two-digit years are in any century.
        offsets: As in ``Parsed``.
        has_short_year: Which cells have a year of two digits.
        examples: Each format that some cells have, and one of these without its zone.
        zone: The longest zone, as it is written.
    """

    wall: np.ndarray
    offsets: np.ndarray
    has_short_year: np.ndarray
    examples: dict[str, str]
    zone: str

    @property
    def form(self) -> str:
        """The most detailed of the formats."""
        return max(self.examples, key=lambda form: (len(form), "%B" in form))


def has_date_shape(cell: str) -> bool:
    """Whether the cell has the shape of a date, a time of day, or both."""
    if len(cell) > _LONGEST or not _DATE_START.match(cell):
        return False
    bare, _ = _split_zone(_in_standard_spelling(cell))
    return _format_of(bare, "dmy") is not None and not _SEASON.fullmatch(bare)


def is_date(text: pd.Series) -> pd.Series:
    """Which cells have the shape of a date, a time of day, or both."""
    shaped = [isinstance(cell, str) and has_date_shape(cell) for cell in text.tolist()]
    return pd.Series(shaped, text.index, dtype=bool)


def resembles_dates(text: pd.Series) -> bool:
    """Whether cells in no format that we know still have a year and a day, week or quarter."""
    year, day = r"(?<!\d)(?:19|20)\d\d(?!\d)", r"(?<!\d)[0-3]?\d(?!\d)"
    near = rf"^\D{{0,16}}(?:{day}\D{{1,16}}){{1,2}}{year}|^{year}\D{{1,3}}{day}(?:\D|$)"
    return bool((text.str[:_LONGEST].str.contains(near) & (text.str.len() <= 40)).mean() > 0.9)


def compact_format(digits: pd.Series) -> str | None:
    """The format of text such as 20240131, if all of it is real dates, zeros or nines."""
    digits = digits[~digits.str.fullmatch("0+|9{6,}").astype(bool)].drop_duplicates()
    form = _COMPACT.get(len(digits.iloc[0])) if len(digits) else None
    if form is None or len(digits) < (6 if form == "%Y%m" else 3):
        return None
    years = rf"(?:18|19|20|21|99|29)\d{{{len(digits.iloc[0]) - 2}}}"
    shaped = digits.str.fullmatch(years).all()
    return form if shaped and reads(digits, form) else None


def is_compact(form: str) -> bool:
    """Whether a format writes digits alone, as in 20240131."""
    return bool(re.fullmatch(r"%Y(?:%[mdHMSj])*", form))


def is_clock(form: str) -> bool:
    """Whether a format has a time of day and no date."""
    return not re.search("%[YymbBdjxc]|ISO", form)


def reads(text: Any, form: str) -> bool:
    """Whether one format reads all cells of a series or a list."""
    return _read_as(_as_arrow(text), form) is not None


def parse(
    name: Any,
    cells: pd.Series | pa.Array,
    form: str | None = None,
    last_year: int | None = None,
    likely_formats: Sequence[str] = (),
) -> Parsed:
    """Read a column of text, in ``form`` or else in the first likely format that fits.

    Failing those, the cells must have only one reading, or one in a likely order of day and month.
    """
    text = _as_arrow(cells)
    if form and form != "ISO8601":
        if (reading := _read_as(text, form)) is None:
            odd = _first_misfit(text.drop_null(), form)
            raise ValueError(f"column {name!r} holds {odd[:40]!r}, which is no time in {form!r}")
    else:
        for form in likely_formats:
            if reading := _read_as(text, form):
                break
        else:
            reading = _read_unaided(name, text, likely_formats)
            form = _with_zone(reading.form, reading.zone)
    wall, offsets, short = reading.wall, reading.offsets, reading.has_short_year
    if short.any():
        last_year = last_year or _last_year(name, wall[short])
        wall[short] = _into_century(wall[short], last_year)
    if "%Z" in form and np.isnan(offsets).all():  # Zones that have names were read as UTC.
        offsets = np.where(np.isnat(wall), np.nan, 0)
    return Parsed(wall, offsets, form, last_year if "%y" in form else None)


def write(times: pd.Series, form: str) -> pd.Series:
    """The inverse of ``parse``, for a series of timestamps."""

    def write_one(time: datetime.datetime) -> str:
        if form == "ISO8601":
            return time.isoformat()
        offset = time.strftime("%z")
        minutes = f":{offset[3:]}"
        filled = form.replace("%:z", offset[:3] + minutes).replace("%Y", f"{time.year:04}")
        return time.strftime(filled.replace("%#z", offset[:3] + minutes.removeprefix(":00")))

    written = [None if pd.isna(time) else write_one(time) for time in times]
    return pd.Series(written, times.index, dtype=object)


def _as_arrow(text: Any) -> pa.Array:
    if isinstance(text, pa.Array):
        return text
    return pa.array(np.asarray(text, dtype=object), TEXT, from_pandas=True)


def _in_standard_spelling(cell: str) -> str:
    for pattern, standard in _SPELLINGS.items():
        cell = re.sub(pattern, standard, cell)
    return cell.strip()


def _split_zone(cell: str) -> tuple[str, str]:
    """The cell without its zone, and that; "" if there is none."""
    found = _ZONE.search(cell)
    return (cell[: found.start(2)] + cell[found.end(2) :], found[2]) if found else (cell, "")


def _seconds(zone: str) -> float:
    if found := re.search(r"([+-])(\d\d):?(\d\d)?:?(\d\d)?", zone):
        hours, minutes, seconds = (int(part or 0) for part in found.groups()[1:])
        return float(f"{found[1]}1") * (3600 * hours + 60 * minutes + seconds)
    return 0.0 if zone else np.nan


def _with_zone(form: str, zone: str) -> str:
    for pattern, directive in ((r"\d\d:[\d:]+", "%:z"), (r"\d{4}", "%z"), (r"\d\d", "%#z")):
        zone = re.sub(f"[+-]{pattern}", directive, zone)
    return form[:-3] + zone + " %Y" if form.endswith("%S %Y") else form + zone


def _format_of(cell: str, order: str) -> str | None:
    return _template(cell[: _LONGEST + 1].translate(_SHAPE), order)


@functools.lru_cache(4096)
def _template(shape: str, order: str) -> str | None:
    """The ``strptime`` format of a shape, with this order wherever the shape leaves it open."""
    pieces: list[str] = []
    numbers: list[int] = []
    for token in _TOKEN.finditer(shape):
        piece = token[0]
        if token["clock"]:
            piece = _clock_template(piece)
        elif piece[0] == "0":
            numbers.append(len(pieces))
        elif piece.lower() in _NAMED:
            piece = _NAMED[piece.lower()]
        elif not _FILLERS.fullmatch(piece):
            return None
        pieces.append(piece)
    sizes = [len(pieces[place]) for place in numbers]
    months, clocks = (
        sum(piece[:2] in starts for piece in pieces) for starts in (("%b", "%B"), ("%H", "%I"))
    )
    between = {"".join(pieces[a + 1 : b]) for a, b in itertools.pairwise(numbers)}
    fields = _fields(sizes, months, between, order) if sizes or months else [] if clocks else None
    if fields is None or clocks > 1 or (sizes == [8] and not clocks):
        return None
    for place, field in zip(numbers, fields, strict=True):
        pieces[place] = field
    return "".join(pieces)


def _fields(sizes: list[int], months: int, between: set[str], order: str) -> list[str] | None:
    """The directive for each number of a date, from their lengths and the marks between them."""
    kinds = "".join({1: "n", 2: "n", 4: "Y", 8: "C"}.get(size, "?") for size in sizes)
    if months == 1:
        both = ["%y", "%d"] if order == "ymd" else ["%d", "%y"]
        short = both if sizes[-1:] == [2] else None
        return {"nY": ["%d", "%Y"], "Yn": ["%Y", "%d"], "Y": ["%Y"], "nn": short}.get(kinds)
    marks = {mark.strip() for mark in between}
    if months or not (marks <= {"年", "月", "년", "월"} or marks in ({"-"}, {"/"}, {"."})):
        return None
    ordered = [f"%{letter}" for letter in order]
    return {
        "C": ["%Y%m%d"],
        "Ynn": ["%Y", "%m", "%d"],
        "nnY": ["%m", "%d", "%Y"] if order == "mdy" else ["%d", "%m", "%Y"],
        "nnn": ordered if sizes[-1:] == [2] else None,
        "Yn": ["%Y", "%m"] if "." not in marks and (sizes[-1:] == [2] or "年" in marks) else None,
        "nY": ["%m", "%Y"] if marks == {"/"} else None,
    }.get(kinds)


def _clock_template(shape: str) -> str:
    if shape == "0" * 6:
        return "%H%M%S"
    directives = iter(["%I" if shape[-1] in "mM" else "%H", "%M", "%S", "%f"])
    return re.sub("[AaPp][Mm]$", "%p", re.sub("0+", lambda _: next(directives), shape))


def _read_unaided(name: Any, text: pa.Array, likely_formats: Sequence[str]) -> _Reading:
    first_cell = text[int(is_filled(text).argmax())].as_py()
    form = compact_format(text.drop_null().to_pandas()) if first_cell.isdigit() else None
    if form and (reading := _read_as(text, form)):
        return reading
    readings: list[_Reading] = []
    sample = some_of(text, 100)
    for order in _ORDERS:
        if any(_follows(earlier, order) for earlier in readings):
            continue
        if not _read_in_order(sample, order) or not (reading := _read_in_order(text, order)):
            continue
        if any(np.array_equal(reading.wall, other.wall, equal_nan=True) for other in readings):
            continue
        # With two digits the year comes last, unless the dates lie closer if it comes first.
        if order != "ymd" or all(_span(reading) < _span(other) for other in readings):
            readings.append(reading)
    starts = {_first_field(form) for form in likely_formats if re.search("%-?m", form)}
    likely = [reading for reading in readings if _first_field(reading.form) in starts]
    for candidates in (readings, likely):
        if len(candidates) == 1:
            return candidates[0]
    forms = " or ".join(reading.form for reading in readings)
    cause = f"could be {forms}" if readings else "have no format that fits them all"
    raise ValueError(
        f"the dates of column {name!r}, such as {first_cell[:40]!r}, {cause}; {cure(name)}"
    )


def _follows(reading: _Reading, order: str) -> bool:
    """Whether this order of day, month and year gives the same formats."""
    return all(_format_of(cell, order) == form for form, cell in reading.examples.items())


def _span(reading: _Reading) -> np.timedelta64:
    return np.nanmax(reading.wall) - np.nanmin(reading.wall)


def _first_field(form: str) -> str:
    return "".join(re.findall("%-?([dmyY])", form)[:1])


def cure(name: Any) -> str:
    """What to do about dates that cannot be read unaided."""
    return (
        f"pass one with kinds={{{name!r}: Time('%d/%m/%Y')}} (--date-format), or "
        f"{how_to_declare(name, 'category')}"
    )


def _read_in_order(text: pa.Array, order: str) -> _Reading | None:
    reading = _read(text, lambda cell, _: _format_of(cell, order))
    return reading if reading and len(set(map(is_clock, reading.examples))) < 2 else None


def _read_as(text: pa.Array, form: str) -> _Reading | None:
    def without_zone(_: str, zone: str) -> str | None:
        bare = (_ZONE_FORMAT.sub("", form) if zone else form).replace("%-", "%")
        return None if re.search("%[:#]", bare) else bare

    return _read(text, without_zone)


def _first_misfit(text: pa.Array, form: str) -> str:
    """The first cell that the format does not read, which is found by halving."""
    while len(text) > 1:
        half = len(text) // 2
        text = text[half:] if _read_as(text[:half], form) else text[:half]
    return text[0].as_py()


def _read(text: pa.Array, format_of: Callable[[str, str], str | None]) -> _Reading | None:
    """None unless all cells are read. ``format_of`` takes a cell without its zone, and the zone.

    Each round reads all cells that have the format and the zone of the longest one that is left.
    Most columns need one round.
    """
    wall = np.full(len(text), _NO_TIME)
    offsets = np.full(len(text), np.nan)
    has_short_year = np.zeros(len(text), dtype=bool)
    examples: dict[str, str] = {}
    longest_zone = ""
    unread = np.flatnonzero(is_filled(text))
    cells = text.drop_null()
    while len(cells):
        longest = int(pc.binary_length(cells).to_numpy().argmax())
        example = cells[longest].as_py()
        if example != _in_standard_spelling(example):
            cells = map_distinct(cells, _in_standard_spelling)
            continue
        bare, zone = _split_zone(example)
        if not (form := format_of(bare, zone)) or np.isnat(time := _strictly([bare], form)[0]):
            return None
        times = _quickly(_without_zone(cells, zone, at_end=example.endswith(zone)), form)
        times[longest] = time  # So each round reads a cell, whatever Arrow makes of it.
        is_read = ~np.isnat(times)
        wall[unread] = times
        if zone:
            offsets[unread[is_read]] = _seconds(zone)
        if "%y" in form:
            has_short_year[unread[is_read]] = True
        examples[form] = bare
        longest_zone = max(longest_zone, zone, key=len)
        unread, cells = unread[~is_read], cells.filter(~is_read)
    return _Reading(wall, offsets, has_short_year, examples, longest_zone)


def _without_zone(cells: pa.Array, zone: str, at_end: bool) -> pa.Array:
    """Null for the cells that do not have this zone, at their end or else before their year."""
    if not zone:
        return cells
    if at_end:
        has_zone = pc.ends_with(cells, zone)
        bare = pc.utf8_slice_codeunits(cells, 0, -len(zone))
    else:
        has_zone = pc.match_substring(cells, f"{zone} ")
        bare = pc.replace_substring(cells, f"{zone} ", " ")
    return pc.if_else(has_zone, bare, pa.scalar(None, TEXT))


def _quickly(cells: pa.Array, form: str) -> np.ndarray:
    """The times in one call to Arrow; NaT where the format does not fit."""
    if _ISO_FORMAT.fullmatch(form):
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.timestamp("us")).to_numpy(zero_copy_only=False, writable=True)
    if not _ARROW_FORMAT.fullmatch(form):
        return _strictly(cells.to_pylist(), form)
    times = pc.strptime(cells, form, "us", error_is_null=True)
    wall = times.to_numpy(zero_copy_only=False, writable=True)
    # Arrow reads 24 as a year of four digits, and in some versions 31 April as 1 May.
    early = np.flatnonzero(as_mask(pc.less_equal(pc.day(times), 3)))
    rolled_over = early[as_mask(pc.match_substring_regex(cells.take(early), "29|30|31"))]
    doubtful = np.union1d(rolled_over, np.flatnonzero(wall < np.datetime64("1000")))
    wall[doubtful] = _strictly(cells.take(doubtful).to_pylist(), form)
    return wall


def _strictly(cells: list[str | None], form: str) -> np.ndarray:
    """The times as Python reads them; NaT where the format does not fit."""
    times = pd.to_datetime(np.array(cells, dtype=object), format=form, errors="coerce", utc=True)
    wall = times.tz_localize(None).to_numpy("datetime64[us]", copy=True)
    for place in np.flatnonzero(np.isnat(wall)):  # pandas 2 reads no year outside 1678 to 2261.
        with contextlib.suppress(ValueError):
            wall[place] = datetime.datetime.strptime(cells[place] or "", form)
    return wall


def _years(wall: np.ndarray) -> np.ndarray:
    return wall.astype("datetime64[Y]").view(np.int64) + 1970


def _last_year(name: Any, wall: np.ndarray) -> int:
    """Two-digit years are in the past, or else all in the next ten years at most."""
    today = datetime.date.today().year
    ahead = (_years(wall) - today) % 100
    soon, between = (ahead > 0) & (ahead <= 10), (ahead > 10) & (_years(wall) >= 2000)
    between &= _years(wall) > today
    option = f"kinds={{{name!r}: Time(last_year=...)}} (--last-year)"
    if soon.any() and between.any():
        raise ValueError(
            f"column {name!r} has two-digit years whose century is in doubt, such as "
            f"{_years(wall)[soon][0] % 100:02}; give the latest year that they can be with {option}"
        )
    last = today + 10 if soon.any() else today
    if soon.any() or between.any():
        years = _years(_into_century(wall, last))
        warnings.warn(
            f"column {name!r} has two-digit years, which were read as {years.min()} to "
            f"{years.max()}; for another century, give the latest possible year with {option}",
            stacklevel=2,
        )
    return last


def _into_century(wall: np.ndarray, last_year: int) -> np.ndarray:
    months = wall.astype("datetime64[M]")
    centuries = (last_year - _years(wall)) // 100
    return months + 1200 * centuries.astype("timedelta64[M]") + (wall - months)
