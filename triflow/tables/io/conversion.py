"""The last step of reading: give each column of text cells its type.

A column becomes numbers, times, durations or booleans if all its cells are such, and otherwise
stays text. Such a column is refused if its hint demands a type, or if it is mostly of one type, as
numbers with one stray word are. Limits such as "<0.5" count as numbers (see ``limits``). Each
column's *spelling* (its decimal mark, date format and so on) is attached to the frame, so that a
model can read later files in the same way.
"""

import datetime
import math
import re
import string
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triflow.tables.io import dates, durations, limits, text
from triflow.tables.io.cells import (
    Records,
    TextColumn,
    contains_any,
    emptied,
    first_values,
    fullmatch,
    is_among,
    is_blank,
    sample_of,
)
from triflow.tables.io.numerals import Numerals, read_numbers
from triflow.tables.io.options import FileOptions, Spelling, attach_spellings
from triflow.tables.io.totals import check_no_total
from triflow.tables.kinds import how_to_declare

# It takes a column's name and distinct values. Its result is truthy if they identify people.
IdentifierTest = Callable[[Any, pd.Series], object]

# Beside numbers or dates these mean missing. In a column of words they are words.
_WORDS_FOR_MISSING = ("na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>")
_BOOLEANS = ("true", "false")
_MAY_HAVE_A_TYPE = re.compile(
    "|".join([r"(?is).*\d.*", ".?inf(?:inity)?", *_BOOLEANS, *_WORDS_FOR_MISSING])
)
# A column with a larger share of durations was meant to hold nothing else.
_DURATION_SHARE = 0.8
# Only this many distinct values are tested to see whether a column identifies people.
_TESTED_VALUES = 2000


def as_frame(records: Records, options: FileOptions, is_identifier: IdentifierTest) -> pd.DataFrame:
    """The typed columns, with the rows' numbers in the file as their index.

    Identifiers, such as phone numbers, may look like badly written numbers. They stay text, and are
    never refused.
    """
    columns = [_without_stated_missing(column, options) for column in records.columns]
    candidates = {
        column.name: _without_common_missing(column) for column in columns if _may_have_type(column)
    }
    may_be_numbers = [column for column in candidates.values() if column.hint.allows("numbers")]
    numbers = _read_numbers_and_limits(may_be_numbers, records.separator, options)

    index = pd.Index(records.row_numbers, name="row")
    values_by_name = {}
    spellings = {}
    text_columns = []
    for column, written in zip(columns, records.columns, strict=True):
        name = column.name
        candidate = candidates.get(name)
        typed = candidate and _as_typed(candidate, numbers.get(name), options)
        if not typed:
            if name not in numbers:  # Codes such as 007 are numbers that are meant to stay text.
                _check_is_text(column, index, is_identifier)
            text_columns.append(column)
            typed = _as_words(column.cells), {}
        values_by_name[name], spelling = typed
        words = map(str, options.missing)
        spelling["missing"] = [word for word in words if pc.equal(written.cells, word).true_count]
        if nonempty := {field: value for field, value in spelling.items() if value}:
            spellings[name] = nonempty

    frame = pd.DataFrame(values_by_name)
    frame.index = index
    check_no_total(records.path, frame, text_columns)
    attach_spellings(frame, spellings)
    return frame


def _read_numbers_and_limits(
    columns: list[TextColumn], separator: str | None, options: FileOptions
) -> dict[Any, Numerals]:
    """The columns that are numbers, by name. In a measurement, some of them may be limits."""
    signs_by_name, unsigned = {}, []
    for column in columns:
        signs, cells = limits.split_signs(column.cells, is_workbook=separator is None)
        signs_by_name[column.name] = signs
        unsigned.append(column._replace(cells=cells))
    numbers = read_numbers(unsigned, separator, options)
    for name, _, hint in columns:
        if name in numbers and (signs := signs_by_name[name]):
            numerals = numbers.pop(name)
            values = limits.with_signs(signs, numerals.plain, numerals.values)
            if hint.content or limits.is_measurement(values.value_counts().to_dict()):
                numbers[name] = numerals._replace(values=values)
    return numbers


def _without_stated_missing(column: TextColumn, options: FileOptions) -> TextColumn:
    """The column with null for the words that the user, or an earlier file, gave as missing."""
    words = [*map(str, options.missing), *column.hint.missing]
    if not words:
        return column
    return column._replace(cells=emptied(column.cells, is_among(column.cells, words)))


def _without_common_missing(column: TextColumn) -> TextColumn:
    """The column with null for the common words for a missing value, such as NA."""
    if not contains_any(column.cells, "nN"):  # Each of those words has an n.
        return column
    is_missing = is_among(pc.ascii_lower(column.cells), _WORDS_FOR_MISSING)
    return column._replace(cells=emptied(column.cells, is_missing))


def _may_have_type(column: TextColumn) -> bool:
    """False if the column is to stay text, or if one of its first cells is a word."""
    if column.hint.content:
        return column.hint.content != "text"
    return all(map(_MAY_HAVE_A_TYPE.fullmatch, first_values(column.cells)))


def _as_words(cells: pa.Array) -> pd.Series:
    """The cells in pandas' usual dtype for text, with NaN for a missing one."""
    words = cells.to_pandas()
    return words.where(words.notna()) if words.dtype == object else words


def _as_typed(
    column: TextColumn, numerals: Numerals | None, options: FileOptions
) -> tuple[pd.Series, Spelling] | None:
    """The column in the first type that fits all its cells, and its spelling. None if none does."""
    name, cells, hint = column
    if is_blank(cells):
        return pd.Series(math.nan, range(len(cells))), {}
    if numerals and (hint.content or not numerals.are_codes()):
        values = _as_float32(numerals.values) if hint.is_float32 else numerals.values
        return values, {"decimal": numerals.decimal, "thousands": numerals.thousands}

    likely_formats = [form for form in (options.date_format, hint.date_format) if form]
    last_year = options.last_year or hint.last_year
    if hint.allows("dates") and (parsed := _parse_dates(column, last_year, likely_formats)):
        # ISO dates have only one reading, so their format need not be remembered.
        is_iso = parsed.form.startswith("%Y-%m")
        spelling = {"date_format": None if is_iso else parsed.form, "last_year": last_year}
        return _as_times(column, parsed), spelling

    are_durations = durations.are_durations if hint.content else durations.are_evidently_durations
    if hint.allows("durations") and are_durations(cells):
        clock_format = next(filter(dates.is_clock, likely_formats), None)
        return durations.parse(name, cells, clock_format), {"date_format": clock_format}

    if not hint.content and _are_booleans(cells):
        truth = pc.equal(pc.ascii_lower(cells), "true").to_pandas()
        return truth.astype("boolean" if cells.null_count else bool), {}
    return None


def _are_booleans(cells: pa.Array) -> bool:
    if not all(cell.lower() in _BOOLEANS for cell in first_values(cells)):
        return False
    return not is_among(pc.ascii_lower(cells.drop_null()), _BOOLEANS).false_count


def _as_float32(values: pd.Series) -> pd.Series:
    """The float32 numbers that were written with these digits, if all of them are such."""
    if values.dtype != np.float64:
        return values
    narrow = pa.array(values).cast("float32")
    written_again = narrow.cast("string").cast("float64").to_pandas()
    return narrow.to_pandas() if written_again.equals(values) else values


def _parse_dates(
    column: TextColumn, last_year: int | None, likely_formats: list[str]
) -> dates.Parsed | None:
    """The column's times, or None if it holds something else.

    Cells that must be dates, or that all have the shape of one, raise an error if they have no
    single reading.
    """
    name, cells, hint = column
    first = first_values(cells)
    is_likely = hint.content or all(map(dates.has_date_shape, first))
    if not (is_likely or any(dates.reads(first, form) for form in likely_formats)):
        return None
    try:
        return dates.parse(name, cells, hint.required_format, last_year, likely_formats)
    except ValueError:
        if hint.content or _have_date_shapes(cells):
            raise
        return None


def _have_date_shapes(cells: pa.Array) -> bool:
    """Whether all cells look like dates or times of day. Durations such as 37:30 do not count."""
    distinct = cells.drop_null().unique().to_pylist()
    return all(map(dates.has_date_shape, distinct)) and not durations.are_durations(cells)


def _as_times(column: TextColumn, parsed: dates.Parsed) -> pd.Series:
    """Times of day, or timestamps that each keep the offset that they were written with."""
    times = pd.Series(parsed.wall)
    if dates.is_clock(parsed.form):
        return times.dt.time
    lacks_offset = np.isnan(parsed.offsets)
    if lacks_offset.all():
        return times
    if without_zone := column.cells.filter(lacks_offset).drop_null():
        raise ValueError(
            f"column {column.name!r} has times with a zone and times without, such as "
            f"{without_zone[0].as_py()!r}; give all one"
        )
    zoned = [
        same_offset.dt.tz_localize(datetime.timezone(datetime.timedelta(seconds=offset)))
        for offset, same_offset in times.groupby(parsed.offsets)
    ]
    return pd.concat(zoned).reindex(times.index)


def _check_is_text(column: TextColumn, index: pd.Index, is_identifier: IdentifierTest) -> None:
    """Refuse a column that stayed text, if its hint demands a type or it is mostly of one type."""
    name, cells, hint = column
    content = hint.content
    if content == "text" or not (content or contains_any(cells, string.digits)):
        return
    if not content:
        sample = sample_of(cells.drop_null())
        if _are_mostly_durations(sample):
            content = "durations"
        elif text.are_plainly_words(sample.to_pylist()):
            return

    present = _as_words(_without_common_missing(column).cells).set_axis(index).dropna()
    distinct = present.drop_duplicates()
    if content == "durations":
        row, cell = next(distinct[~text.matches(distinct, durations.DURATION)].items())
        raise ValueError(
            f"column {name!r} holds durations, but row {row} has {cell[:40]!r}; "
            f"write it as 2 days 01:30:00, or pass --missing or {how_to_declare(name, 'category')}"
        )
    if not content and is_identifier(name, distinct.head(_TESTED_VALUES)):
        return
    is_number = text.matches(distinct, text.NUMBER_OR_LIMIT)
    if not content and is_number.all() and text.are_classes(present.value_counts().to_dict()):
        return
    # Numbers can only have failed because the file has a decimal comma.
    if is_number.all() and (example := next((cell for cell in distinct if "." in cell), None)):
        raise ValueError(
            f"column {name!r} holds {example!r}, with a point; leave out --decimal, or pass "
            f"{how_to_declare(name, 'category')}"
        )
    if content:
        raise ValueError(text.explain(name, present, distinct[~is_number], "numbers"))
    text.check_not_numbers(name, present)


def _are_mostly_durations(cells: pa.Array) -> bool:
    matching = cells.filter(fullmatch(cells, durations.DURATION))
    are_most = len(matching) > _DURATION_SHARE * len(cells)
    return are_most and durations.are_evidently_durations(matching)
