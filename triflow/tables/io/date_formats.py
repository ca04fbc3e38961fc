"""Work out the ``strptime`` format of one cell, such as %d/%m/%Y for 31/01/2024, for ``dates``.

The format depends only on the cell's *shape*, which is the cell with a 0 for each digit. Tables of
rules rewrite the shape piece by piece into directives, always with the day before the month. One
more rule then swaps fields, for the other orders that a shape may leave open.
"""

import functools
import re
from collections.abc import Mapping

# No date is longer, so longer text is not looked at.
LONGEST_DATE = 64

_MONTHS = "january|february|march|april|june|july|august|september|october|november|december"
_SHORT_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_WEEKDAYS = "monday|tuesday|wednesday|thursday|friday|saturday|sunday"
_SHORT_WEEKDAYS = "mon|tue|wed|thu|fri|sat|sun"
NAMES = f"{_MONTHS}|{_SHORT_MONTHS}|{_WEEKDAYS}|{_SHORT_WEEKDAYS}"

_AS_SHAPE = str.maketrans("123456789", "000000000")
_KNOWN_PIECES = re.compile(rf"(?:[0\s,./:年月日년월일-]|(?i:{NAMES}|[ap]m)|T|at|of)*")

# Each table maps patterns to their replacements, and is applied in its order.
_SPELLING_RULES = {
    r"(?<=\d)(?:st|nd|rd|th)\b": "",
    r"(?i)\bsept\b": "Sep",
    "[\xa0\u202f]": " ",
    r"(?i)\b([ap])\.m\.": r"\1m",
}
_NAME_RULES = {
    f"(?i){_MONTHS}": "%B",
    f"(?i){_SHORT_MONTHS}": "%b",
    f"(?i){_WEEKDAYS}": "%A",
    f"(?i){_SHORT_WEEKDAYS}": "%a",
}
_CLOCK_RULES = {
    r"(?<=T)000000": "%H%M%S",
    r"(?<!0)00?:00:00([.,])0+": r"%H:%M:%S\1%f",
    r"(?<!0)00?:00:00(?!0)": "%H:%M:%S",
    r"(?<!0)00?:00(?!0)": "%H:%M",
    r"(?<!0)00?(?= ?[AaPp][Mm]\b)": "%H",  # 5 pm
    r"%H((?:[:.,]%[MSf])* ?)[AaPp][Mm]": r"%I\1%p",
}
_DATE_RULES = {
    r"^(?=.*%[HI])([^0]*)00000000": r"\1%Y%m%d",  # 20240131, but only beside a clock
    r"(?<!0)0000(?!0)": "%Y",
    r"^(?=.*%[bB])(?=.*%Y)([^0]*)00?": r"\1%d",  # 31 Jan 2024, or Jan 31, 2024
    r"^(?=.*%[bB])([^0]*)00?([^0]+)00": r"\1%d\2%y",  # 31-Jan-24
    r"%Y(\s*([-/.])\s*)00?(\s*\2\s*)00?": r"%Y\1%m\3%d",  # 2024-01-31
    r"00?(\s*([-/.])\s*)00?(\s*\2\s*)%Y": r"%d\1%m\3%Y",  # 31/01/2024
    r"00?(\s*([-/.])\s*)00?(\s*\2\s*)00": r"%d\1%m\3%y",  # 31/01/24
    r"%Y(\s*[-/]\s*)00": r"%Y\1%m",  # 2024-01
    r"00?(\s*/\s*)%Y": r"%m\1%Y",  # 1/2024
    r"00(?=\s*[年년])": "%y",  # In 24年1月31日 each number has its unit.
    r"00?(?=\s*[月월])": "%m",
    r"(%m\s*[月월]\s*)00?": r"\1%d",
}
_SHAPE_RULES = {**_NAME_RULES, **_CLOCK_RULES, **_DATE_RULES}
ORDERS = {
    "dmy": {},
    "mdy": {r"%d(\W+)%m": r"%m\1%d"},
    "ymd": {r"%d(.*)%y": r"%y\1%d"},
}
# The sets of directives that make a whole date, each as its sorted letters. b is a month's name.
_WHOLE_DATES = ("Ydm", "dmy", "Ybd", "bdy", "Ym", "Yb")

_ZONE = re.compile(
    r"(?P<clock>(?::\d\d|T\d{6})(?:[.,]\d+)?(?: ?[AaPp][Mm])?)"
    r"(?P<zone> ?(?:(?:UTC|GMT)?[+-]\d\d(?::?\d\d(?::\d\d)?)?|Z|UTC|GMT))(?= \d{4}$|$)"
)
_ZONE_RULES = {r"[+-]\d\d:[\d:]+": "%:z", r"[+-]\d{4}": "%z", r"[+-]\d\d": "%#z"}
ZONE_DIRECTIVE = re.compile(r" ?(?:(?:UTC|GMT)?%[:#]?z|%Z|(?<!%)Z$|UTC|GMT)")


def format_of(cell: str, order: str) -> str | None:
    """The format of a cell in standard spelling and without a zone, or None if it is no time.

    Args:
        cell: A date, a time of day, or both.
        order: One of ``ORDERS``. It applies wherever the cell's shape leaves the order open.

    Examples:
        >>> format_of("1/2/2024 5:30 pm", "mdy")
        '%m/%d/%Y %I:%M %p'
        >>> format_of("2024-02-01", "mdy")
        '%Y-%m-%d'
    """
    return _format_of_shape(cell[: LONGEST_DATE + 1].translate(_AS_SHAPE), order)


@functools.lru_cache(4096)
def _format_of_shape(shape: str, order: str) -> str | None:
    if not _KNOWN_PIECES.fullmatch(shape):
        return None
    form = _rewrite(shape, {**_SHAPE_RULES, **ORDERS[order]})
    has_leftovers = re.search("0|[AaPp][Mm]", form)
    date_fields = "".join(sorted(re.findall("%([Yymdb])", form.replace("%B", "%b"))))
    clocks = len(re.findall("%[HI]", form))
    is_whole = date_fields in _WHOLE_DATES or (clocks and not date_fields)
    return form if is_whole and clocks <= 1 and not has_leftovers else None


def in_standard_spelling(cell: str) -> str:
    """The cell without what ``strptime`` cannot read, as in "1st", "Sept" and "a.m."."""
    return _rewrite(cell, _SPELLING_RULES).strip()


def split_zone(cell: str) -> tuple[str, str]:
    """The cell without its zone, and the zone as it is written, which is "" if there is none."""
    match = _ZONE.search(cell)
    return (_ZONE.sub(r"\g<clock>", cell), match["zone"]) if match else (cell, "")


def seconds_ahead(zone: str) -> int:
    """How many seconds a zone from ``split_zone`` is ahead of UTC."""
    hours, minutes, seconds, *_ = map(int, [*re.findall(r"\d\d", zone), 0, 0, 0])
    size = 3600 * hours + 60 * minutes + seconds
    return -size if "-" in zone else size


def with_zone(form: str, zone: str) -> str:
    """The format with a directive for zones like this one: %:z is +01:00, and %#z is +01."""
    directive = _rewrite(zone, _ZONE_RULES)
    if form.endswith("%S %Y"):  # The Unix command date puts the zone before the year.
        return form.replace("%S %Y", f"%S{directive} %Y")
    return f"{form}{directive}"


def _rewrite(text: str, rules: Mapping[str, str]) -> str:
    for pattern, replacement in rules.items():
        text = re.sub(pattern, replacement, text)
    return text
