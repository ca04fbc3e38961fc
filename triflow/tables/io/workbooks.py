"""Turn a workbook's sheet into a grid of text cells, for ``sources``.

python-calamine reads the file. Its values are written as a CSV file would have them, so that the
later steps of reading treat both alike.
"""

import datetime
import io
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import python_calamine

from triflow.files import FilePath
from triflow.tables.io.cells import Grid, as_columns
from triflow.tables.io.options import FileOptions

# The row and the column of a merged range's first cell, and those of its last.
MergedRange = tuple[tuple[int, int], tuple[int, int]]

# A sheet with fewer rows is taken for notes if another is longer, so the user need not choose.
_FEWEST_ROWS_OF_A_TABLE = 10
_OPEN_DOCUMENT_MAGIC = b"application/vnd.oasis.opendocument"
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def read_workbook(path: FilePath, content: bytes, options: FileOptions) -> Grid:
    """The sheet that holds the table. Each cell of a merged range has the range's value."""
    is_open_document = _OPEN_DOCUMENT_MAGIC in content[:100] or str(path).lower().endswith(".ods")
    try:
        sheet = _choose_sheet(path, content, options.sheet, with_ranges=not is_open_document)
        values = sheet.to_python(skip_empty_area=False) if sheet.height else []
    except python_calamine.CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}") from error
    rows = [list(map(_as_text, row)) for row in values]
    if is_open_document:
        _fill_merged(rows, _open_document_ranges(content, sheet.name))
    else:
        _fill_merged(rows, sheet.merged_cell_ranges or [])
    row_numbers = np.arange(options.skip_rows, len(rows)) + 1
    columns = as_columns(path, rows[options.skip_rows :])
    return Grid(path, columns, row_numbers, np.full_like(row_numbers, len(columns)), None)


def _choose_sheet(path: FilePath, content: bytes, name: str | None, with_ranges: bool) -> Any:
    """The sheet of this name or number, or else the only one that is long enough for a table."""
    book = python_calamine.load_workbook(io.BytesIO(content))
    worksheet = python_calamine.SheetTypeEnum.WorkSheet
    names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == worksheet]
    if isinstance(name, int) and name < len(names):
        name = names[name]
    if name is not None:
        if name not in names:
            raise ValueError(f"{path} has no sheet {name!r}; choose one of {names} with --sheet")
        names = [name]
    # From version 0.12 on, calamine must be asked for the merged ranges.
    must_ask = hasattr(python_calamine, "MergedCellsNotLoaded")
    load_options = {"load_merged_cells": with_ranges} if must_ask else {}
    sheets = [book.get_sheet_by_name(candidate, **load_options) for candidate in names]
    longest = max(sheet.height for sheet in sheets)
    tables = [sheet for sheet in sheets if sheet.height >= min(longest, _FEWEST_ROWS_OF_A_TABLE)]
    if len(tables) > 1 and longest:
        listed = [sheet.name for sheet in tables]
        raise ValueError(f"{path} has tables on the sheets {listed}; choose one with --sheet")
    return tables[0]


def _as_text(value: Any) -> str:
    """The value as a CSV file would have it."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.timedelta):
        value = pd.Timedelta(value)
    return str(value)


def _open_document_ranges(content: bytes, sheet_name: str) -> Iterator[MergedRange]:
    """The merged ranges of an .ods file, which calamine does not read."""

    def count(element: ElementTree.Element, attribute: str) -> int:
        return int(element.get(f"{_TABLE}number-{attribute}", 1))

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        document = ElementTree.fromstring(archive.read("content.xml"))
    sheets = {sheet.get(f"{_TABLE}name"): sheet for sheet in document.iter(f"{_TABLE}table")}
    top = 0
    for row in sheets[sheet_name].iter(f"{_TABLE}table-row"):
        left = 0
        for cell in row:
            bottom = top + count(cell, "rows-spanned") - 1
            right = left + count(cell, "columns-spanned") - 1
            if (bottom, right) != (top, left):
                yield (top, left), (bottom, right)
            left += count(cell, "columns-repeated")
        top += count(row, "rows-repeated")


def _fill_merged(rows: list[list[str]], merged_ranges: Iterable[MergedRange]) -> None:
    """Copy each range's value to its other cells, in place. A range may reach beyond the rows."""
    first_full_row = np.argmin([row.count("") for row in rows] or [0])
    for (top, left), (bottom, right) in merged_ranges:
        # A title that is merged across the table must not come to look like its header. So down to
        # the first of the fullest rows, a range is filled only in its first column.
        last_column = right if top > first_full_row else left
        covered_rows = rows[top : bottom + 1]
        for row in covered_rows:
            for column in range(left, min(last_column + 1, len(row))):
                row[column] = rows[top][left] or row[column]
