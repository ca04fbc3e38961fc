"""Durations written as text."""

import re
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triflow.tables.io.cells import all_match, first_values, map_distinct
from triflow.tables.kinds import how_to_declare

_CLOCK = r"\d+:[0-5]\d:[0-5]\d(?:\.\d+)?"
_SHORT_CLOCK = r"-?\d+:[0-5]\d"
_DAYS = r"-?\d+ days?"
_ISO = r"-?P(?:\d+D)?T(?:\d+(?:\.\d+)?[HMS])+|-?P\d+D"
_DURATION = rf"{_DAYS}(?:,? \+?{_CLOCK})?|-?{_CLOCK}|{_SHORT_CLOCK}|{_ISO}"
_TIME_OF_DAY = r"(?:[01]?\d|2[0-3]):.*"
_FEW = 10  # So few terms, such as "30 days" and "60 days", make good categories.


def are_durations(cells: pa.Array) -> bool:
    """Whether each cell is written as pandas, Python, a spreadsheet or ISO 8601 writes one."""
    is_likely = all(re.fullmatch(_DURATION, cell) for cell in first_values(cells))
    return is_likely and all_match(cells, _DURATION)


def are_evidently_durations(cells: pa.Array) -> bool:
    """Whether they are durations, and could be neither times of day nor a few categories."""
    if not are_durations(cells) or all_match(cells, _TIME_OF_DAY):
        return False
    return not all_match(cells, rf"{_DAYS}|P\d+D") or len(cells.drop_null().unique()) > _FEW


def only_durations(cells: pa.Array) -> pa.Array:
    return cells.filter(pc.match_substring_regex(cells, f"^(?:{_DURATION})$"))


def parse(name: Any, cells: pa.Array, short_format: str | None) -> pd.Series:
    """``short_format`` says whether 37:30 has hours, with %H:%M, or minutes, with %M:%S."""
    short_cells = cells.filter(pc.match_substring_regex(cells, f"^{_SHORT_CLOCK}$"))
    if len(short_cells):
        if short_format not in ("%H:%M", "%M:%S"):
            raise ValueError(
                f"column {name!r} holds {short_cells[0].as_py()!r}, which could begin with hours "
                "or with minutes; pass --date-format '%H:%M' or '%M:%S', or "
                f"{how_to_declare(name, 'category')}"
            )
        whole = r"\1\2:00" if short_format == "%H:%M" else r"\g<1>0:\2"
        cells = map_distinct(cells, lambda cell: re.sub(r"^(-?)(\d+:\d\d)$", whole, cell))
    encoded = cells.dictionary_encode()
    try:
        distinct = pd.to_timedelta(encoded.dictionary.to_pandas()).dt.as_unit("us")
    except (ValueError, OverflowError) as error:
        raise ValueError(f"column {name!r} holds a duration that is not read: {error}") from error
    return pa.array(distinct).take(encoded.indices).to_pandas()
