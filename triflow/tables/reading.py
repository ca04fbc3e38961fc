"""Read a table from a file, and give its columns their types."""

import dataclasses
import datetime
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triflow import checks
from triflow.files import FilePath
from triflow.tables import dates, durations, spellings, text
from triflow.tables.cells import (
    as_text,
    contains_any,
    emptied,
    first_values,
    plain_allocation,
    some_of,
)
from triflow.tables.expected import Expected, as_declared, as_fitted
from triflow.tables.identifiers import identifies
from triflow.tables.kinds import Kind, how_to_declare
from triflow.tables.layout import Layout
from triflow.tables.model import TableModel
from triflow.tables.numerals import Numerals, read_numbers
from triflow.tables.shape import Records, find_records
from triflow.tables.sources import read_source
from triflow.tables.spellings import Spelling
from triflow.tables.totals import check_no_total

# Beside numbers or dates these mean missing. In a column of words they are words.
_NO_VALUE = ("na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>")
_TRUTH = ("true", "false")
_NO_WORD = re.compile("|".join([r".*\d.*", ".?inf(?:inity)?", *_TRUTH, *_NO_VALUE]), re.I | re.S)


@plain_allocation()
@checks.takes_options_of(Layout)
def read_table(
    path: FilePath, kinds: Mapping[Any, Kind | str] | None = None, **layout: Any
) -> pd.DataFrame:
    """A CSV file, a workbook or a Parquet file, with numbers, times, durations and booleans typed.

    Args:
        path: The file or pipe; "-" is standard input. A CSV file may be compressed.
        kinds: As for ``fit_table``. A column declared a category stays text.
        **layout: For a file that is ambiguous: ``separator``, ``decimal``, ``thousands``,
            ``encoding``, ``sheet``, ``skip_rows``, ``skip_after_header``, ``missing`` (words for a
            missing cell), ``date_format`` and ``last_year``.
    """
    declared = {name: as_declared(name, kind) for name, kind in (kinds or {}).items()}
    options = Layout(**layout)
    source = read_source(path, options)
    if isinstance(source, pd.DataFrame):
        return source
    records = find_records(path, source, options, {})
    expected = {name: declared.get(name, Expected()) for name in records.columns}
    return _as_frame(path, records, expected, source.separator, options)


@plain_allocation()
def read_for_model(path: FilePath, model: TableModel, layout: Layout) -> pd.DataFrame:
    """The model's columns as it has them, whatever these rows alone suggest. Others stay text."""
    fitted = as_fitted(model)
    source = read_source(path, layout)
    if isinstance(source, pd.DataFrame):
        return source.rename(columns={str(name): name for name in fitted})
    records = find_records(path, source, layout, fitted)
    expected = {name: fitted.get(name, Expected("text")) for name in records.columns}
    return _as_frame(path, records, expected, source.separator, layout)


def _as_frame(
    path: FilePath,
    records: Records,
    expected: Mapping[Any, Expected],
    separator: str | None,
    layout: Layout,
) -> pd.DataFrame:
    written = {
        name: _without(cells, [*map(str, layout.missing), *expected[name].spelling.missing])
        for name, cells in records.columns.items()
    }
    candidates = {
        name: _without_words_for_missing(cells)
        for name, cells in written.items()
        if _may_have_a_type(cells, expected[name])
    }
    numbers = read_numbers(
        {name: cells for name, cells in candidates.items() if expected[name].allows("numbers")},
        {name: known.spelling for name, known in expected.items()},
        separator,
        layout,
    )
    index = pd.Index(records.row_numbers, name="row")
    columns, labels, found = {}, {}, {}
    for name, cells in written.items():
        typed = None
        if name in candidates:
            typed = _typed(name, candidates[name], numbers.get(name), expected[name], layout)
        if typed is None:
            if expected[name].content != "text" and name not in numbers:
                _check_is_text(name, cells, index, expected[name])
            labels[name] = cells
            typed = _as_words(cells), Spelling()
        columns[name], spelling = typed
        words = [
            w for w in map(str, layout.missing) if pc.equal(records.columns[name], w).true_count
        ]
        found[name] = dataclasses.replace(spelling, missing=words)
    frame = pd.DataFrame(columns)
    frame.index = index
    check_no_total(path, frame, labels, {name: expected[name].categories for name in labels})
    spellings.note_on(frame, found)
    return frame


def _without(cells: pa.Array, words: Sequence[str]) -> pa.Array:
    return emptied(cells, pc.is_in(cells, as_text(words))) if words else cells


def _without_words_for_missing(cells: pa.Array) -> pa.Array:
    if not contains_any(cells, "nN"):
        return cells
    return emptied(cells, pc.is_in(pc.ascii_lower(cells), as_text(_NO_VALUE)))


def _may_have_a_type(cells: pa.Array, expected: Expected) -> bool:
    if expected.content:
        return expected.content != "text"
    return all(map(_NO_WORD.fullmatch, first_values(cells)))


def _as_words(cells: pa.Array) -> pd.Series:
    words = cells.to_pandas()
    return words.where(words.notna()) if words.dtype == object else words


def _typed(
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


def _check_is_text(name: Any, cells: pa.Array, index: pd.Index, expected: Expected) -> None:
    """Refuse a column that got no type, if it should have one or was plainly meant to."""
    if not expected.content and text.are_plainly_words(some_of(cells.drop_null(), 100).to_pylist()):
        return
    present = _as_words(_without_words_for_missing(cells)).set_axis(index).dropna()
    values = present.drop_duplicates()
    if expected.content == "durations":
        odd = next(cell for cell in values if not durations.are_durations(as_text([cell])))
        raise ValueError(
            f"column {name!r} holds durations, but row {present.eq(odd).idxmax()} has "
            f"{odd[:40]!r}; write it as 1:30:00 or as 2 days 01:30:00, or pass --missing"
        )
    if not expected.content and identifies(name, values[:2000]):
        return
    are_numbers = text.is_number(values)
    if are_numbers.all():
        raise ValueError(
            f"column {name!r} holds {values[values.str.contains('[.]')].iloc[0]!r}, with a "
            f"point; leave out --decimal, or pass {how_to_declare(name, 'category')}"
        )
    if expected.content:
        raise ValueError(text.explain(name, present, values[~are_numbers], "numbers"))
    text.check_not_numbers(name, present)
