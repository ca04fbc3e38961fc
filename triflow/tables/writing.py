"""Write rows to CSV, TSV or Parquet as they come."""

import bz2
import gzip
import lzma
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow
import pyarrow.parquet

from triflow.files import FilePath, replacing

# What a spreadsheet would run: a sign or an at sign first, unless it is a number or stands alone.
_FORMULA = re.compile(r"(?![+-][\d.]+(?:[eE][+-]?\d+)?$)\s*[=+\-@].", re.DOTALL)
_AS_TEXT = ("interval", "period", "mixed", "mixed-integer")
_SEPARATORS = {"": ",", ".csv": ",", ".txt": ",", ".tsv": "\t", ".tab": "\t"}
_COMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0),
    ".bz2": partial(bz2.BZ2File, mode="wb"),
    ".xz": partial(lzma.LZMAFile, mode="wb"),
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


def escape(cell: Any) -> Any:
    """Text that a spreadsheet would run gets an apostrophe in front."""
    return "'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def write_table(
    path: FilePath | None, chunks: Iterable[pd.DataFrame], verbatim: bool = False
) -> None:
    """Write the file whole or not at all. None is standard output, as CSV."""
    separator = "," if path is None else separator_for(path)
    with ExitStack() as stack:
        file: Any = sys.stdout.buffer if path is None else stack.enter_context(replacing(path))
        if separator is None:
            return _write_parquet(file, chunks)
        if path is not None and (compress := _COMPRESSORS.get(Path(path).suffix.lower())):
            file = stack.enter_context(compress(file))
        for place, chunk in enumerate(chunks):
            rows = chunk if verbatim else _escaped(chunk)
            lines = rows.to_csv(sep=separator, index=False, header=not place, lineterminator="\n")
            file.write(lines.encode())
        file.flush()


def _escaped(frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.copy()
    for name, cells in frame.items():
        if cells.dtype.kind in "OU" and any(escape(cell) is not cell for cell in cells.unique()):
            frame[name] = cells.astype(object).map(escape)
    return frame.rename(columns=escape)


def _write_parquet(file: IO[bytes], chunks: Iterable[pd.DataFrame]) -> None:
    with ExitStack() as stack:
        writer = None
        for chunk in chunks:
            table = pyarrow.Table.from_pandas(_storable(chunk), preserve_index=False)
            if writer is None:
                dtypes = chunk.dtypes.tolist()
                fields = [
                    field.with_type(_widened(field.type)) if dtype == "object" else field
                    for field, dtype in zip(table.schema, dtypes, strict=True)
                ]
                schema = pyarrow.schema(fields, table.schema.metadata)
                writer = stack.enter_context(pyarrow.parquet.ParquetWriter(file, schema))
            writer.write_table(table.cast(writer.schema))


def _storable(frame: pd.DataFrame) -> pd.DataFrame:
    """Parquet has no categories of intervals or periods, and no column of mixed types."""
    frame = frame.copy(deep=False)
    for name, cells in frame.items():
        if cells.dtype == "category" and cells.cat.categories.inferred_type in _AS_TEXT:
            frame[name] = cells.cat.rename_categories(str)
        elif cells.dtype == "object" and pd.api.types.infer_dtype(cells) in _AS_TEXT:
            frame[name] = cells.map(str, na_action="ignore")
    return frame


def _widened(kind: pyarrow.DataType) -> pyarrow.DataType:
    """A type that was inferred from the first rows' objects, with room for the later ones."""
    if pyarrow.types.is_decimal128(kind):
        return pyarrow.decimal128(38, kind.scale)
    return pyarrow.string() if kind == pyarrow.null() else kind
