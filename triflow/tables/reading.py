"""Read a CSV or Parquet file, and check that it is the table that it seems to be."""

import csv
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow

from triflow.files import FilePath
from triflow.tables import text
from triflow.tables.inference import MOST_COLUMNS
from triflow.tables.kinds import Category, Kind, Number, Time, as_kind, how_to_declare
from triflow.tables.writing import is_parquet, unescape

# Beside numbers or dates these mean missing. In a column of words they are words.
_NO_VALUE = ("na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>")
_CURES = "for a title above the header pass --skip-rows, or check --separator, --decimal and quotes"
_SPARE = 4
_SEPARATORS = {",": "','", ";": "';'", "\t": "tab", "|": "'|'"}


@dataclass(frozen=True)
class Layout:
    """How a CSV file is written. The fields are the commands' options of the same names."""

    separator: str = ","
    decimal: str = "."
    thousands: str | None = None
    encoding: str = "utf-8-sig"
    skip_rows: int = 0
    skip_after_header: int = 0
    missing: Sequence[str] = ()
    date_format: str | None = None


def read_table(
    path: FilePath, kinds: Mapping[Any, Kind | str] | None = None, **layout: Any
) -> pd.DataFrame:
    """A Parquet file, or a CSV file with a header, with numbers, dates and booleans typed.

    Args:
        path: The file. A CSV file may be compressed.
        kinds: As for ``fit_table``. A column declared a category stays text.
        **layout: ``separator``, ``decimal``, ``thousands``, ``encoding``, ``skip_rows``,
            ``skip_after_header``, ``missing`` (words for a missing cell) and ``date_format``.
    """
    options, declared = Layout(**layout), {k: as_kind(v, k) for k, v in (kinds or {}).items()}
    if is_parquet(path):
        try:
            frame = pd.read_parquet(path)
        except pyarrow.ArrowException as error:
            raise ValueError(f"{path} cannot be read as Parquet: {error}") from error
        return frame.reset_index(drop=frame.index.names == [None])
    cells = _read_cells(path, options)
    typed = {}
    for name, column in cells.items():
        ignored = name in declared and declared[name] is None
        typed[name] = column if ignored else _convert(name, column, declared.get(name), options)
    frame = pd.DataFrame(typed)
    _check_no_total(path, frame.select_dtypes("number").astype(float))
    return frame


def _read_cells(path: FilePath, layout: Layout) -> pd.DataFrame:
    """Text cells below their header, indexed by the row numbers that a spreadsheet shows."""
    if len(layout.separator) != 1 or layout.decimal not in (".", ","):
        raise ValueError("--separator must be one character, or tab; --decimal must be '.' or ','")
    if layout.thousands == layout.decimal:
        raise ValueError("--thousands and --decimal must differ; pass both")
    if Path(path).suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} is a spreadsheet; save it as CSV")
    header = _read(path, layout, nrows=1, skip_blank_lines=True).iloc[0].tolist()
    if len(header) > MOST_COLUMNS + 1:
        raise ValueError(f"{path} has {len(header):,} columns, and the limit is {MOST_COLUMNS:,}")
    if "\0" in "".join(header):
        raise ValueError(
            f"{path} is not {layout.encoding} text; pass --encoding, such as utf-16-le"
        )
    for mark in _SEPARATORS.keys() - {layout.separator} if len(header) == 1 else ():
        if mark in header[0]:
            raise ValueError(
                f"{path} has one column, {header[0][:60]!r}; pass --separator {_SEPARATORS[mark]}, "
                "or --skip-rows if that is a title"
            )

    # There is room for trailing separators. A short row is filled with NaN; an empty cell is "".
    cells = _read(path, layout, names=range(len(header) + _SPARE), skip_blank_lines=False)
    cells.index = pd.RangeIndex(1, len(cells) + 1, name="row") + layout.skip_rows
    cells = cells.map(str.strip, na_action="ignore").astype(object)
    blank = cells.isna() | (cells == "")
    for row in cells.index[~blank.iloc[:, len(header) :].all(axis=1)]:
        raise ValueError(
            f"row {row} of {path} has {cells.loc[row].count()} cells, under a header of "
            f"{len(header)}, {layout.separator.join(header)[:60]!r}; {_CURES}"
        )
    cells, blank = (table.loc[~blank.all(axis=1), ~blank.all()] for table in (cells, blank))
    if len(cells) < 2 + layout.skip_after_header:
        raise ValueError(f"{path} has no rows below its header")
    for row in cells.index[cells.isna().any(axis=1)]:
        raise ValueError(
            f"row {row} of {path} has {cells.loc[row].count()} cells, and the header has "
            f"{cells.shape[1]}; complete or remove that row, or check --separator and --skip-rows"
        )
    cells, blank = _without_row_names(cells, blank)
    names, body = cells.iloc[0].map(unescape), slice(1 + layout.skip_after_header, None)
    _check_header(path, names, cells.iloc[body])
    cells = cells.mask(blank | cells.isin(layout.missing)).iloc[body]
    return cells.set_axis(names.tolist(), axis=1)


def _read(path: FilePath, layout: Layout, **options: Any) -> pd.DataFrame:
    try:
        return pd.read_csv(
            path,
            sep=layout.separator,
            encoding=layout.encoding,
            skiprows=layout.skip_rows,
            header=None,
            dtype=object,
            keep_default_na=False,
            engine="python",
            **options,
        )
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {layout.encoding} text; pass --encoding, such as cp1252 or utf-16"
        ) from error
    except LookupError as error:
        raise ValueError(f"--encoding: {error}") from error
    except pd.errors.EmptyDataError as error:
        raise ValueError(f"{path} has no rows") from error
    except (pd.errors.ParserError, csv.Error, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read as CSV: {error}; {_CURES}") from error


def _without_row_names(
    cells: pd.DataFrame, blank: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """pandas and R write row numbers as a first column with no name."""
    first = cells.iloc[1:, 0]
    if blank.iloc[0, 0] and cells.shape[1] > 1 and first.is_unique and first.str.isdigit().all():
        return cells.iloc[:, 1:], blank.iloc[:, 1:]
    return cells, blank


def _check_header(path: FilePath, names: pd.Series, body: pd.DataFrame) -> None:
    if (names == "").any():
        raise ValueError(
            f"column {(names == '').argmax() + 1} of {path} has no name in row {names.name}; name "
            "it, or pass --skip-rows if that row is a title"
        )
    numbers = text.is_number(names)
    for row in body.index[(body == names).all(axis=1) & (len(names) > 1) & ~numbers.any()]:
        raise ValueError(f"row {row} of {path} repeats the header; remove it, or add a header")
    fractions = (numbers & names.str.contains(".", regex=False)).any()
    counting = (
        numbers.all()
        and not fractions
        and len(names) > 1
        and (names.astype(float).diff()[1:] > 0).all()
    )
    like_cells = (body.iloc[:1000] == names).any() | numbers | text.is_date(names)
    if like_cells.all() and not counting:
        raise ValueError(
            f"row {names.name} of {path} looks like data, not a header; add column names"
        )
    for name in names[names.duplicated()]:
        raise ValueError(f"{path} has two columns named {name!r}; rename one, or pass --skip-rows")


def _check_no_total(path: FilePath, numbers: pd.DataFrame) -> None:
    last, above = numbers.iloc[-1], numbers.iloc[:-1]
    sums = ((last - above.sum()).abs() <= 1e-6 * last.abs()) & (last.abs() > 2 * above.abs().max())
    if len(above) >= 10 and sums.any():
        raise ValueError(
            f"row {last.name} of {path} has the total of column {sums.idxmax()!r}; remove that row"
        )


def _convert(name: Any, cells: pd.Series, kind: Kind | None, layout: Layout) -> pd.Series:
    """The column as numbers, dates or booleans if all its cells are, and otherwise as text."""
    words = cells.dropna()
    distinct = pd.Series(words.unique(), words.unique(), dtype=object)
    values = distinct[~distinct.str.lower().isin(_NO_VALUE)]
    if not isinstance(kind, Category):
        if values.empty:
            return pd.Series(math.nan, cells.index)
        plain = values.str.replace("\u2212", "-")
        if layout.thousands:
            grouping = rf"(?<=\d){re.escape(layout.thousands)}(?=\d{{3}}(?!\d))"
            plain = plain.str.replace(grouping, "", regex=True)
        if layout.decimal == ",":  # a point is then no part of a number
            plain = plain.str.translate(str.maketrans(",.", ".,"))
        numeric = text.is_number(plain)
        if numeric.all() and (
            isinstance(kind, Number) or (kind is None and not text.is_code(plain).any())
        ):
            whole = text.matches(plain, r"[+-]?\d{1,18}").all()
            typed = plain.map(int).astype("Int64") if whole else plain.astype(float)
            typed = typed.reindex(cells).set_axis(cells.index)
            return typed.astype("int64") if whole and typed.notna().all() else typed
        present = words[words.isin(values)]
        if isinstance(kind, Number):
            raise ValueError(text.explain(name, present, values[~numeric], "numbers"))
        if isinstance(kind, Time) or text.is_date(values).all():
            return _as_times(name, present, getattr(kind, "format", None), layout).reindex(
                cells.index
            )
        truth = values.str.lower().map({"true": True, "false": False})
        if truth.notna().all():
            typed = truth.astype("boolean").reindex(cells).set_axis(cells.index)
            return typed.astype(bool) if typed.notna().all() else typed
        if layout.decimal == "," and text.is_number(values).all() and not numeric.all():
            raise ValueError(
                f"column {name!r} holds {values[~numeric].iloc[0]!r}, with a point; leave out "
                "--decimal, pass --thousands '.', or pass "
                f"{how_to_declare(name, 'category')}"
            )
        text.check_not_numbers(name, present)
    return distinct.map(unescape).reindex(cells).set_axis(cells.index)


def _as_times(name: Any, cells: pd.Series, form: str | None, layout: Layout) -> pd.Series:
    if form is None and layout.date_format and text.reads(cells, layout.date_format):
        form = layout.date_format
    form = form or text.date_format(name, cells)
    times = text.parse_dates(cells, form)
    return times.dt.time if form in text.CLOCK_FORMATS else times
