"""Dates written as text or as digits."""

import datetime
import functools
import itertools
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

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
    r"( ?(?:(?:UTC|GMT)?[+-]\d\d(?::?\d\d)?|Z|UTC|GMT))(?= \d{4}$|$)"
)
_ZONE_FORMAT = re.compile(r" ?(?:(?:UTC|GMT)?%[:#]?z|%Z|(?<!%)Z$|UTC|GMT)")
_SPELLINGS = {r"(?<=\d)(?:st|nd|rd|th)\b": "", r"(?i)\bsept\b": "Sep", "[\xa0\u202f]": " "}
_SPELLINGS[r"(?i)\b([ap])\.m\."] = r"\1m"
_ORDERS = ("dmy", "mdy", "ymd")
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_LONGEST = 64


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


def is_date(text: pd.Series) -> pd.Series:
    """Which cells have the shape of a date, a time of day, or both."""
    short = text.astype(object).where(text.str.len() <= _LONGEST, "")
    bare = _split_zones(short)[0]
    shaped = bare.str.translate(_SHAPE).map(lambda shape: _template(shape, "dmy") is not None)
    season = bare.str.fullmatch(r"\d{4}[-/](?:00|1[3-9]|[2-9]\d)|(?:00|1[3-9]|[2-9]\d)/\d{4}")
    return shaped.astype(bool) & ~season.astype(bool)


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
    return form if shaped and _read_all(digits, form) is not None else None


def is_clock(form: str) -> bool:
    """Whether a format has a time of day and no date."""
    return not re.search("%[YymbBdjxc]|ISO", form)


def reads(text: pd.Series, form: str) -> bool:
    """Whether one format reads all cells, none of which is missing."""
    return _read_as(*_split_zones(text.drop_duplicates()), form) is not None


def parse(
    name: Any, cells: pd.Series, form: str | None = None, last_year: int | None = None
) -> Parsed:
    """Read a column of text. Without a format, its cells must have only one reading."""
    places, distinct = pd.factorize(cells)
    text = pd.Series(np.asarray(distinct, dtype=object), dtype=object)
    bare, zones = _split_zones(text)
    if form in (None, "ISO8601"):
        wall, form = _read_unaided(name, bare)
        form = _with_zone(form, zones)
    elif (given := _read_as(bare, zones, form)) is None:
        odd = next(cell for cell in text if not reads(pd.Series([cell]), form))
        raise ValueError(f"column {name!r} holds {odd[:40]!r}, which is no time in {form!r}")
    else:
        wall = given
    if "%y" in form:
        last_year = last_year or _last_year(name, wall)
        wall = _into_century(wall, last_year)
    offsets = zones.map({zone: _seconds(zone) for zone in zones.unique()}).to_numpy(float)
    if "%Z" in form and np.isnan(offsets).all():  # zones by name, which were read as UTC
        offsets = np.zeros(len(wall))
    return Parsed(
        np.append(wall, np.datetime64("NaT", "us"))[places],
        np.append(offsets, np.nan)[places],
        form,
        last_year if "%y" in form else None,
    )


def write(times: pd.Series, form: str) -> pd.Series:
    """The inverse of ``parse``, for a series of timestamps."""

    def write_one(time: datetime.datetime) -> str:
        if form == "ISO8601":
            return time.isoformat()
        offset = time.strftime("%z")
        minutes = f":{offset[3:]}"
        own = form.replace("%:z", offset[:3] + minutes).replace("%Y", f"{time.year:04}")
        return time.strftime(own.replace("%#z", offset[:3] + minutes.removeprefix(":00")))

    return times.astype(object).map(write_one, na_action="ignore")


def _split_zones(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The cells in standard spelling without their zones, and those; "" where there is none."""
    text = text.astype(object).str.strip()
    for pattern, standard in _SPELLINGS.items():
        text = text.str.replace(pattern, standard, regex=True)
    zones = text.str.extract(_ZONE)[1].fillna("").astype(object)
    return text.str.replace(_ZONE, r"\1", regex=True) if zones.any() else text, zones


def _seconds(zone: str) -> float:
    if found := re.search(r"([+-])(\d\d):?(\d\d)?", zone):
        return float(f"{found[1]}1") * (3600 * int(found[2]) + 60 * int(found[3] or 0))
    return 0.0 if zone else np.nan


def _with_zone(form: str, zones: pd.Series) -> str:
    zone = max(zones.unique(), key=len)
    for pattern, directive in ((r"\d\d:\d\d", "%:z"), (r"\d{4}", "%z"), (r"\d\d", "%#z")):
        zone = re.sub(f"[+-]{pattern}", directive, zone)
    return form[:-3] + zone + " %Y" if form.endswith("%S %Y") else form + zone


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
        sum(piece[:2] in own for piece in pieces) for own in (("%b", "%B"), ("%H", "%I"))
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


def _read_unaided(name: Any, text: pd.Series) -> tuple[np.ndarray, str]:
    """The times, and the most detailed of their formats."""
    if form := compact_format(text):
        wall = _read_all(text, form)
        if wall is not None:
            return wall, form
    shapes, tried = text.str.translate(_SHAPE), []
    readings: dict[str, np.ndarray] = {}
    for order in _ORDERS:
        forms = {shape: _template(shape[: _LONGEST + 1], order) or "" for shape in shapes.unique()}
        if forms in tried or "" in forms.values() or len({*map(is_clock, forms.values())}) > 1:
            continue
        tried.append(forms)
        wall = np.empty(len(text), "datetime64[us]")
        for form, own in text.groupby(shapes.map(forms)):
            if (times := _read_all(own, form)) is None:
                break
            wall[own.index] = times
        else:
            # With two digits the year comes last, unless the dates lie closer if it comes first.
            spans = [np.ptp(other) for other in readings.values()]
            new = not any((wall == other).all() for other in readings.values())
            if new and (order != "ymd" or all(np.ptp(wall) < span for span in spans)):
                readings[max(forms.values(), key=lambda form: (len(form), "%B" in form))] = wall
    if len(readings) == 1:
        ((form, wall),) = readings.items()
        return wall, form
    cause = f"could be {' or '.join(readings)}" if readings else "have no format that fits them all"
    raise ValueError(
        f"the dates of column {name!r}, such as {text[0][:40]!r}, {cause}; {cure(name)}"
    )


def cure(name: Any) -> str:
    """What to do about dates that cannot be read unaided."""
    return (
        f"pass one with kinds={{{name!r}: Time('%d/%m/%Y')}} (--date-format), or "
        f"{how_to_declare(name, 'category')}"
    )


def _read_as(text: pd.Series, zones: pd.Series, form: str) -> np.ndarray | None:
    form = re.sub("%-", "%", _ZONE_FORMAT.sub("", form) if zones.any() else form)
    return None if re.search("%[:#]", form) else _read_all(text, form)


def _read_all(text: pd.Series, form: str) -> np.ndarray | None:
    """None unless the format reads every cell."""
    times = pd.to_datetime(text, format=form, errors="coerce", utc=True)
    wall = times.dt.tz_localize(None).to_numpy("datetime64[us]", copy=True)
    try:  # pandas 2 reads no year outside 1678 to 2261
        for place in np.flatnonzero(np.isnat(wall)):
            wall[place] = datetime.datetime.strptime(text.iloc[place], form)
    except ValueError:
        return None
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
