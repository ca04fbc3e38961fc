"""Write rows to CSV, TSV or Parquet as they come."""

import bz2
import datetime
import functools
import gzip
import lzma
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet

from triflow.files import FilePath, replacing
from triflow.tables.io.layout import SEPARATORS
from triflow.tables.schema import dtypes

# What a spreadsheet would run: a sign or an at sign first, unless it is a number or stands alone.
# Behind apostrophes it gets one more, so that reading can always take one off.
_FORMULA = re.compile(r"'*(?![+-][\d.]+(?:[eE][+-]?\d+)?$)\s*[=+\-@].", re.DOTALL)
_AS_TEXT = ("interval", "period", "mixed", "mixed-integer")
_SEPARATORS = {"": ",", ".csv": ",", ".txt": ",", ".tsv": "\t", ".tab": "\t"}
_COMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0),
    ".bz2": functools.partial(bz2.BZ2File, mode="wb"),
    ".xz": functools.partial(lzma.LZMAFile, mode="wb"),
}


def is_parquet(path: FilePath) -> bool:
    return Path(path).suffix.lower() in (".parquet", ".pq")


def separator_for(path: FilePath) -> str | None:
    """The separator that an output's name promises; None for Parquet. Other names are refused."""
    if is_parquet(path):
        return None
    name = Path(Path(path).name.lower())
    suffix = name.with_suffix("").suffix if name.suffix in _COMPRESSORS else name.suffix
    if suffix not in _SEPARATORS:
        raise ValueError(
            f"{path} names a format that is not written; end the name in .parquet, or in .csv or "
            ".tsv, with .gz, .bz2 or .xz after those if you like"
        )
    return _SEPARATORS[suffix]


def escape(cell: str) -> str:
    """Text that a spreadsheet would run gets an apostrophe in front."""
    return "'" + cell if _FORMULA.match(cell) else cell


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def write_table(
    path: FilePath | None,
    chunks: Iterable[pd.DataFrame],
    verbatim: bool = False,
    has_empty_text: bool = False,
) -> None:
    """Write the file whole or not at all. None is standard output, as CSV.

    In CSV a missing cell is nothing, and empty text is two quotes. Since other programs skip blank
    lines, a single column has two quotes for a missing cell too, unless it ``has_empty_text``.
    """
    separator = "," if path is None else separator_for(path)
    with ExitStack() as stack:
        file: Any = sys.stdout.buffer if path is None else stack.enter_context(replacing(path))
        if separator is None:
            return _write_parquet(file, chunks)
        if path is not None and (compress := _COMPRESSORS.get(Path(path).suffix.lower())):
            file = stack.enter_context(compress(file))
        for place, chunk in enumerate(chunks):
            if not place:
                names = [_field(str(name), SEPARATORS, verbatim) for name in chunk.columns]
                file.write(f"{separator.join(names)}\n".encode())
            file.write(_as_lines(chunk, separator, verbatim, has_empty_text).encode())
        file.flush()


def _as_lines(frame: pd.DataFrame, separator: str, verbatim: bool, has_empty_text: bool) -> str:
    # In a single column, any of the usual separators would pass for that of the file.
    marks = separator if frame.shape[1] > 1 else SEPARATORS
    columns = [_fields(cells, marks, verbatim) for _, cells in frame.items()]
    if len(columns) == 1 and not has_empty_text:
        columns = [[field or '""' for field in columns[0]]]
    return "".join(f"{separator.join(row)}\n" for row in zip(*columns, strict=True))


def _fields(cells: pd.Series, marks: str, verbatim: bool) -> list[str]:
    cells = dtypes.plain(cells)
    if cells.dtype == "category":
        categories = _fields(cells.cat.categories.to_series(), marks, verbatim)
        return np.array([*categories, ""], dtype=object)[cells.cat.codes].tolist()
    present = cells.dropna()
    if cells.dtype.kind in "OU":
        field_of = functools.cache(functools.partial(_field, marks=marks))
        written = [
            field_of(str(cell), verbatim=verbatim or not isinstance(cell, str))
            for cell in present.tolist()
        ]
    elif cells.dtype.kind == "M":
        written = present.astype(str).tolist()
        if len(present) and present.min().year < 1000:  # pandas leaves out the zeros of its year.
            written = [cell.zfill(len(cell) + 4 - cell.index("-")) for cell in written]
    elif cells.dtype.name.lower() == "float32":  # Python's floats would show more digits.
        written = present.to_numpy("float32").astype(str).tolist()
    else:
        written = list(map(str, present.tolist()))
    fields = np.full(len(cells), "", dtype=object)
    fields[cells.notna().to_numpy()] = np.array(written, dtype=object)
    return fields.tolist()


def _field(text: str, marks: str, verbatim: bool) -> str:
    """The text as a file has it, in quotes if it is empty or holds one of the marks."""
    text = text if verbatim else escape(text)
    if text and not any(mark in text for mark in f'{marks}"\r\n'):
        return text
    return '"' + text.replace('"', '""') + '"'


def _write_parquet(file: IO[bytes], chunks: Iterable[pd.DataFrame]) -> None:
    with ExitStack() as stack:
        writer = None
        for chunk in chunks:
            table = pyarrow.Table.from_pandas(_storable(chunk), preserve_index=False)
            if writer is None:
                fields = [
                    field.with_type(_widened(field.type)) if dtype == "object" else field
                    for field, dtype in zip(table.schema, chunk.dtypes, strict=True)
                ]
                schema = pyarrow.schema(fields, table.schema.metadata)
                writer = stack.enter_context(pyarrow.parquet.ParquetWriter(file, schema))
            writer.write_table(table.cast(writer.schema))


def _storable(frame: pd.DataFrame) -> pd.DataFrame:
    """Parquet has no categories of intervals or periods, no mixed types and one zone a column."""
    frame = frame.copy(deep=False)
    for name, cells in frame.items():
        if cells.dtype == "category" and cells.cat.categories.inferred_type in _AS_TEXT:
            frame[name] = cells.cat.rename_categories(str)
        elif cells.dtype == "category" and cells.cat.categories.dtype.kind == "m":
            frame[name] = cells.astype(cells.cat.categories.dtype)  # Or it would lose its unit.
        elif cells.dtype == "object" and _needs_text(cells):
            frame[name] = cells.map(str, na_action="ignore")
    return frame


def _needs_text(objects: pd.Series) -> bool:
    """Times that have zones are objects only if the zones differ, as they may in a later chunk."""
    first = next(iter(objects.dropna()), None)
    has_zone = isinstance(first, datetime.datetime) and first.tzinfo is not None
    return has_zone or pd.api.types.infer_dtype(objects) in _AS_TEXT


def _widened(kind: pyarrow.DataType) -> pyarrow.DataType:
    """A type that was inferred from the first rows' objects, with room for the later ones."""
    if pyarrow.types.is_decimal128(kind):
        return pyarrow.decimal128(38, kind.scale)
    return pyarrow.string() if kind == pyarrow.null() else kind
