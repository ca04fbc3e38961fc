"""Read a table from a file, on its own or as the columns of a fitted model.

This is the way into ``triflow.tables.io``, whose steps it runs in order. A model takes part only
through the plain hints that its ``column_hints`` gives.
"""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from triflow import checks
from triflow.files import FilePath
from triflow.tables.io.cells import plain_allocation
from triflow.tables.io.conversion import as_frame
from triflow.tables.io.options import ColumnHint, FileOptions
from triflow.tables.io.shape import find_records
from triflow.tables.io.sources import read_source
from triflow.tables.kinds import Kind, Number, Time, as_kind
from triflow.tables.privacy.identifiers import identifies


def read_table(
    path: FilePath, kinds: Mapping[Any, Kind | str] | None = None, **layout: Any
) -> pd.DataFrame:
    r"""Read a CSV file, a workbook or Parquet, with numbers, times, durations and booleans typed.

    Args:
        path: The file or pipe; "-" is standard input. A CSV file may be compressed.
        kinds: As for ``fit_table``. A column declared a category stays text.
        **layout: For a file that is ambiguous: ``separator``, ``decimal``, ``thousands``,
            ``encoding``, ``sheet``, ``skip_rows``, ``skip_after_header``, ``missing`` (words for a
            missing cell), ``date_format`` and ``last_year``.

    Returns:
        A row for each record. Except for Parquet, the index has its row number in the file.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "prices.csv")
        ...     _ = path.write_text("code;price\n007;1,50\n012;1.200,00\n")
        ...     read_table(path).to_dict("list")
        {'code': ['007', '012'], 'price': [1.5, 1200.0]}
    """
    checks.check_keywords("read_table", layout, ["kinds", *vars(FileOptions())])
    declared = {name: _hint_for(as_kind(kind, name)) for name, kind in (kinds or {}).items()}
    return _read(path, FileOptions(**layout), declared, is_for_model=False)


def read_for_model(
    path: FilePath, hints: Mapping[Any, ColumnHint], options: FileOptions
) -> pd.DataFrame:
    """Read a file with a model's types for the model's columns. Other columns stay text."""
    return _read(path, options, hints, is_for_model=True)


@plain_allocation()
def _read(
    path: FilePath, options: FileOptions, hints: Mapping[Any, ColumnHint], is_for_model: bool
) -> pd.DataFrame:
    source = read_source(path, options)
    if isinstance(source, pd.DataFrame):
        # A model's column may be named by a number, which Parquet stores as text.
        return (
            source.rename(columns={str(name): name for name in hints}) if is_for_model else source
        )
    records = find_records(source, options.skip_after_header, hints, is_for_model)
    return as_frame(records, options, identifies)


def _hint_for(kind: Kind | None) -> ColumnHint:
    """What a declared kind says about a column's cells."""
    if isinstance(kind, Time):
        return ColumnHint("dates", required_format=kind.format, last_year=kind.last_year)
    return ColumnHint("numbers or durations" if isinstance(kind, Number) else "text")
