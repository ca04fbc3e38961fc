"""The cells of a workbook's sheet, as text."""

import datetime
import io
import itertools
import zipfile
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import python_calamine

from triflow.files import FilePath
from triflow.tables.io.cells import Grid, as_text
from triflow.tables.io.delimited import check_width
from triflow.tables.io.layout import Layout

# The row and the column of a merged range's first cell, and those of its last.
Range = tuple[tuple[int, int], tuple[int, int]]

_FEWEST_ROWS_OF_A_TABLE = 10
_OPEN_DOCUMENT = b"application/vnd.oasis.opendocument"
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def read_workbook(path: FilePath, content: bytes, layout: Layout) -> Grid:
    """The sheet that holds the table. Each cell of a merged range has the range's value."""
    try:
        sheet, merged_ranges = _choose_sheet(path, content, layout.sheet)
        values = sheet.to_python(skip_empty_area=False) if sheet.height else []
    except python_calamine.CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}") from error
    rows = [[_as_text(value) for value in row] for row in values]
    _fill_merged(rows, merged_ranges)
    rows = rows[layout.skip_rows :]
    for row in rows:
        check_width(path, row)
    columns = [as_text(cell or None for cell in cells) for cells in zip(*rows, strict=True)]
    row_numbers = np.arange(len(rows)) + 1 + layout.skip_rows
    return Grid(columns, row_numbers, np.full(len(rows), len(columns)), None)


def _choose_sheet(path: FilePath, content: bytes, name: str | None) -> tuple[Any, list[Range]]:
    book = python_calamine.load_workbook(io.BytesIO(content))
    worksheet = python_calamine.SheetTypeEnum.WorkSheet
    names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == worksheet]
    if isinstance(name, int) and name < len(names):
        name = names[name]
    if name is not None and name not in names:
        raise ValueError(f"{path} has no sheet {name!r}; choose one of {names} with --sheet")
    is_open_document = _OPEN_DOCUMENT in content[:100] or str(path).lower().endswith(".ods")
    # From version 0.12 on, calamine must be asked for the merged ranges.
    must_ask = hasattr(python_calamine, "MergedCellsNotLoaded")
    options = {"load_merged_cells": not is_open_document} if must_ask else {}
    sheets = [book.get_sheet_by_name(each, **options) for each in ([name] if name else names)]
    longest = max(sheet.height for sheet in sheets)
    tables = [sheet for sheet in sheets if sheet.height >= min(longest, _FEWEST_ROWS_OF_A_TABLE)]
    if len(tables) > 1 and longest:
        listed = [sheet.name for sheet in tables]
        raise ValueError(f"{path} has tables on the sheets {listed}; choose one with --sheet")
    sheet = tables[0]
    if is_open_document:
        return sheet, list(_open_document_ranges(content, sheet.name))
    return sheet, sheet.merged_cell_ranges or []


def _open_document_ranges(content: bytes, sheet_name: str) -> Iterator[Range]:
    """The merged ranges of an .ods file, which calamine does not read."""

    def count(element: ElementTree.Element, what: str) -> int:
        return int(element.get(f"{_TABLE}number-{what}", 1))

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        document = ElementTree.fromstring(archive.read("content.xml"))
    sheets = {sheet.get(f"{_TABLE}name"): sheet for sheet in document.iter(f"{_TABLE}table")}
    top = 0
    for row in sheets[sheet_name].iter(f"{_TABLE}table-row"):
        left = 0
        for cell in row:
            height, width = count(cell, "rows-spanned"), count(cell, "columns-spanned")
            if height * width > 1:
                yield (top, left), (top + height - 1, left + width - 1)
            left += count(cell, "columns-repeated")
        top += count(row, "rows-repeated")


def _as_text(value: Any) -> str:
    """The value as a CSV file would have it."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.timedelta):
        return str(pd.Timedelta(value))
    return str(value)


def _fill_merged(rows: list[list[str]], merged_ranges: list[Range]) -> None:
    """Copy each range's value to its other cells, in place."""
    first_full_row = np.argmax([sum(map(bool, row)) for row in rows] or [0])
    for (top, left), (bottom, right) in merged_ranges:
        if top >= len(rows) or left >= len(rows[0]) or not rows[top][left]:
            continue
        # A title that is merged across the table must not come to look like its header.
        right = right if top > first_full_row else left
        below = range(top, min(bottom + 1, len(rows)))
        for row, column in itertools.product(below, range(left, min(right + 1, len(rows[0])))):
            rows[row][column] = rows[top][left]
