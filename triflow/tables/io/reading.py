"""Read a table from a file, on its own or as a fitted model's columns."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from triflow import checks
from triflow.files import FilePath
from triflow.tables.io import conversion, spellings
from triflow.tables.io.cells import as_text, emptied, plain_allocation
from triflow.tables.io.expected import Expected, as_declared, as_fitted
from triflow.tables.io.layout import Layout
from triflow.tables.io.numerals import read_numbers
from triflow.tables.io.shape import Records, find_records
from triflow.tables.io.sources import read_source
from triflow.tables.io.spellings import Spelling
from triflow.tables.io.totals import check_no_total
from triflow.tables.kinds import Kind
from triflow.tables.model import TableModel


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
    missing = [str(word) for word in layout.missing]
    written = {
        name: _without(cells, [*missing, *expected[name].spelling.missing])
        for name, cells in records.columns.items()
    }
    candidates = {
        name: conversion.without_words_for_missing(cells)
        for name, cells in written.items()
        if conversion.may_have_a_type(cells, expected[name])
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
            typed = conversion.as_typed(
                name, candidates[name], numbers.get(name), expected[name], layout
            )
        if typed is None:
            if expected[name].content != "text" and name not in numbers:
                conversion.check_is_text(name, cells, index, expected[name])
            labels[name] = cells
            typed = conversion.as_words(cells), Spelling()
        columns[name], spelling = typed
        used = [word for word in missing if pc.equal(records.columns[name], word).true_count]
        found[name] = dataclasses.replace(spelling, missing=used)
    frame = pd.DataFrame(columns)
    frame.index = index
    check_no_total(path, frame, labels, {name: expected[name].categories for name in labels})
    spellings.note_on(frame, found)
    return frame


def _without(cells: pa.Array, words: Sequence[str]) -> pa.Array:
    return emptied(cells, pc.is_in(cells, as_text(words))) if words else cells
