"""Read durations as pandas, Python, a spreadsheet or ISO 8601 writes them, for ``conversion``."""

import re
from typing import Any

import pandas as pd
import pyarrow as pa

from triflow.tables.io.cells import all_match, first_filled, fullmatch, map_distinct
from triflow.tables.kinds import how_to_declare

_CLOCK = r"\d+:[0-5]\d:[0-5]\d(?:\.\d+)?"
_SHORT_CLOCK = r"-?\d+:[0-5]\d"
_DAYS = r"-?\d+ days?"
_ISO = r"-?P(?:\d+D)?T(?:\d+(?:\.\d+)?[HMS])+|-?P\d+D"
DURATION = rf"{_DAYS}(?:,? \+?{_CLOCK})?|-?{_CLOCK}|{_SHORT_CLOCK}|{_ISO}"
_TIME_OF_DAY = r"(?:[01]?\d|2[0-3]):.*"

# For each format of a short clock, the regex replacement that makes it hours:minutes:seconds. So
# 37:30 becomes 37:30:00 or 0:37:30.
_AS_FULL_CLOCK = {"%H:%M": r"\1\2:00", "%M:%S": r"\g<1>0:\2"}
# Up to this many distinct whole-day values, such as "30 days" and "60 days", are categories.
_MOST_CATEGORIES = 10


def are_durations(cells: pa.Array) -> bool:
    """Whether each cell that is not empty can be read as a duration."""
    return all_match(first_filled(cells), DURATION) and all_match(cells, DURATION)


def are_evidently_durations(cells: pa.Array) -> bool:
    """Whether they are durations, and could be neither times of day nor a few categories."""
    if not are_durations(cells) or all_match(cells, _TIME_OF_DAY):
        return False
    are_whole_days = all_match(cells, rf"{_DAYS}|P\d+D")
    return not are_whole_days or len(cells.drop_null().unique()) > _MOST_CATEGORIES


def parse(name: Any, cells: pa.Array, short_format: str | None) -> pd.Series:
    """The durations in a column, in microseconds.

    ``short_format`` says whether 37:30 begins with hours, as %H:%M, or with minutes, as %M:%S.
    """
    if short_clocks := cells.filter(fullmatch(cells, _SHORT_CLOCK)):
        if short_format not in _AS_FULL_CLOCK:
            raise ValueError(
                f"column {name!r} holds {short_clocks[0].as_py()!r}, which could begin with hours "
                "or with minutes; pass --date-format '%H:%M' or '%M:%S', or "
                f"{how_to_declare(name, 'category')}"
            )
        full_clock = _AS_FULL_CLOCK[short_format]
        cells = map_distinct(cells, lambda cell: re.sub(r"^(-?)(\d+:\d\d)$", full_clock, cell))
    encoded = cells.dictionary_encode()  # pandas is slow, so it reads each distinct cell once.
    try:
        distinct = pd.to_timedelta(encoded.dictionary.to_pandas()).dt.as_unit("us")
    except (ValueError, OverflowError) as error:
        raise ValueError(f"column {name!r} holds a duration that is not read: {error}") from error
    return pa.array(distinct).take(encoded.indices).to_pandas()
