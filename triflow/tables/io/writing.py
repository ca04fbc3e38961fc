"""Write rows to CSV, TSV or Parquet, chunk by chunk as they come.

The commands and the demo call ``write_table``. What it writes, ``read_table`` reads back as the
same rows, so the escape of text that a spreadsheet would run is defined here for both.
"""

import bz2
import datetime
import functools
import gzip
import lzma
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from triflow.files import FilePath, replacing
from triflow.tables import dtypes
from triflow.tables.io.options import SEPARATORS

PARQUET_SUFFIXES = (".parquet", ".pq")
_SEPARATOR_OF_SUFFIX = {"": ",", ".csv": ",", ".txt": ",", ".tsv": "\t", ".tab": "\t"}
_COMPRESSORS: dict[str, Callable[[Any], Any]] = {
    # Without a name and a time in its header, the same rows give the same bytes.
    ".gz": lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0),
    ".bz2": functools.partial(bz2.BZ2File, mode="wb"),
    ".xz": functools.partial(lzma.LZMAFile, mode="wb"),
}

# A spreadsheet would run text that starts with =, +, - or @, unless it is a number or that one
# character. Such text behind apostrophes also gets one more, so reading can always take one off.
_FORMULA = re.compile(r"'*(?![+-][\d.]+(?:[eE][+-]?\d+)?$)\s*[=+\-@].", re.DOTALL)
# These results of pandas' infer_dtype have no type in Parquet.
_STORED_AS_TEXT = ("interval", "period", "mixed", "mixed-integer")


def escape(cell: str) -> str:
    """The text with an apostrophe in front, if a spreadsheet would run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape(cell: str) -> str:
    """The inverse of ``escape``."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def separator_for(path: FilePath) -> str | None:
    """The separator for an output's suffix, or None for Parquet. An unknown suffix is refused."""
    name = Path(str(path).lower())
    if name.suffix in PARQUET_SUFFIXES:
        return None
    if name.suffix in _COMPRESSORS:
        name = name.with_suffix("")
    if name.suffix not in _SEPARATOR_OF_SUFFIX:
        raise ValueError(
            f"{path} names a format that is not written; end the name in .parquet, or in .csv or "
            ".tsv, with .gz, .bz2 or .xz after those if you like"
        )
    return _SEPARATOR_OF_SUFFIX[name.suffix]


def write_table(
    path: FilePath | None,
    chunks: Iterable[pd.DataFrame],
    verbatim: bool = False,
    has_empty_text: bool = False,
) -> None:
    """Write a file of rows, whole or not at all. In CSV a missing cell is nothing.

    Args:
        path: A name whose suffixes give the format. None is standard output, as CSV.
        chunks: Frames with the same columns.
        verbatim: Whether to leave out the escapes of text that a spreadsheet would run.
        has_empty_text: Whether empty text is a value, which is written as two quotes. If it is
            not, a single column has two quotes for a missing cell, since other programs would skip
            a blank line.
    """
    if path is None:
        return _write_delimited(sys.stdout.buffer, chunks, ",", verbatim, has_empty_text)
    separator = separator_for(path)
    compressing = _COMPRESSORS.get(Path(path).suffix.lower(), nullcontext)
    with replacing(path) as plain_file, compressing(plain_file) as file:
        if separator is None:
            _write_parquet(file, chunks)
        else:
            _write_delimited(file, chunks, separator, verbatim, has_empty_text)


def _write_delimited(
    file: IO[bytes],
    chunks: Iterable[pd.DataFrame],
    separator: str,
    verbatim: bool,
    has_empty_text: bool,
) -> None:
    for index, chunk in enumerate(chunks):
        is_single_column = chunk.shape[1] == 1
        # In a header or a single column, any of the usual separators could pass for the file's.
        marks = SEPARATORS if is_single_column else separator
        missing = '""' if is_single_column and not has_empty_text else ""
        columns = [_fields(cells, marks, verbatim, missing) for _, cells in chunk.items()]
        rows = zip(*columns, strict=True)
        if index == 0:
            names = [_field(str(name), SEPARATORS, verbatim) for name in chunk.columns]
            file.write(f"{separator.join(names)}\n".encode())
        file.write("".join(f"{separator.join(row)}\n" for row in rows).encode())
    file.flush()


def _fields(cells: pd.Series, marks: str, verbatim: bool, missing: str) -> np.ndarray:
    """A column's cells as a file has them. Text that holds one of the marks gets quotes."""
    cells = dtypes.plain(cells)
    if cells.dtype == "category":
        categories = _fields(cells.cat.categories.to_series(), marks, verbatim, missing)
        return np.append(categories, missing)[cells.cat.codes]  # A missing cell has the code -1.
    present = cells.dropna()
    if cells.dtype.kind in "OU":
        field = functools.cache(_field)
        written = [
            field(str(cell), marks, verbatim or not isinstance(cell, str))
            for cell in present.tolist()
        ]
    elif cells.dtype.kind == "M":
        written = present.astype(str).tolist()
        if present.size and present.min().year < 1000:  # pandas leaves out the year's zeros.
            written = [cell.zfill(len(cell) + 4 - cell.index("-")) for cell in written]
    elif cells.dtype.name in ("float32", "Float32"):  # Python's floats would show more digits.
        written = present.to_numpy("float32").astype(str).tolist()
    else:
        written = list(map(str, present.tolist()))
    fields = np.full(cells.size, missing, dtype=object)
    fields[cells.notna()] = np.array(written, dtype=object)
    return fields


def _field(text: str, marks: str, verbatim: bool) -> str:
    """The text as a file has it, in quotes if it is empty or holds one of the marks."""
    text = text if verbatim else escape(text)
    if text and set(f'{marks}"\r\n').isdisjoint(text):
        return text
    doubled = text.replace('"', '""')
    return f'"{doubled}"'


def _write_parquet(file: IO[bytes], chunks: Iterable[pd.DataFrame]) -> None:
    with ExitStack() as stack:
        writer = None
        for chunk in chunks:
            table = pa.Table.from_pandas(_storable(chunk), preserve_index=False)
            if writer is None:
                fields = [
                    _widened(field) if dtype == "object" else field
                    for field, dtype in zip(table.schema, chunk.dtypes, strict=True)
                ]
                schema = pa.schema(fields, table.schema.metadata)
                writer = stack.enter_context(pyarrow.parquet.ParquetWriter(file, schema))
            writer.write_table(table.cast(writer.schema))


def _widened(field: pa.Field) -> pa.Field:
    """Widen a type that was inferred from the first chunk, so that later chunks fit it too."""
    if pa.types.is_decimal128(field.type):
        return field.with_type(pa.decimal128(38, field.type.scale))
    return field.with_type(pa.string()) if pa.types.is_null(field.type) else field


def _storable(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame in types that Parquet has, which for some columns is only text."""
    frame = frame.copy(deep=False)
    for name, cells in frame.items():
        if cells.dtype == "category":
            categories = cells.cat.categories
            if categories.inferred_type in _STORED_AS_TEXT:
                frame[name] = cells.cat.rename_categories(str)
            elif categories.dtype.kind == "m":  # As categories, durations would lose their unit.
                frame[name] = cells.astype(categories.dtype)
        elif cells.dtype == "object" and _needs_text(cells):
            frame[name] = cells.map(str, na_action="ignore")
    return frame


def _needs_text(objects: pd.Series) -> bool:
    """Whether the objects have mixed types, or are times whose zones may differ.

    Parquet allows one zone in a column. A column holds zoned times as objects only if its zones
    differ somewhere, perhaps in a later chunk, so one such time is enough to tell.
    """
    first = next(iter(objects.dropna()), None)
    has_zone = isinstance(first, datetime.datetime) and first.tzinfo is not None
    return has_zone or pd.api.types.infer_dtype(objects) in _STORED_AS_TEXT
