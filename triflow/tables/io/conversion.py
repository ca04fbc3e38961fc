"""Give a column of text cells its type, or say why it cannot have the one that it should."""

import datetime
import math
import re
import string
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triflow.tables.io import dates, durations
from triflow.tables.io.cells import as_text, contains_any, emptied, first_values, some_of
from triflow.tables.io.expected import Expected
from triflow.tables.io.layout import Layout
from triflow.tables.io.numerals import Numerals
from triflow.tables.io.spellings import Spelling
from triflow.tables.kinds import how_to_declare
from triflow.tables.privacy.identifiers import identifies
from triflow.tables.schema import text

# Beside numbers or dates these mean missing. In a column of words they are words.
_NO_VALUE = ("na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>")
_TRUTH = ("true", "false")
_NO_WORD = re.compile("|".join([r".*\d.*", ".?inf(?:inity)?", *_TRUTH, *_NO_VALUE]), re.I | re.S)


def without_words_for_missing(cells: pa.Array) -> pa.Array:
    if not contains_any(cells, "nN"):
        return cells
    return emptied(cells, pc.is_in(pc.ascii_lower(cells), as_text(_NO_VALUE)))


def may_have_a_type(cells: pa.Array, expected: Expected) -> bool:
    """False if the column is to stay text, or if one of its first cells is a word."""
    if expected.content:
        return expected.content != "text"
    return all(map(_NO_WORD.fullmatch, first_values(cells)))


def as_words(cells: pa.Array) -> pd.Series:
    """In pandas' usual dtype for text, with NaN for a missing cell."""
    words = cells.to_pandas()
    return words.where(words.notna()) if words.dtype == object else words


def as_typed(
    name: Any, cells: pa.Array, numerals: Numerals | None, expected: Expected, layout: Layout
) -> tuple[pd.Series, Spelling] | None:
    """The column as numbers, times, durations or booleans, or None if not all cells are such."""
    content = expected.content
    if cells.null_count == len(cells):
        return pd.Series(np.full(len(cells), math.nan)), Spelling()
    if numerals and (content or not numerals.are_codes()):
        values = _as_float32(numerals.values) if expected.is_float32 else numerals.values
        return values, Spelling(numerals.decimal, numerals.thousands)
    if expected.allows("dates") and (times := _as_times(name, cells, expected, layout)):
        return times
    are_durations = durations.are_durations if content else durations.are_evidently_durations
    if expected.allows("durations") and are_durations(cells):
        form = next(filter(dates.is_clock, _likely_formats(expected, layout)), None)
        return durations.parse(name, cells, form), Spelling(date_format=form)
    if content is None and all(cell.lower() in _TRUTH for cell in first_values(cells)):
        lowered = pc.ascii_lower(cells)
        if not pc.is_in(lowered.drop_null(), as_text(_TRUTH)).false_count:
            truth = pc.equal(lowered, "true").to_pandas()
            return truth.astype("boolean" if cells.null_count else bool), Spelling()
    return None


def _likely_formats(expected: Expected, layout: Layout) -> list[str]:
    return [form for form in (layout.date_format, expected.spelling.date_format) if form]


def _as_float32(values: pd.Series) -> pd.Series:
    """The float32 numbers that were written with these digits, if all of them are such."""
    if values.dtype != np.float64:
        return values
    narrow = pa.array(values).cast(pa.float32())
    written_again = narrow.cast(pa.string()).cast(pa.float64()).to_pandas()
    return narrow.to_pandas() if written_again.equals(values) else values


def _as_times(
    name: Any, cells: pa.Array, expected: Expected, layout: Layout
) -> tuple[pd.Series, Spelling] | None:
    likely_formats = _likely_formats(expected, layout)
    first = first_values(cells)
    is_likely = all(map(dates.has_date_shape, first))
    if not (expected.content or is_likely or any(dates.reads(first, f) for f in likely_formats)):
        return None
    last_year = layout.last_year or expected.spelling.last_year
    try:
        parsed = dates.parse(name, cells, expected.date_format, last_year, likely_formats)
    except ValueError:
        if expected.content:
            raise
        distinct = cells.drop_null().unique().to_pylist()
        if all(map(dates.has_date_shape, distinct)) and not durations.are_durations(cells):
            raise
        return None
    is_standard = parsed.form.startswith("%Y-%m")
    spelling = Spelling(date_format=None if is_standard else parsed.form, last_year=last_year)
    times = pd.Series(parsed.wall)
    if dates.is_clock(parsed.form):
        return times.dt.time, spelling
    return _with_offsets(name, times, parsed.offsets, cells), spelling


def _with_offsets(name: Any, times: pd.Series, offsets: np.ndarray, cells: pa.Array) -> pd.Series:
    """``offsets`` are in seconds, and NaN for a time that has none."""
    if np.isnan(offsets).all():
        return times
    for place in np.flatnonzero(np.isnan(offsets) & times.notna())[:1]:
        raise ValueError(
            f"column {name!r} has times with a zone and times without, such as "
            f"{cells[place].as_py()!r}; give all one"
        )
    parts = [
        alike.dt.tz_localize(datetime.timezone(datetime.timedelta(seconds=offset)))
        for offset, alike in times.groupby(offsets)
    ]
    return pd.concat(parts).reindex(times.index)


def check_is_text(name: Any, cells: pa.Array, index: pd.Index, expected: Expected) -> None:
    """Refuse a column that got no type, if it should have one or was plainly meant to."""
    if not expected.content and not contains_any(cells, string.digits):
        return
    sample = some_of(cells.drop_null(), 100)
    spans = durations.only_durations(sample)
    content = expected.content
    if not content and len(spans) > 0.8 * len(sample) and durations.are_evidently_durations(spans):
        content = "durations"
    if not content and text.are_plainly_words(sample.to_pylist()):
        return
    present = as_words(without_words_for_missing(cells)).set_axis(index).dropna()
    values = present.drop_duplicates()
    if content == "durations":
        odd = values[~values.isin(durations.only_durations(as_text(values)).to_pylist())]
        raise ValueError(
            f"column {name!r} holds durations, but row {odd.index[0]} has {odd.iloc[0][:40]!r}; "
            f"write it as 2 days 01:30:00, or pass --missing or {how_to_declare(name, 'category')}"
        )
    if not content and identifies(name, values[:2000]):
        return
    are_numbers = text.is_number(values)
    if are_numbers.all():
        raise ValueError(
            f"column {name!r} holds {values[values.str.contains('[.]')].iloc[0]!r}, with a "
            f"point; leave out --decimal, or pass {how_to_declare(name, 'category')}"
        )
    if content:
        raise ValueError(text.explain(name, present, values[~are_numbers], "numbers"))
    text.check_not_numbers(name, present)
